"""Label assignment and each loss, against values derived by hand."""

import math

import pytest

torch = pytest.importorskip("torch", reason="needs the deep extra")

from esslocal.detectors.neural import losses  # noqa: E402
from esslocal.detectors.neural.augmentation import IGNORED_LABEL, PADDING_LABEL  # noqa: E402
from esslocal.detectors.neural.network import DenseOutput  # noqa: E402

LOG_2, LOG_3, LOG_4 = math.log(2), math.log(3), math.log(4)
"""A logit of 0 is a probability of 1/2, and a logit of log 3 is a probability of 3/4."""


def make_dense_output(boxes_by_cell):
    """Return 4 × 4 cells over a 32 × 32 image, with a probability of 1/2 for both classes.

    Cell 4 · row + column predicts its own 8 × 8 square, unless `boxes_by_cell` gives its box.
    """
    points = torch.tensor([(x, y) for y in range(4, 32, 8) for x in range(4, 32, 8)]).float()
    boxes = torch.cat([points - 4, points + 4], 1)
    for cell, box in boxes_by_cell.items():
        boxes[cell] = torch.tensor(box)
    return DenseOutput(torch.zeros(1, 16, 2), boxes[None], points)


def make_ground_truth(*objects):
    """Convert (box, label) pairs to the boxes and labels of a batch of one image."""
    boxes, labels = zip(*objects, strict=True)
    return torch.tensor([boxes]).float(), torch.tensor([labels])


def assign_objects(dense, *objects):
    """Return the assignment of one image, with each field as a list."""
    assignment = losses.assign_labels(dense, dense.logits.sigmoid(), *make_ground_truth(*objects))
    return losses.Assignment(*(field[0].tolist() for field in assignment))


def get_positive_cells(assignment):
    return {cell: value for cell, value in enumerate(assignment.normalized_alignment) if value}


def test_alignment_is_relative_to_the_best_cell_inside_the_object():
    # The four cells inside are equally far from the centre. Their IoUs are 1, 1/2, 1/4 and 1/4.
    dense = make_dense_output({0: (0, 0, 16, 16), 1: (8, 0, 16, 16), 2: (0, 0, 16, 16)})
    dense.logits[0, 5, 1] = LOG_3
    dense.logits[0, 4, 0] = LOG_3  # This is not the object's class, so it has no effect.
    assignment = assign_objects(dense, ((0, 0, 16, 16), 1))
    assert get_positive_cells(assignment) == pytest.approx(
        {
            0: 1,
            1: (0.52 / 1.02) ** 3,
            4: (0.27 / 1.02) ** 3,
            5: (0.27 / 1.02) ** 3 * math.sqrt(0.77 / 0.52),
        },
        rel=1e-5,
    )
    assert [assignment.ious[cell] for cell in (0, 1, 4, 5)] == pytest.approx([1, 0.5, 0.25, 0.25])


def test_only_the_nine_best_aligned_cells_are_positive():
    # All 16 cells are inside and have IoU 1. They are 0, 1/3 or 2/3 half-sides from the centre.
    gt_box = -12, -12, 36, 36
    assignment = assign_objects(make_dense_output(dict.fromkeys(range(16), gt_box)), (gt_box, 0))
    edge, corner = math.exp(-1.5 / 9), math.exp(-3 / 9)
    expected = {5: 1} | dict.fromkeys((1, 4, 6, 9), edge) | dict.fromkeys((0, 2, 8, 10), corner)
    assert get_positive_cells(assignment) == pytest.approx(expected, rel=1e-5)


def test_a_tiny_object_between_cell_centres_has_a_positive_cell():
    assignment = assign_objects(make_dense_output({}), ((4.5, 4.5, 5.5, 5.5), 0))
    assert get_positive_cells(assignment) == {0: 1}


