import cv2
import numpy as np
import pytest

from esslocal.features import gradients


def compute_reference_histograms(image, cell_size, bin_count):
    padded = np.pad(image.astype(float), [(1, 1), (1, 1), (0, 0)], "edge")
    channel_gradients = (
        padded[1:-1, 2:] - padded[1:-1, :-2] + 1j * (padded[2:, 1:-1] - padded[:-2, 1:-1])
    )
    strongest = (channel_gradients.real**2 + channel_gradients.imag**2).argmax(
        axis=2, keepdims=True
    )
    gradient = np.take_along_axis(channel_gradients, strongest, axis=2)
    bin_distances = (
        np.angle(gradient / np.exp(2j * np.pi * np.arange(bin_count) / bin_count))
        * bin_count
        / (2 * np.pi)
    )
    votes = abs(gradient) * np.maximum(1 - abs(bin_distances), 0)

    def compute_cell_weights(length):
        cells = np.arange(-(-length // cell_size))
        position = np.clip((np.arange(length) + 0.5) / cell_size - 0.5, 0, cells[-1])
        return np.maximum(1 - abs(position - cells[:, None]), 0) / cell_size

    return np.einsum(
        "iy,jx,yxb->ijb", *map(compute_cell_weights, image.shape[:2]), votes, optimize=True
    )


@pytest.mark.parametrize("cell_size", [4, 8])
@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (9, 1), (8, 16), (27, 34)])
def test_hog_matches_the_reference(shape, cell_size):
    rgb = np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)
    signed = compute_reference_histograms(rgb, cell_size, 18)
    unsigned = signed[..., :9] + signed[..., 9:]
    energy = np.pad((unsigned**2).sum(axis=2), 1, "edge")
    expected = np.zeros((*signed.shape[:2], 31))
    for i, j, top, left in np.ndindex(*signed.shape[:2], 2, 2):
        norm = np.sqrt(energy[i + top :, j + left :][:2, :2].sum() + 0.01)
        clipped = np.minimum(np.r_[signed[i, j], unsigned[i, j]] / norm, 0.2)
        expected[i, j, :27] += clipped / 2
        expected[i, j, 27 + 2 * top + left] = clipped[:18].sum() / np.sqrt(18)
    hog = gradients.compute_hog(rgb, cell_size)
    assert (hog.shape, hog.dtype) == (expected.shape, np.float32)
    np.testing.assert_allclose(hog, expected, atol=0.01)


def test_root_sift_matches_the_reference():
    grey = np.random.default_rng(1).integers(0, 256, (30, 40), np.uint8)
    cells = (
        compute_reference_histograms(grey[..., None], 2, 8)[2:10, 5:13]
        .reshape(4, 2, 4, 2, 8)
        .sum((1, 3))
    )
    descriptors = gradients.describe_patches(grey, np.array([[17.5, 11.5]]), np.array([16]))
    np.testing.assert_allclose(descriptors[0] ** 2, cells.ravel() / cells.sum(), atol=1e-4)


def test_root_sift_is_scale_invariant():
    grey = np.random.default_rng(2).integers(0, 256, (30, 40), np.uint8)
    upscaled = cv2.resize(grey, None, fx=3, fy=3, interpolation=cv2.INTER_NEAREST_EXACT)
    xy = np.array([[17.0, 11.0], [2.3, 28.0]])
    np.testing.assert_allclose(
        gradients.describe_patches(upscaled, 3 * xy + 1, np.array([48, 48])),
        gradients.describe_patches(grey, xy, np.array([16, 16])),
        atol=1e-4,
    )


@pytest.mark.parametrize(
    ("contrast", "low", "high"), [(1, 0, 0), (2, 0.1, 0.4), (99, 0.999, 1.001)]
)
def test_low_contrast_patches_are_attenuated(contrast, low, high):
    grey = np.random.default_rng(3).integers(100, 100 + contrast, (32, 32), np.uint8)
    descriptors = gradients.describe_patches(grey, np.array([[16, 16]]), np.array([16]))
    assert low <= np.linalg.norm(descriptors) <= high
