"""Compare the exact search with thresholding on a pretrained classifier's activation maps.

Both methods get the same maps and class probabilities, and return one box per image and class. The
baseline is that of Zhou et al. (2016): threshold the map at a fraction of its peak, and take the
bounding box of the largest connected component. Each method's fraction (the offset, for the search)
maximizes mean AP on VOC2006 `train`, and its score threshold then maximizes F1 there. The table is
for `val`. ImageNet has no class for `person`, so nine classes are scored.
"""

from functools import partial

import click
import cv2
import numpy as np

import esslocal
from esslocal.box_ops import round_boxes, scale_boxes
from esslocal.boxes import Detections
from esslocal.datasets.dataset import open_dataset
from esslocal.detectors.classifier.calibration import choose_min_score
from esslocal.samples import Sample
from esslocal.scoring.evaluate import evaluate, match
from esslocal.utils.progress import show_progress
from scripts.experiments.voc2006 import Experiments, source_options

IMAGENET_OUTPUTS = {
    "bicycle": [444, 671],
    "bus": [654, 779, 874],
    "car": [436, 468, 511, 609, 627, 656, 661, 751, 817],
    "cat": range(281, 286),
    "cow": [345],
    "dog": range(151, 269),
    "horse": [339],
    "motorbike": [665, 670],
    "sheep": [348, 349],
}
CLASS_NAMES = list(IMAGENET_OUTPUTS)
PEAK_FRACTIONS = np.arange(1, 17) / 40
UPSAMPLING_FACTOR = 8
PROTOCOL_NAME = "voc2006"


def find_by_search(activation, fraction, max_boxes=1):
    """Return the scores and boxes of the exact search."""
    return activation.find_boxes(fraction, max_boxes)


def find_by_threshold(activation, fraction, upsampling=1):
    """Return the score and box of the largest component above `fraction` of the map's peak."""
    weights = cv2.resize(activation.weights, None, fx=upsampling, fy=upsampling)
    mask = (weights > fraction * activation.offset_unit).astype(np.uint8)
    statistics = cv2.connectedComponentsWithStats(mask)[2][1:]
    if not len(statistics):
        return [], np.empty((0, 4))
    left, top, width, height, _ = statistics[statistics[:, cv2.CC_STAT_AREA].argmax()]
    box = np.array([[left, top, left + width, top + height]])
    return [activation.probability], scale_boxes(box, mask.shape[::-1], activation.size)


METHODS_BY_NAME = {
    "Largest component": find_by_threshold,
    "Largest component, bilinear map": partial(find_by_threshold, upsampling=UPSAMPLING_FACTOR),
    "Exact search": find_by_search,
    "Exact search, several boxes": partial(find_by_search, max_boxes=100),
}


class Split:
    """The annotations of a split, with the activations of each image and class."""

    def __init__(self, detector, annotations):
        self.annotations, self.activations = annotations, []
        for annotation in show_progress("activations", annotations, len(annotations)):
            rgb = Sample.from_image(annotation.image).pixels()
            self.activations.append(
                list(detector.compute_activations(rgb, range(len(CLASS_NAMES))))
            )

    def detect_objects(self, method, fraction):
        rows = []
        for annotation, activations in zip(self.annotations, self.activations, strict=True):
            for label, activation in zip(CLASS_NAMES, activations, strict=True):
                scores, boxes = method(activation, fraction)
                boxes = round_boxes(boxes, activation.size)
                rows += [(label, *row, annotation.id) for row in zip(scores, boxes, strict=True)]
        return Detections.of(*zip(*rows, strict=True))

    def evaluate_detections(self, detections):
        return evaluate(detections, self.annotations, CLASS_NAMES, PROTOCOL_NAME)

    def match_detections(self, detections):
        """Return the scores and true positive flags of all classes, and the number of objects."""
        matchings = [
            match(detections, self.annotations, label, PROTOCOL_NAME) for label in CLASS_NAMES
        ]
        scores = np.concatenate([matching.scores[~matching.ignored] for matching in matchings])
        flags = np.concatenate([matching.true[~matching.ignored] for matching in matchings])
        return scores, flags, sum(matching.objects for matching in matchings)


def measure_method(method, train, val):
    """Return the fraction and threshold chosen on `train`, and the APs and F1 on `val`."""
    candidates = [train.detect_objects(method, fraction) for fraction in PEAK_FRACTIONS]
    best_index = np.argmax([train.evaluate_detections(table).mean.ap for table in candidates])
    threshold = choose_min_score(*train.match_detections(candidates[best_index]))
    detections = val.detect_objects(method, PEAK_FRACTIONS[best_index])
    evaluation = val.evaluate_detections(detections)
    scores, true_positive, gt_count = val.match_detections(detections)
    f1 = 2 * true_positive[scores >= threshold].sum() / ((scores >= threshold).sum() + gt_count)
    aps = [evaluation.classes[label].ap for label in CLASS_NAMES]
    return PEAK_FRACTIONS[best_index], threshold, *aps, evaluation.mean.ap, f1


@click.command(help=__doc__, params=list(source_options))
@click.option("--classifier", "classifier_name", default="timm/resnet18.a1_in1k")
@click.option("--train-stride", default=3, help="Use every Nth image of `train`.")
@click.option("--val-stride", default=1, help="Use every Nth image of `val`.")
def main(voc, mirror, classifier_name, train_stride, val_stride):
    dataset = open_dataset(Experiments.from_source(voc, mirror).dataset)
    detector = esslocal.from_classifier(classifier_name, IMAGENET_OUTPUTS).detector
    train = Split(detector, dataset.read("train")[::train_stride])
    val = Split(detector, dataset.read("val")[::val_stride])
    print(f"{len(train.annotations)} train and {len(val.annotations)} val images\n")
    columns = "Fraction", "Threshold", *CLASS_NAMES, "Mean AP", "F1"
    print(f"| Method | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    for name, method in METHODS_BY_NAME.items():
        values = measure_method(method, train, val)
        print(f"| {name} | {' | '.join(f'{value:.3f}' for value in values)} |", flush=True)


if __name__ == "__main__":
    main()
