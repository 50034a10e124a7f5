"""Compares the kernels with naive references, and the pruned search with an exhaustive one."""

from itertools import islice, product

import numpy as np
import pytest
from scipy import ndimage

from esslocal.box_ops import box_area, elementwise_box_intersection
from esslocal.retrieval import quantization, ranking
from esslocal.retrieval.box_refinement import refine_by_colour, refine_by_component
from esslocal.retrieval.contrast_search import SizeWeights, compute_bound, find_boxes_above
from esslocal.retrieval.ranking import Hit, find_top_hits
from esslocal.retrieval.size_prior import SizePrior


def compute_naive_scores(scores, size_weights):
    """Yield each allowed box with its score, computed from the definition."""
    upsampled = scores.clip(0).astype(float)
    upsampled = ndimage.zoom(upsampled, size_weights.cells, order=1, mode="nearest", grid_mode=True)
    padded = 0.3 * np.pad(upsampled, 4, "edge")
    padded[4:-4, 4:-4] = upsampled
    for h, w in np.argwhere(size_weights.weights) + 1:
        depth_y, depth_x = (max(1, int(0.15 * side + 0.5)) for side in (h, w))
        for y, x in product(range(4, len(upsampled) - h + 5), range(4, upsampled.shape[1] - w + 5)):
            rows, columns = padded[y : y + h], padded[:, x : x + w]
            strips = rows[:, x - depth_x : x], rows[:, x + w : x + w + depth_x]
            strips += columns[y - depth_y : y], columns[y + h : y + h + depth_y]
            sides = [strip.mean() for strip in strips]
            contrast = rows[:, x : x + w].mean() - 0.6 * max(sides) - 0.1 * sum(sides)
            yield (
                size_weights.weights[h - 1, w - 1] * contrast,
                (x - 4, y - 4, x + w - 4, y + h - 4),
            )


@pytest.mark.parametrize(
    ("shape", "cells"), [((1, 1), 1), ((1, 6), 2), ((6, 12), 1), ((5, 4), 2), ((4, 3), 3)]
)
@pytest.mark.parametrize("seed", range(3))
def test_an_images_boxes_are_those_of_brute_force_and_within_its_bound(shape, cells, seed):
    rng = np.random.default_rng(seed)
    scores = ndimage.gaussian_filter(rng.normal(0.2, 1, shape), seed / 2).astype(np.float32)
    weights = rng.random(np.multiply(shape, cells))
    size_weights = SizeWeights(weights * (weights > 0.3), cells)
    expected = []
    for score, box in sorted(compute_naive_scores(scores, size_weights), reverse=True):
        selected = np.reshape([other for _, other in expected], (-1, 4))
        smaller = np.minimum(box_area(selected), box_area(np.array(box)))
        if (
            score > 0.01
            and (elementwise_box_intersection(selected, np.array(box)) <= 0.4 * smaller).all()
        ):
            expected.append((score, box))
    results = list(find_boxes_above(scores, size_weights, 0.01))
    assert [box for _, box in results] == [box for _, box in expected]
    assert [score for score, _ in results] == pytest.approx([score for score, _ in expected])
    assert all(score <= compute_bound(scores, size_weights) for score, _ in results)


def generate_score_maps(rng, count):
    """Return noise maps, some with objects, then duplicates that tie, and blank maps."""
    score_maps = []
    for _ in range(count):
        scores = rng.normal(0, 0.1, rng.integers(5, 12, 2))
        for y, x, height, width in rng.integers(1, 7, (rng.poisson(0.5), 4)):
            scores[y : y + height, x : x + width] += rng.random()
        score_maps.append(scores.astype(np.float32))
    return [
        *score_maps,
        *score_maps[::3],
        np.zeros((4, 4), np.float32),
        -np.ones((4, 4), np.float32),
    ]


@pytest.mark.parametrize("seed", range(8))
def test_the_top_boxes_are_those_of_searching_every_image(seed):
    rng = np.random.default_rng(seed)
    score_maps, get_size_weights = (
        generate_score_maps(rng, 40),
        SizePrior([rng.uniform(0.05, 0.8, 2)]).get_size_weights,
    )
    for count, max_hits_per_image in (1, 1), (5, 1), (20, 20), (1000, 3):
        expected = [
            Hit(score, image_index, tuple(np.divide(box, get_size_weights(scores.shape).cells)))
            for image_index, scores in enumerate(score_maps)
            for score, box in islice(
                find_boxes_above(scores, get_size_weights(scores.shape), 1e-6), max_hits_per_image
            )
        ]
        expected.sort(key=lambda hit: -hit.score)
        assert (
            find_top_hits(score_maps, get_size_weights, count, max_hits_per_image)
            == expected[:count]
        )
    assert len({hit.image_index for hit in expected}) < len(expected)


def test_most_images_are_not_searched(monkeypatch):
    searched = []
    monkeypatch.setattr(
        ranking,
        "find_boxes_above",
        lambda *arguments: searched.append(1) or find_boxes_above(*arguments),
    )
    score_maps = generate_score_maps(np.random.default_rng(0), 300)
    assert (
        len(find_top_hits(score_maps, SizePrior([np.array([0.4, 0.4])]).get_size_weights, 10, 10))
        == 10
    )
    assert len(searched) < len(score_maps) / 5


@pytest.mark.parametrize("length", [4, 16, 384, 768])
def test_scores_from_the_codes_are_those_of_the_features(length):
    rng = np.random.default_rng(length)
    features = rng.normal(rng.normal(0, 9, length), rng.uniform(0.1, 3, length), (20, 30, length))
    quantized, weights = (
        quantization.quantize_features(features.astype(np.float32)),
        rng.normal(size=length),
    )
    assert (quantization.dequantize_features(quantized) - features).std() < 0.13 * features.std(
        (0, 1)
    ).mean() * 1.2
    expected = quantization.dequantize_features(quantized) @ weights + 3
    assert (
        quantization.compute_score_map(quantized, weights, 3.0) - expected
    ).std() < 0.05 * expected.std()

    for sign in 1, -1:  # The patches whose sums are furthest from zero.
        low, high = np.split(15 * (sign * weights > 0).astype(np.uint8), 2)
        quantized["codes"][0, 0] = low | high << 4
        extreme = (
            quantization.dequantize_features(quantized)[0, 0] - features.mean((0, 1))
        ) @ weights
        scores = quantization.compute_score_map(
            quantized, weights, -features.mean((0, 1)) @ weights
        )
        assert scores[0, 0] == pytest.approx(extreme, rel=0.02)


def test_refinement_moves_every_edge_towards_the_object():
    gt_box, initial_box = np.array([4, 3, 14, 12]), np.array([5.0, 5, 12, 10])
    scores = np.zeros((16, 20), np.float32)
    scores[3:12, 4:14] = 1
    assert (
        abs(refine_by_component(initial_box, scores) - gt_box) < 0.7 * abs(initial_box - gt_box)
    ).all()

    gt_box, initial_box = np.array([40, 30, 60, 54]), np.array([34.0, 36, 56, 60])
    rgb = np.random.default_rng(0).integers(90, 130, (80, 90, 3), np.uint8)
    rgb[30:54, 40:60, 0] += 100
    assert (
        abs(refine_by_colour(initial_box, rgb) - gt_box) < 0.7 * abs(initial_box - gt_box)
    ).all()
