"""A complete family in one file. It scores a class by the colours frequent in its boxes."""

import numpy as np

from esslocal import best_box
from esslocal.boxes import Detections
from esslocal.detectors.interface import Detector, Evidence, Family
from esslocal.settings import Config, Few


class ToyConfig(Config, frozen=True, kw_only=True):
    levels: Few = 4
    """The number of quantization levels for each of red, green and blue."""


def quantize_colours(rgb, levels):
    return (rgb.astype(int) * levels // 256) @ [levels**2, levels, 1]


class ToyDetector(Detector):
    threaded = True
    batch = 3

    def __init__(self, config, classes, weights):
        self.config, self.classes, self.weights = config, classes, weights

    def predict(self, images):
        detections = []
        for rgb in images:
            colours = quantize_colours(rgb, self.config.levels)
            results = [best_box(class_weights[colours]) for class_weights in self.weights]
            scores, boxes = [result.score for result in results], [result.box for result in results]
            detections.append(Detections.of(self.classes, scores, boxes))
        return detections

    def evidence(self, image, labels):
        colours = quantize_colours(image, self.config.levels)[::8, ::8]
        y, x = np.indices(colours.shape).reshape(2, -1) * 8
        return [Evidence(x, y, self.weights[label][colours.ravel()]) for label in labels]

    def state(self):
        return {}, {"weights": self.weights}


class Toy(Family):
    settings = ToyConfig
    stages = {"extract": ["levels"]}  # noqa: RUF012

    def extract(self, samples, settings, run):
        def extract_colours(batch):
            for sample in batch:
                yield {"colours": quantize_colours(sample.pixels(), settings.levels)}

        return run.per_image("colours", samples, extract_colours, settings.levels)

    def fit(self, samples, settings, run):
        loaders, bin_count = self.extract(samples, settings, run), settings.levels**3

        def fit_weights(journal):
            box_counts, total_counts = np.zeros((len(run.classes), bin_count)), np.ones(bin_count)
            for sample, load in run.progress("counting", list(zip(samples, loaders, strict=True))):
                colours = load()["colours"]
                total_counts += np.bincount(colours.ravel(), minlength=bin_count)
                for label, box in zip(sample.labels, sample.boxes.astype(int), strict=True):
                    left, top, right, bottom = box
                    box_colours = colours[top:bottom, left:right].ravel()
                    box_counts[label] += np.bincount(box_colours, minlength=bin_count)
            return {"weights": box_counts / total_counts - 0.2}

        load_weights = run.fit("weights", fit_weights, settings)
        return ToyDetector(settings, run.classes, load_weights()["weights"])

    def load(self, settings, classes, header, arrays, device):
        return ToyDetector(settings, classes, arrays["weights"])
