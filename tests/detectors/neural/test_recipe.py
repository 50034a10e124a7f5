"""The parts of the neural family that need no torch: the recipe, crops and postprocessing."""

import cv2
import numpy as np
import pytest

from esslocal.box_ops import compute_nesting
from esslocal.config import load_config
from esslocal.detectors.neural import validation
from esslocal.detectors.neural.augmentation import IGNORED_LABEL, Crop, sample_crop, sample_mosaic
from esslocal.detectors.neural.metadata import COARSE_STRIDE
from esslocal.detectors.neural.recipe import choose_recipe, choose_resize_config
from esslocal.samples import Sample
from esslocal.utils.errors import InputError

DEEP_CONFIG = load_config("deep", ["data.mirror=true", "data.turn=true"])


def make_sample(size, object_side, group_id=0, labels=(0,), **fields):
    """Return a sample without pixels, with a square object at (30, 20) for each label."""
    boxes = np.array([[30, 20, 30 + object_side, 20 + object_side]] * len(labels), float)
    objects = boxes.reshape(-1, 4), np.array(labels, int), np.zeros(len(labels), bool)
    return Sample("", np.zeros(1), "", size, *objects, duplicate_group_id=group_id, **fields)


@pytest.mark.parametrize(
    ("size", "object_side", "is_tiled"),
    [
        ((640, 480), 30, False),
        ((640, 480), 100, False),
        ((200, 200), 120, False),
        ((10**4,) * 2, 30, True),
    ],
)
def test_objects_are_scaled_into_the_configured_range(size, object_side, is_tiled):
    config = choose_resize_config([make_sample(size, object_side)], DEEP_CONFIG)
    object_cells = object_side * config.compute_scale(size) / COARSE_STRIDE
    min_cells = DEEP_CONFIG.scale.min_object_cells * (0.65 if object_side < 40 else 1)
    assert 0.9 * min_cells < object_cells < 1.3 * DEEP_CONFIG.scale.max_object_cells
    assert (config.get_max_working_side() > config.tile_size) == is_tiled


@pytest.mark.parametrize(("patch_count", "expected_side"), [(4096, 752), (960, 528), (100, 448)])
def test_the_smallest_quartile_raises_the_scale_within_the_patch_count(patch_count, expected_side):
    samples = [make_sample((640, 480), side) for side in (32, 32, 60, 60, 60)]
    settings = load_config("deep", [f"features.dino.patches={patch_count}"])
    assert choose_resize_config(samples, settings).long_side == expected_side


@pytest.mark.parametrize("object_side", [12, 16, 60])
def test_the_transformer_keeps_to_its_patch_count(object_side):
    config = choose_resize_config([make_sample((640, 480), object_side)], DEEP_CONFIG)
    patch_count = 640 * 480 * (config.scale_factor / COARSE_STRIDE) ** 2
    expected_count = min(patch_count, 960) * max(patch_count / 64**2, 1)
    assert config.patch_fraction * patch_count == pytest.approx(expected_count, rel=0.03)


def test_a_config_without_a_backbone_is_rejected():
    with pytest.raises(InputError, match="cannot both be empty"):
        load_config("deep", ["features.dino.model=''"])


def test_the_scale_depends_on_image_size_only_if_object_size_does():
    sizes = [(400, 300), (800, 600), (3200, 2400)]
    relative = choose_resize_config([make_sample(size, size[0] / 8) for size in sizes], DEEP_CONFIG)
    assert relative.compute_scale(sizes[0]) == 8 * relative.compute_scale(sizes[2])
    fixed = choose_resize_config([make_sample(size, 40) for size in sizes], DEEP_CONFIG)
    assert fixed.compute_scale(sizes[0]) == fixed.compute_scale(sizes[2])


@pytest.mark.parametrize("cache_stride", [1, 2])
def test_crop_boxes_are_aligned_with_their_objects(cache_stride):
    sample = make_sample((300, 200), 60, ignored=np.array([[200.0, 100, 290, 190]]))
    pixels = np.zeros((200, 300, 3), np.uint8)
    pixels[20:80, 30:90] = 255
    pixels = pixels[::cache_stride, ::cache_stride].copy()
    recipe, seen_labels = choose_recipe([sample], DEEP_CONFIG), set()
    for seed in range(40):
        rng, crop_size = np.random.default_rng(seed), np.array([240, 200])
        image, boxes, labels = sample_crop(sample, pixels, crop_size, np.ones(1), recipe, rng)
        x, y, width, height = cv2.boundingRect(np.uint8(image[..., 0] > 130))
        assert abs(boxes[labels == 0] - (x, y, x + width, y + height)).max(initial=0) < 1
        seen_labels.update(labels.tolist())
    assert seen_labels == {0, IGNORED_LABEL}


