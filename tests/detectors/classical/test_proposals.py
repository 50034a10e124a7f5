import numpy as np

from esslocal import config
from esslocal.box_ops import box_iou
from esslocal.detectors.classical.pooled.proposals import generate_proposals
from esslocal.detectors.classical.refiner import select_detections
from esslocal.samples import Sample


def test_adjacent_and_low_probability_objects_each_get_a_proposal():
    gt_boxes = np.array([[2, 3, 8, 12], [8, 3, 14, 12], [22, 15, 25, 18]])
    maps = np.zeros((2, 20, 30))
    for (left, top, right, bottom), probability in zip(gt_boxes, (0.9, 0.9, 0.1), strict=True):
        maps[1, top:bottom, left:right] = probability
    proposals = generate_proposals(maps, config.load_config("deep-pooled").search)
    assert box_iou(gt_boxes, proposals).max(axis=1).min() > 0.7


def test_a_thousand_adjacent_objects_each_get_a_proposal_and_survive_nms():
    profile = 1 - 0.6 * np.linspace(-0.8, 0.8, 5) ** 2
    maps = np.tile(np.outer(profile, profile), (1, 25, 40))
    gt_boxes = np.array([(x, y, x + 5, y + 5) for y in range(0, 125, 5) for x in range(0, 200, 5)])
    proposals = generate_proposals(maps, config.load_config("classic").search)
    assert box_iou(gt_boxes, proposals).max(axis=1).min() > 0.6
    assert len(select_detections(gt_boxes.astype(float), np.full((1000, 1), 0.9), 0.4)[0]) == 1000


def test_classic_zooms_in_only_on_small_objects():
    def choose_scale(side):
        objects = {"boxes": np.array([[0, 0, side, side]]), "difficult": np.array([False])}
        sample = Sample("", None, "", (1000, 800), **objects)
        adapted = config.load_config("classic").adapt_to_object_size([sample])
        return adapted.data.max_side, adapted.search.grid_size

    expected = [(500, 32), (500, 64), (1000, 128), (1500, 192)]
    assert [*map(choose_scale, (200, 40, 20, 2))] == expected


def test_nms_is_per_class():
    boxes = np.array([[0.0, 0, 10, 10], [0, 0, 10, 16], [20, 0, 30, 10]])
    probabilities = np.array([[0.9, 0], [0.8, 0.7], [0.6, 0]])
    labels, scores, kept_boxes = select_detections(boxes, probabilities, 0.4)
    assert (labels.tolist(), scores.tolist()) == ([0, 1, 0], [0.9, 0.7, 0.6])
    assert np.allclose(kept_boxes, boxes)