@pytest.mark.parametrize(("box", "gt_index"), [((0, 0, 16, 8), 0), ((8, 0, 24, 8), 1)])
def test_a_cell_in_two_objects_is_matched_by_iou(box, gt_index):
    objects = ((0, 0, 16, 8), 0), ((8, 0, 24, 8), 1)
    assignment = assign_objects(make_dense_output({1: box}), *objects)
    assert get_positive_cells(assignment).keys() == {0, 1, 2}
    assert assignment.matched_gt_indices[:3] == [0, gt_index, 1]
    assert assignment.ious[:3] == pytest.approx([0.5, 1, 0.5])


def test_ignored_regions_invalidate_only_negative_cells_and_padding_has_no_effect():
    objects = ((0, 0, 8, 8), 0), ((0, 0, 16, 16), IGNORED_LABEL), ((0, 0, 32, 32), PADDING_LABEL)
    assignment = assign_objects(make_dense_output({}), *objects)
    assert get_positive_cells(assignment) == {0: 1}
    assert [cell for cell, is_valid in enumerate(assignment.is_valid) if not is_valid] == [1, 4, 5]


def test_dense_loss_is_quality_focal_loss_plus_giou_loss():
    # Cell 0 has intersection 32, union 96 and an enclosing box of 96: IoU = GIoU = 1/3.
    # Cell 2 has intersection 16, union 112 and an enclosing box of 144: IoU = 1/7.
    dense = make_dense_output({0: (4, 0, 12, 8), 2: (20, 4, 28, 12)})
    dense.logits[0, 0, 1] = LOG_3
    objects = ((0, 0, 8, 8), 1), ((16, 0, 24, 8), 0), ((24, 24, 32, 32), IGNORED_LABEL)
    loss, sampling_weights = losses.compute_dense_loss(dense, *make_ground_truth(*objects))

    cell_0_loss = (math.log(4 / 3) / 3 + LOG_4 * 2 / 3) * (3 / 4 - 1 / 3) ** 2
    cell_2_loss = LOG_2 * (1 / 2 - 1 / 7) ** 2
    negative_loss = 28 * LOG_2 / 4  # 32 logits, less 2 positive and 2 ignored ones.
    class_loss = (cell_0_loss + cell_2_loss + negative_loss) / 8
    box_loss = ((1 - 1 / 3) + (1 - (1 / 7 - 32 / 144))) / 2
    assert loss.item() == pytest.approx(2 * (class_loss + box_loss), rel=1e-5)
    expected_weights = [0.7501**2 / 4, 0.5001**2, 0.5001**2 / 4, 0.0001**2]
    assert sampling_weights[0, [0, 1, 2, 15]].tolist() == pytest.approx(expected_weights, rel=1e-5)


def test_dense_loss_weights_boxes_by_alignment():
    # Cell 0 has IoU 1, and cell 1 has IoU 1/2 at the same distance from the centre.
    dense = make_dense_output({0: (0, 0, 16, 8)})
    loss, _ = losses.compute_dense_loss(dense, *make_ground_truth(((0, 0, 16, 8), 0)))
    class_loss = 31 * LOG_2 / 4 / 8  # Only cell 1's probability equals its target.
    weight = (0.52 / 1.02) ** 3 + 0.2
    assert loss.item() == pytest.approx(2 * (class_loss + 0.5 * weight / (1.2 + weight)), rel=1e-5)


def test_dense_loss_without_objects_has_only_negative_terms():
    ground_truth = make_ground_truth(((0, 0, 32, 32), PADDING_LABEL))
    loss, _ = losses.compute_dense_loss(make_dense_output({}), *ground_truth)
    assert loss.item() == pytest.approx(2 * 32 * LOG_2 / 4 / 8, rel=1e-5)