@pytest.mark.parametrize("seed", range(3))
def test_a_mosaic_s_boxes_are_aligned_with_its_tiles(seed):
    unused_labels = [0, 1, 2, 3]

    def sample_tile(size):
        label = unused_labels.pop()
        image = np.full((*size[::-1], 3), label, np.uint8)
        return Crop(image, np.array([[0, 0, *size]]), np.array([label]))

    image, boxes, labels = sample_mosaic(sample_tile, 64, np.random.default_rng(seed))
    assert sorted(labels) == [0, 1, 2, 3]
    for box, label in zip(boxes, labels, strict=True):
        x, y, width, height = cv2.boundingRect(np.uint8(image[..., 0] == label))
        assert box.tolist() == [x, y, x + width, y + height]


def test_validation_split_keeps_duplicates_together_and_excludes_rare_classes():
    samples = [make_sample((99, 99), 9, index // 2, (int(index < 2),)) for index in range(36)]
    for seed in range(20):
        is_validation = validation.split_validation(samples, np.random.default_rng(seed))
        assert (is_validation.sum(), is_validation[:2].any()) == (6, False)
        assert (is_validation[::2] == is_validation[1::2]).all()


def test_the_score_threshold_has_the_best_f1():
    scores = np.array([0.9, 0.8, 0.7, 0.6, 0.4, 0.3, 0.2])
    threshold = validation.choose_score_threshold(scores, np.array([1, 1, 0, 1, 0, 0, 0]), 3)
    assert threshold == pytest.approx(0.5, abs=0.011)


def test_training_work_does_not_grow_with_image_size():
    small, large = (
        choose_recipe([make_sample((side, side), 30)] * 30, DEEP_CONFIG) for side in (640, 20_000)
    )
    assert large.steps == small.steps
    assert large.batch_size * large.crop_size**2 < 1.3 * small.batch_size * small.crop_size**2


def test_validation_uses_one_tile_around_an_object():
    sample = make_sample((40_000, 300), 40, labels=(0, 1))
    sample.boxes[0] += 30_000, 0, 30_000, 0
    pixels = np.zeros((300, 40_000, 3), np.uint8)
    pixels[20:60, 30_030:30_070] = 255
    config = choose_resize_config([sample], DEEP_CONFIG)
    tile = validation.cut_working_tile(sample, pixels, config)
    x, y, width, height = cv2.boundingRect(np.uint8(tile.pixels()[..., 0] > 127))
    assert (tile.size[0], tile.labels.tolist()) == (config.tile_size, [0])
    assert tile.boxes[0] == pytest.approx((x, y, x + width, y + height), abs=1)


def test_holdout_ap_is_the_mean_over_classes_with_objects():
    matches = np.array([(0, 0.9, 0), (0, 0.8, 1), (1, 0.7, 1), (2, 0.99, 0)])
    assert validation.compute_mean_ap(matches, np.array([1, 4, 0])) == pytest.approx(0.375)


@pytest.mark.parametrize(("labels", "tuned_layers"), [((0, 0, 0), 0), ((0, 1, 2), 8)])
def test_the_transformer_is_frozen_if_sizes_vary_within_a_class(labels, tuned_layers):
    samples = [
        make_sample((640, 480), 20 * 3**index, index, (label,))
        for index, label in enumerate(labels)
    ]
    assert choose_recipe(samples, DEEP_CONFIG).tuned_layers == tuned_layers


def test_only_a_box_inside_a_higher_scoring_box_of_its_class_is_nested():
    boxes = np.array([[0, 0, 99, 99], [9, 9, 40, 40], [9, 9, 40, 40], [80, 0, 180, 99]], float)
    labels = np.array([0, 0, 1, 0])
    assert compute_nesting(labels, np.array([0.9, 0.5, 0.5, 0.5]), boxes).tolist() == [0, 1, 0, 0]
    assert not compute_nesting(labels, np.array([0.4, 0.5, 0.5, 0.5]), boxes).any()
