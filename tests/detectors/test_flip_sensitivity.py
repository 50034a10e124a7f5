from dataclasses import replace

import cv2
import numpy as np
import pytest

from esslocal.detectors.flip_sensitivity import find_flip_sensitive_classes
from esslocal.samples import Sample

RIGHT_ARROW = np.array(
    [(0, 0.35), (0.55, 0.35), (0.55, 0), (1, 0.5), (0.55, 1), (0.55, 0.65), (0, 0.65)]
)
LEFT_ARROW = [1, 0] + RIGHT_ARROW * [-1, 1]
UP_ARROW = [0, 1] + RIGHT_ARROW[:, ::-1] * [1, -1]


def draw_samples(shapes, image_count):
    """Cycle through the (polygon, label) `shapes`, with random colours and jittered boxes."""
    rng, samples = np.random.default_rng(0), []
    for index in range(image_count):
        polygon, label = shapes[index % len(shapes)]
        rgb = rng.integers(60, 140, (100, 100, 3), np.uint8)
        top_left, size = rng.integers(5, 30, 2), rng.integers(40, 65, 2)
        cv2.fillPoly(rgb, [(top_left + polygon * size).astype(int)], rng.integers(0, 2, 3) * 255.0)
        box = np.array([[*top_left, *(top_left + size)]]) + rng.uniform(-2, 2, 4)
        objects = {"boxes": box, "labels": np.array([label]), "difficult": np.array([False])}
        samples.append(replace(Sample.from_image(rgb), duplicate_group_id=index, **objects))
    return samples


@pytest.mark.parametrize(
    ("shapes", "image_count", "expected"),
    [
        ([(LEFT_ARROW, 0), (RIGHT_ARROW, 1), (UP_ARROW, 2)], 36, [0, 1]),
        ([(LEFT_ARROW, 0), (RIGHT_ARROW, 1)], 8, [0, 1]),
        ([(RIGHT_ARROW, 0)], 15, [0]),
        ([(LEFT_ARROW, 0), (RIGHT_ARROW, 0), (UP_ARROW, 1)], 36, []),
        ([(RIGHT_ARROW, 0)], 1, []),
    ],
)
def test_classes_sensitive_to_a_horizontal_flip(shapes, image_count, expected):
    assert find_flip_sensitive_classes(draw_samples(shapes, image_count)) == expected


def test_classes_sensitive_to_a_vertical_flip():
    samples = draw_samples([(RIGHT_ARROW, 0), (UP_ARROW, 1)], 30)
    assert find_flip_sensitive_classes(samples, np.flipud) == [1]