def test_presence_loss_uses_patch_coverage_as_target_and_ignored_coverage_as_weight():
    # Of the 2 × 2 patches, the object covers patch 0 and half of patch 1. Half of 3 is ignored.
    objects = ((0, 0, 0.75, 0.5), 1), ((0.75, 0.5, 1, 1), IGNORED_LABEL)
    ground_truth = make_ground_truth(*objects, ((0, 0, 1, 1), PADDING_LABEL))
    loss = losses.compute_presence_loss(torch.full((1, 2, 2, 2), LOG_3), *ground_truth)
    class_0_loss = 3.5 * LOG_4
    class_1_loss = 1.5 * math.log(4 / 3) + 2 * LOG_4
    assert loss.item() == pytest.approx((class_0_loss + class_1_loss) / 30, rel=1e-5)


def test_presence_loss_is_a_mean_over_covered_patches_and_counts_overlaps_once():
    ground_truth = make_ground_truth(((0, 0, 1, 1), 0), ((0, 0, 1, 1), 0))
    loss = losses.compute_presence_loss(torch.full((1, 1, 8, 8), LOG_3), *ground_truth)
    assert loss.item() == pytest.approx(math.log(4 / 3), rel=1e-5)


def compute_roi_loss(*objects, box_count=1):
    """Return the loss for copies of the box (1, 1, 5, 5), whose RoI has 6 × 6 cells of one pixel.

    The mask has probability 3/4 inside that box and 1/4 outside, so the search returns the box.
    The class probabilities are 3/4 and 1/2.
    """
    mask_logits = torch.full((box_count, 6, 6), -LOG_3)
    mask_logits[:, 1:5, 1:5] = LOG_3
    logits = torch.tensor([[LOG_3, 0]] * box_count)
    boxes = torch.tensor([[[1.0, 1, 5, 5]] * box_count])
    return losses.compute_roi_loss(logits, mask_logits, boxes, *make_ground_truth(*objects)).item()


def compute_class_loss(quality):
    """Return half the cross-entropy of `compute_roi_loss`'s logits and the targets (quality, 0)."""
    return (quality * math.log(4 / 3) + (1 - quality) * LOG_4 + LOG_2) / 2


def compute_mask_loss(wrong_cell_count):
    """Return six times the mean cross-entropy of 36 cells that each have probability 3/4."""
    return 6 * ((36 - wrong_cell_count) * math.log(4 / 3) + wrong_cell_count * LOG_4) / 36


@pytest.mark.parametrize(
    ("gt_box", "label", "expected_sum"),
    [
        ((1, 1, 5, 5), 0, compute_class_loss(1) + compute_mask_loss(0)),
        ((1, 1, 3, 5), 0, compute_class_loss((0.5 - 0.25) / 0.65) + compute_mask_loss(8)),
        ((1, 1, 5, 2.5), 0, compute_class_loss((0.375 - 0.25) / 0.65) + compute_mask_loss(10)),
        ((1, 1, 5, 2.25), 0, compute_class_loss((0.3125 - 0.25) / 0.65)),
        ((7, 7, 9, 9), 0, compute_class_loss(0)),
        ((1, 1, 3, 5), IGNORED_LABEL, 0),
        ((1, 1, 2, 5), IGNORED_LABEL, compute_class_loss(0)),
        ((1, 1, 5, 5), PADDING_LABEL, compute_class_loss(0)),
    ],
    ids=[
        "iou-1",
        "iou-0.5",
        "fractional-edge",
        "below-positive-iou",
        "background",
        "ignored",
        "beside-ignored",
        "padding",
    ],
)
def test_roi_loss_of_one_box(gt_box, label, expected_sum):
    assert compute_roi_loss((gt_box, label)) == pytest.approx(expected_sum / 4, rel=1e-5)


def test_roi_loss_matches_the_highest_iou_and_is_a_mean_over_positive_boxes():
    loss = compute_roi_loss(((1, 1, 3, 5), 1), ((1, 1, 5, 5), 0), box_count=5)
    assert loss == pytest.approx(compute_class_loss(1) + compute_mask_loss(0), rel=1e-5)
