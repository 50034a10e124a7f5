"""The network's components, against reference implementations and values derived by hand."""

import itertools

import numpy as np
import pytest

from esslocal.box_ops import batched_nms_with_voting, compute_nesting

torch = pytest.importorskip("torch", reason="needs the deep extra")

from esslocal.detectors.neural import (  # noqa: E402
    affinity,
    mask_search,
    network,
    postprocessing,
    tensor_ops,
)
from esslocal.detectors.neural.metadata import ResizeConfig  # noqa: E402
from esslocal.detectors.neural.preprocessing import Preprocessor  # noqa: E402


@pytest.fixture
def normalized_features():
    features = torch.randn(2, 4 * 8, 5, 7, generator=torch.Generator().manual_seed(0))
    return affinity.normalize_features(features, 8)


def select_intervals(scores, intervals):
    """Apply proposal NMS to boxes of height 1, given and returned as (left, right) pairs."""
    boxes = torch.tensor([(left, 0, right, 1) for left, right in intervals]).float()
    indices, voted_boxes = postprocessing.select_proposals(torch.tensor(scores), boxes, 0.12, 0.7)
    return indices.tolist(), voted_boxes[:, ::2].numpy()


def test_proposal_nms_keeps_the_best_box_and_votes_by_squared_score():
    indices, intervals = select_intervals([0.4, 0.8, 0.6], [(10, 110), (0, 100), (200, 300)])
    assert indices == [1, 2]
    # Boxes 0 and 1 have IoU 9/11, and weights 0.16 and 0.64.
    assert intervals == pytest.approx(np.array([(2, 102), (200, 300)]), abs=1e-4)


@pytest.mark.parametrize(("right", "expected_indices"), [(69, [0, 1]), (71, [0])])
def test_proposal_nms_suppresses_above_an_iou_of_70_percent(right, expected_indices):
    assert select_intervals([0.9, 0.5], [(0, 100), (0, right)])[0] == expected_indices


def test_a_suppressed_proposal_still_suppresses_others():
    # Adjacent boxes have IoU 9/11. Greedy NMS would keep the last, whose IoU with the first is 2/3.
    indices, intervals = select_intervals([0.8, 0.4, 0.2], [(0, 100), (10, 110), (20, 120)])
    assert indices == [0]
    assert intervals == pytest.approx(np.array([(2, 102)]), abs=1e-4)


def test_tied_proposals_are_both_kept_at_their_mean():
    indices, intervals = select_intervals([0.5, 0.5], [(0, 100), (10, 110)])
    assert indices == [0, 1]
    assert intervals == pytest.approx(np.array([(5, 105), (5, 105)]), abs=1e-4)


@pytest.mark.parametrize(
    ("scores", "expected_count"),
    [
        ([0.5, 0.041, 0.039], 2),
        ([0.02, 0.01], 1),
        (np.linspace(0.11, 0.05, 200).tolist(), 150),
        ([0.5] * 160 + [0.121, 0.119], 161),
    ],
    ids=["minimum-score", "best-is-always-kept", "top-k", "no-limit-above-threshold"],
)
def test_score_thresholds_before_proposal_nms(scores, expected_count):
    disjoint_intervals = [(index, index + 1) for index in range(len(scores))]
    assert select_intervals(scores, disjoint_intervals)[0] == list(range(expected_count))


def test_cell_coverage_is_the_fraction_of_each_cell_inside_the_box():
    pixels = torch.zeros(30, 40)
    pixels[4:21, 13:35] = 1
    expected = pixels.reshape(3, 10, 4, 10).mean((1, 3)).flatten()
    box = torch.tensor([13 / 40, 4 / 30, 35 / 40, 21 / 30])
    assert torch.allclose(tensor_ops.compute_cell_coverage(box, 3, 4), expected, atol=1e-6)


def test_neighbour_affinity_is_horizontal_then_vertical(normalized_features):
    offsets = [1, 3, 6, -1, -3, -6]
    affinities = affinity.compute_neighbour_affinity(normalized_features, offsets[:3])
    affinities = affinities[1].unflatten(0, (2, 2, len(offsets)))
    for axis, layer, index, y, x in itertools.product(*map(range, affinities.shape)):
        row, column = y + axis * offsets[index], x + (1 - axis) * offsets[index]
        grid, is_inside = normalized_features[1, layer + 1], 0 <= row < 5 and 0 <= column < 7
        expected = grid[y, x] @ grid[row, column] if is_inside else affinity._PADDING_SIMILARITY
        assert abs(affinities[axis, layer, index, y, x] - expected) < 1e-5


