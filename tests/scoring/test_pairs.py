import numpy as np
import pytest

from esslocal.box_ops import box_iou
from esslocal.boxes import Annotation, Detections
from esslocal.scoring.bootstrap import resampled_ap
from esslocal.scoring.evaluate import evaluate, rankings_under
from esslocal.scoring.pairs import iter_candidate_pairs
from esslocal.scoring.ranking import GroundTruth


def sample_boxes(rng, count, image_side):
    top_left = rng.integers(0, image_side, (count, 2))
    return np.hstack([top_left, top_left + rng.integers(1, 9, (count, 2))]).astype(float)


@pytest.mark.parametrize("seed", range(5))
def test_best_matches_equal_a_comparison_of_all_pairs(seed):
    rng = np.random.default_rng(seed)
    gt_images, query_images = np.repeat([0, 1, 3], [5, 300, 70]), rng.integers(0, 5, 900)
    gt_boxes, query_boxes = sample_boxes(rng, 375, 30), sample_boxes(rng, 900, 30)
    is_crowd = rng.random(375) < 0.1
    ious = box_iou(query_boxes, gt_boxes) * (query_images[:, None] == gt_images) * ~is_crowd
    ground_truth = GroundTruth(gt_boxes, gt_images, is_crowd, is_crowd, np.ones(len(gt_boxes)))
    indices, best_ious = ground_truth.find_best_matches(query_boxes, query_images)
    assert np.array_equal(best_ious, ious.max(axis=1))
    assert np.array_equal(indices, np.where(ious.any(axis=1), ious.argmax(axis=1), -1))


def test_a_crowded_image_has_a_bounded_number_of_pairs_per_box():
    boxes, images = sample_boxes(np.random.default_rng(0), 5000, 700), np.zeros(5000, int)
    pairs = np.hstack([*map(np.stack, iter_candidate_pairs(boxes, images, boxes, images))])
    assert np.unique(pairs, axis=1).shape[1] == pairs.shape[1] < 50 * len(boxes)


@pytest.mark.parametrize("protocol", ["voc2007", "voc2010"])
def test_a_bootstrap_round_equals_scoring_the_repeated_images(protocol):
    rng, labels = np.random.default_rng(1), ("cat",) * 4
    gt_boxes = [sample_boxes(rng, 4, 50) for _ in range(6)]
    scores = [np.append(1 + rng.random(3), rng.random(2)) for _ in gt_boxes]

    def build_test_set(image_indices):
        annotations, parts = [], []
        for position, index in enumerate(image_indices):
            boxes = gt_boxes[index]
            annotations.append(Annotation(str(position), labels, boxes, np.zeros(4, bool)))
            predicted = np.vstack([boxes[:3] + 99 * (index == 2), boxes[:2] + 99])
            parts.append(Detections.of("cat", scores[index], predicted, str(position)))
        return Detections.concatenate(parts), annotations, ["cat"]

    samples = resampled_ap(rankings_under(protocol, *build_test_set(range(6))), 6, protocol, 5)
    resampling_rng = np.random.default_rng(0)
    for sample in samples:
        expected = evaluate(*build_test_set(resampling_rng.integers(6, size=6)), protocol).mean.ap
        assert sample == pytest.approx([expected, expected])
