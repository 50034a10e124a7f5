"""Tests of the weak family's instance grouping, patch sampling and affinities."""

from itertools import combinations

import numpy as np
import pytest

from esslocal.detectors.weak.instances import (
    PatchPredictions,
    compute_quality_map,
    find_instances,
    search_mask_box,
    split_components,
)
from esslocal.detectors.weak.targets import PatchTargets, sample_patches


def build_predictions(object_boxes, shape=(8, 12)):
    """Return predictions in which each patch of an object of class 0 predicts its box exactly."""
    foreground, boxes = np.zeros(shape, np.float32), np.zeros((*shape, 4), np.float32)
    for left, top, right, bottom in object_boxes:
        foreground[top:bottom, left:right] = 1
        boxes[top:bottom, left:right] = left, top, right, bottom
    return PatchPredictions(np.dstack([foreground, 1 - foreground]), boxes, np.ones(shape))


@pytest.mark.parametrize("seed", range(3))
def test_mask_box_maximizes_the_quality_over_all_boxes(seed):
    mask = np.random.default_rng(seed).random((3, 4)) ** 4
    quality = compute_quality_map(mask).astype(float)
    expected = max(
        quality[top:bottom, left:right].sum()
        for top, bottom in combinations(range(quality.shape[0] + 1), 2)
        for left, right in combinations(range(quality.shape[1] + 1), 2)
    )
    left, top, right, bottom = np.rint(search_mask_box(mask) * len(quality) / len(mask)).astype(int)
    assert quality[top:bottom, left:right].sum() == pytest.approx(expected)


def test_adjacent_objects_are_one_component_but_two_instances():
    expected = [[1, 2, 5, 7], [5, 2, 10, 7]]
    predictions = build_predictions(expected)
    (component,) = split_components(0, predictions.probabilities[..., 0])
    assert component.box.tolist() == [1, 2, 10, 7]
    assert sorted(item.box.tolist() for item in find_instances(predictions, 0.3)) == expected


def test_instance_count_is_not_limited():
    object_boxes = [[x, y, x + 2, y + 2] for x in range(0, 24, 2) for y in range(0, 18, 2)]
    instances = list(find_instances(build_predictions(object_boxes, (18, 24)), 0.3))
    assert len(instances) == len(object_boxes)


def test_background_has_no_instance():
    assert not list(find_instances(build_predictions([]), 0.3))


def test_sampling_skips_ignored_patches_and_keeps_the_foreground_fraction():
    labels, weights = np.array([0, 0, 1, 2, 2, 2]), np.array([1.0, 0, 0.1, 1, 1, 0])
    targets = PatchTargets(labels, weights, np.ones((6, 4)))
    indices = sample_patches(targets, 2, 0.6, (10, 500), np.random.default_rng(0))
    assert set(indices.ravel()) == {0, 2, 3, 4}
    assert (labels[indices] < 2).mean() == pytest.approx(0.6, abs=0.03)


def test_affinities_match_a_naive_loop():
    torch = pytest.importorskip("torch", reason="needs the deep extra")
    from esslocal.detectors.weak import head

    features = np.random.default_rng(0).normal(size=(4, 7, 5)).astype(np.float32)
    centred = features - features.mean((0, 1)) / 2
    normalized = centred / np.linalg.norm(centred, axis=2, keepdims=True)
    positions = [(0, 0), (2, 3), (3, 6)]
    expected = [
        [
            normalized[row, column] @ normalized[row + dy, column + dx]
            if 0 <= row + dy < 4 and 0 <= column + dx < 7
            else head._OUTSIDE_SIMILARITY
            for dy, dx in head._NEIGHBOUR_OFFSETS
        ]
        for row, column in positions
    ]
    indices = torch.tensor([7 * row + column for row, column in positions])
    inputs = head.PatchHead(5, 1).build_inputs(torch.tensor(features), indices).numpy()
    np.testing.assert_allclose(inputs[:, 5:] / head._AFFINITY_SCALE, expected, atol=1e-5)