def test_box_affinity_of_one_patch_is_the_similarity_to_that_patch(normalized_features):
    box = torch.tensor([3 / 7, 2 / 5, 4 / 7, 3 / 5]).expand(2, 1, 4)
    expected = (normalized_features * normalized_features[:, :, 2:3, 3:4]).sum(-1).flatten(2)
    affinities = affinity.compute_box_affinity(normalized_features, box)
    assert torch.allclose(affinities[:, 0], expected, atol=1e-5)


@pytest.mark.parametrize("side", [1, 2, 5, 8, 9])
def test_the_tensor_search_equals_brute_force(side):
    maps = np.random.default_rng(side).integers(-9, 8, (40, side, side))
    maps[0], maps[1] = -abs(maps[0]) - 1, 0
    boxes = mask_search.find_best_boxes(torch.tensor(maps).float()).tolist()
    intervals = list(itertools.combinations(range(side + 1), 2))
    for scores, (left, top, right, bottom) in zip(maps, boxes, strict=True):
        sums = [scores[slice(*y), slice(*x)].sum() for y in intervals for x in intervals]
        assert left < right
        assert top < bottom
        assert scores[top:bottom, left:right].sum() == max(sums)


def test_mask_box_edges_are_at_the_interpolated_zero_crossing():
    centres = torch.arange(10) + 0.5
    x_distances, y_distances = 3.3 - (centres - 4.6).abs(), 2.4 - (centres - 8.7).abs()
    mask_logits = torch.where(y_distances[:, None] > 0, x_distances, -99)[None]
    left, _, right, bottom = (10 * mask_search.find_mask_boxes(mask_logits)[0]).tolist()
    assert (left, right, bottom) == pytest.approx((1.3, 7.9, 10), abs=1e-4)


@pytest.mark.parametrize("seed", range(5))
def test_detection_nms_equals_the_numpy_implementation(seed):
    rng = np.random.default_rng(seed)
    corners = rng.uniform(0, 30, (60, 2))
    boxes = np.hstack([corners, corners + rng.uniform(10, 50, (60, 2))])
    scores = rng.random((60, 3)) ** 4
    labels, expected_scores, expected_boxes = batched_nms_with_voting(boxes, scores, 0.5, 0.02, 0.7)
    expected_scores *= 1 - 0.35 * compute_nesting(labels, expected_scores, expected_boxes)
    expected = np.column_stack([expected_boxes, expected_scores, labels])
    actual = postprocessing.select_detections(torch.tensor(boxes), torch.tensor(scores), 0.5)
    actual = np.column_stack(actual)
    assert actual[actual[:, 4].argsort()] == pytest.approx(expected[expected[:, 4].argsort()], 1e-4)


@pytest.mark.parametrize(
    ("scale", "expected_shape", "expected_window_shape"),
    [(0, (320, 640), (1, 320, 1, 640)), (3, (1472, 2976), (2, 736, 3, 992))],
)
def test_preprocessing_splits_a_large_image_into_equal_windows(
    scale, expected_shape, expected_window_shape
):
    image = torch.zeros(500, 1000, 3, dtype=torch.uint8)
    image[250:] = 200
    preprocessor = Preprocessor(ResizeConfig(640, 1, 1000, 40, 2048, 64), 32, 1024)
    pixels, windows, size = preprocessor(image, torch.tensor(float(scale)))
    assert (pixels.shape[:2], windows.shape[:4]) == (expected_shape, expected_window_shape)
    assert size.tolist() == [1000, 500]
    assert (windows[0, 0].max(), windows[-1, -1].min()) == (0, 200)


def test_mask_iou_is_lower_for_a_diffuse_mask():
    mask_logits = torch.full((2, 4, 4), -20.0)
    mask_logits[0, 1:3, :2], mask_logits[1, 1:3] = 20, 0
    ious = network.compute_mask_iou(mask_logits, torch.tensor([[0, 0.25, 0.5, 0.75]] * 2))
    assert ious.tolist() == pytest.approx([1, 1 / 3], abs=1e-4)


def test_presence_lowers_the_score_of_an_absent_class():
    presence_logits = torch.full((1, 2, 8, 8), -9.0)
    presence_logits[0, 0, 2:6, 2:6] = 9
    boxes = torch.tensor([[0.25, 0.25, 0.75, 0.75]])
    ((present, absent),) = network.compute_presence_factors(presence_logits, boxes)
    assert absent < 0.1 < 0.99 < present
