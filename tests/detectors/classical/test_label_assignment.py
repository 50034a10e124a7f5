import numpy as np
import pytest

from esslocal.detectors.classical import refiner
from esslocal.detectors.classical.encoded_samples import EncodedSample
from esslocal.detectors.classical.pooled import dense
from esslocal.detectors.classical.search_grid import SearchGrid


def make_example(labels, gt_boxes):
    difficult = np.zeros(len(labels), bool)
    return EncodedSample(np.array(labels), np.array(gt_boxes, float), difficult, None)


def test_refiner_targets_depend_on_iou():
    example = make_example([1], [[0, 0, 100, 100]])
    boxes = np.array([[0, 0, width, 100] for width in (80, 55, 30, 20)], float)  # IoU = width / 100
    class_targets, box_deltas = refiner.assign_targets(boxes, example, 2)
    assert class_targets == pytest.approx(
        np.array([[0, 0, 1], [0.5, 0, 0.5], [1, 0, 0], [1, 0, 0]])
    )
    expected = [[0, 0, 5 * (100 - width) / width, 0] for width in (80, 55, 30)]
    assert box_deltas[:3] == pytest.approx(np.array(expected))
    assert np.isnan(box_deltas[3]).all()


def test_dense_targets_decay_from_the_centre_and_the_smaller_box_occludes():
    example = make_example([1, 0], [[40, 40, 60, 60], [0, 0, 100, 100]])
    centres = np.array([[50, 50], [25, 50], [100, 50], [150, 50]], float)
    targets = dense.assign_targets(centres, example, 2, SearchGrid.from_image_size((200, 100), 20))
    expected = [[0, 0, 1], [0.15, 0.85, 0], [0.6, 0.4, 0], [1, 0, 0]]
    assert targets == pytest.approx(np.array(expected))
