"""Cell pooling, and the properties of every descriptor that uses it."""

import numpy as np
import pytest

from esslocal.features import colour, gradients, surf, texture
from esslocal.features.integral_images import (
    allocate_workspace,
    compute_cell_means,
    compute_integral_image,
    make_patch_rectangles,
)

parametrize_descriptors = pytest.mark.parametrize(
    ("module", "channels", "length"),
    [(surf, (), 64), (gradients, (), 128), (texture, (), 59), (colour, (3,), 96)],
)


def compute_pixel_weights(start, side, cell_count, length):
    """Return each pixel's weight in each cell along an axis; border pixels extend forever."""
    pixel_edges = np.r_[-np.inf, 1:length, np.inf]
    edges = np.linspace(start, start + side, cell_count + 1)
    return np.diff(np.clip(pixel_edges, edges[:-1, None], edges[1:, None])) * cell_count / side


@pytest.mark.parametrize("shape", [(1, 1), (1, 7), (13, 9)])
def test_cell_means_weight_pixels_by_area_and_replicate_the_border(shape):
    rng = np.random.default_rng(0)
    values = rng.random((*shape, 2))
    integral, workspace = compute_integral_image(values, 2), allocate_workspace(3, 2)
    for patch in make_patch_rectangles(rng.uniform(-8, 20, (50, 2)), rng.uniform(0.5, 30, 50)):
        x_weights = compute_pixel_weights(patch[0], patch[2], 3, shape[1])
        y_weights = compute_pixel_weights(patch[1], patch[3], 3, shape[0])
        expected = np.einsum("iy,jx,yxc->ijc", y_weights, x_weights, values)
        np.testing.assert_allclose(
            compute_cell_means(integral, patch, workspace), expected, atol=1e-6
        )


def test_a_patch_of_side_one_is_its_pixel():
    assert make_patch_rectangles(np.array([[3, 5]]), np.array([1])).tolist() == [[3, 5, 1, 1]]


@pytest.mark.parametrize(("x", "size"), [(np.nan, 8), (0, 0), (0, -4), (0, np.inf)])
def test_invalid_patches_are_rejected(x, size):
    with pytest.raises(ValueError, match="finite centres and positive sizes"):
        make_patch_rectangles(np.array([[x, 0]]), np.array([size]))


@parametrize_descriptors
@pytest.mark.parametrize("shape", [(1, 1), (1, 30), (30, 1), (2, 3), (37, 50)])
def test_descriptors_are_finite_and_independent_of_other_patches(module, channels, length, shape):
    rng = np.random.default_rng(1)
    image = rng.integers(0, 256, shape + channels, np.uint8)
    xy, sizes = rng.uniform(-20, 70, (12, 2)), rng.choice([1, 7.5, 16, 64, 900], 12)
    descriptors = module.describe_patches(image, xy, sizes)
    assert (descriptors.shape, descriptors.dtype) == ((12, length), np.float32)
    assert np.isfinite(descriptors).all()
    np.testing.assert_array_equal(
        module.describe_patches(image, xy[::-3], sizes[::-3]), descriptors[::-3]
    )
    assert module.describe_patches(image, xy[:0], sizes[:0]).shape == (0, length)
