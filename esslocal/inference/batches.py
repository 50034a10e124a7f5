"""Runs a detector over a stream of images in batches, while a thread decodes the next batch."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import islice

import numpy as np

from esslocal.box_ops import round_boxes
from esslocal.boxes import Detections
from esslocal.detectors.interface import Detector
from esslocal.samples import Sample


def detect_samples(
    detector: Detector, samples: Iterable[Sample]
) -> Iterator[tuple[Sample, Detections]]:
    """Yield each sample with its unfiltered detections, by descending score, in original pixels."""
    stream = iter(samples)
    if detector.threaded:
        decoded_samples = (sample.decode_image(detector.longest) for sample in stream)
        stream = _prefetch_samples(decoded_samples, detector.batch)
    while batch := list(islice(stream, detector.batch)):
        for sample, detections in zip(batch, detector.predict_samples(batch), strict=True):
            if detector.whole_pixels:
                boxes = round_boxes(detections.boxes, sample.size).astype(float)
                detections = replace(detections, boxes=boxes)
            yield sample, detections.select(np.argsort(-detections.scores, kind="stable"))


def _prefetch_samples(samples: Iterator[Sample], prefetch_count: int) -> Iterator[Sample]:
    """Yield `samples`, while a thread evaluates the next `prefetch_count` of them."""
    with ThreadPoolExecutor(1) as pool:
        pending = deque(pool.submit(lambda: next(samples, None)) for _ in range(prefetch_count))
        while sample := pending.popleft().result():
            pending.append(pool.submit(lambda: next(samples, None)))
            yield sample
