import cv2
import numpy as np
import pytest

from esslocal.features import colour


@pytest.mark.parametrize("clip", [0, 0.005, 0.1])
def test_normalization_matches_the_reference(clip):
    rgb = np.random.default_rng(0).normal([60, 120, 200], [8, 30, 15], (41, 53, 3))
    rgb = rgb.clip(0, 255).astype(np.uint8)
    low, high = np.quantile(rgb, [clip, 1 - clip], axis=(0, 1), method="inverted_cdf")
    expected = np.clip((rgb - low.astype(float)) / (high - low), 0, 1) @ [0.299, 0.587, 0.114]
    grey = colour.normalize_to_grey(rgb, clip)
    assert grey.dtype == np.uint8
    np.testing.assert_allclose(grey, 255 * expected, atol=1.01)


@pytest.mark.parametrize("shape", [(1, 1), (1, 3), (9, 4)])
def test_constant_channels_are_not_stretched(shape):
    grey = colour.normalize_to_grey(np.full((*shape, 3), 77, np.uint8))
    assert grey.tolist() == np.full(shape, 77).tolist()


def test_descriptor_matches_the_reference():
    rgb = np.random.default_rng(1).integers(0, 256, (41, 53, 3), np.uint8)
    cells = cv2.cvtColor(rgb, cv2.COLOR_RGB2Lab)[4:28, 10:34].reshape(4, 6, 4, 6, 3) - 128.0
    expected = np.stack([cells.mean((1, 3)), cells.std((1, 3))], axis=2) * colour._MOMENT_WEIGHTS
    descriptors = colour.describe_patches(rgb, np.array([[21.5, 15.5]]), np.array([24]))
    np.testing.assert_allclose(descriptors[0], expected.ravel(), atol=1e-5)
