import numpy as np
import pytest

from esslocal.box_ops import batched_nms_with_voting, box_iou, elementwise_box_ioa, nms


def test_iou_and_ioa_have_exact_values():
    boxes = np.array([[0, 0, 10, 10], [5, 0, 10, 10], [10, 0, 20, 10], [3, 3, 3, 3]])
    assert box_iou(boxes[:2], boxes).tolist() == [[1, 0.5, 0, 0], [0.5, 1, 0, 0]]
    assert box_iou(boxes[3:], boxes[3:]).tolist() == [[0]]
    assert elementwise_box_ioa(boxes, boxes[1]).tolist() == [0.5, 1, 0, 0]


@pytest.mark.parametrize("box_count", [0, 1, 300])
def test_nms_equals_the_naive_algorithm(box_count):
    rng = np.random.default_rng(0)
    top_left = rng.integers(0, 30, (box_count, 2))
    boxes = np.hstack([top_left, top_left + rng.integers(4, 9, (box_count, 2))])
    expected = []
    for index, ious in enumerate(box_iou(boxes, boxes)):
        if (ious[expected] <= 0.5).all():
            expected.append(index)
    assert nms(boxes, 0.5).tolist() == expected


def test_batched_nms_votes_by_squared_score_within_each_class():
    boxes = np.array([[0, 0, 10, 10], [0, 0, 15, 10], [50, 0, 60, 10]], float)
    scores = np.array([[0.8, 0], [0.4, 0.3], [0.05, 0]])
    labels, kept_scores, voted_boxes = batched_nms_with_voting(boxes, scores, 0.5, 0.1, 0.6)
    assert (labels.tolist(), kept_scores.tolist()) == ([0, 1], [0.8, 0.3])
    np.testing.assert_allclose(voted_boxes, [[0, 0, 11, 10], [0, 0, 15, 10]])
