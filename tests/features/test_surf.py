import itertools

import cv2
import numpy as np
import pytest

from esslocal.features import surf


def draw_blobs(shape, seed=0):
    noise = cv2.GaussianBlur(np.random.default_rng(seed).normal(size=shape), None, 3)
    return np.clip(128 + 700 * noise, 0, 255).astype(np.uint8)


def compute_reference_responses(grey, size, step):
    """Compute determinants with explicit filter masks; NaN where the filter does not fit."""
    n = np.rint(np.arange(10) * size / 9).astype(int)
    second, first, band = np.ones(size), np.zeros(size), np.zeros(size)
    second[n[3] : n[6]], first[n[1] : n[4]], first[n[5] : n[8]], band[n[2] : n[7]] = -2, 1, -1, 1
    xx, xy = np.outer(band, second) / (n[3] * band.sum()), np.outer(first, first) / n[3] ** 2
    windows = np.lib.stride_tricks.sliding_window_view(grey, (size, size))[::step, ::step]
    dxx, dyy, dxy = (np.einsum("yxij,ij->yx", windows, mask) for mask in (xx, xx.T, xy))
    responses, margin = np.full(np.array(grey.shape) // step, np.nan), size // 2 // step
    responses[margin:, margin:][: len(dxx), : dxx.shape[1]] = dxx * dyy - (0.9 * dxy) ** 2
    return responses


def iter_reference_keypoints(grey, threshold, octaves, layers):
    for step in 2 ** np.arange(octaves):
        sizes = (9 + 6 * np.arange(layers + 2)) * step
        stack = np.stack([compute_reference_responses(grey, size, step) for size in sizes])
        for s, y, x in np.argwhere(stack[1:-1] > threshold) + np.array([1, 0, 0]):
            cube = stack[s - 1 : s + 2, y - 1 : y + 2, x - 1 : x + 2]
            if (cube < stack[s, y, x]).sum() == 26:
                derivatives = np.gradient(cube)
                hessian = np.array([np.gradient(derivative) for derivative in derivatives])[
                    ..., 1, 1, 1
                ]
                hessian[np.diag_indices(3)] *= 2  # On three samples, `gradient` halves these.
                ds, dy, dx = offset = -np.linalg.solve(hessian, np.array(derivatives)[:, 1, 1, 1])
                if abs(offset).max() <= 1:
                    xy = np.array([x + dx, y + dy]) * step + (step - 1) / 2
                    yield *xy, round(sizes[s] + 6 * step * ds), stack[s, y, x]


def test_keypoints_match_the_reference():
    grey = draw_blobs((91, 104))
    expected = sorted(iter_reference_keypoints(grey, 50, 2, 2))
    keypoints = np.column_stack(surf.detect_and_describe(grey, 50, 2, 2)[:3])
    assert len(expected) > 20
    np.testing.assert_allclose(sorted(keypoints.tolist()), expected, rtol=1e-4)


def test_descriptor_matches_the_reference():
    grey = draw_blobs((60, 70))
    cells = grey[5:47, 20:62].reshape(21, 2, 21, 2).mean((1, 3))
    dx, dy = np.diff(cells[1:] + cells[:-1]), np.diff(cells[:, 1:] + cells[:, :-1], axis=0)
    window = np.exp(-((np.arange(20)[:, None] - 9.5) ** 2) / (2 * 3.3**2))
    responses = np.stack([dx, dy, abs(dx), abs(dy)], axis=-1) * (window * window.T)[..., None]
    expected = responses.reshape(4, 5, 4, 5, 4).sum((1, 3)).ravel()
    descriptors = surf.describe_patches(grey, np.array([[40.5, 25.5]]), np.array([42]))
    np.testing.assert_allclose(descriptors[0], expected / np.linalg.norm(expected), atol=1e-5)


def test_uniform_patches_have_zero_descriptors():
    grey = np.full((400, 500), 201, np.uint8)
    assert not surf.describe_patches(grey, np.array([[433.3, 391.7]]), np.array([25.1])).any()


@pytest.mark.parametrize("shape", [(1, 1), (1, 80), (80, 1), (100, 100)])
def test_uniform_images_have_no_keypoints(shape):
    keypoints = surf.detect_and_describe(np.full(shape, 90, np.uint8))
    assert [array.shape for array in keypoints] == [(0, 2), (0,), (0,), (0, 64)]
    assert all(array.dtype == np.float32 for array in keypoints)


def test_keypoints_lie_inside_images_that_barely_fit_a_filter():
    for shape in itertools.product([20, 21, 23, 27, 33, 42, 47, 85], repeat=2):
        xy = surf.detect_and_describe(draw_blobs(shape), 0)[0]
        assert ((xy >= 0) & (xy < shape[::-1])).all()


def test_integral_image_overflow_does_not_change_keypoints():
    small = np.pad(draw_blobs((60, 60)), 50, constant_values=255)
    large = np.pad(small, (4000, 0), constant_values=255)
    expected, keypoints = (surf.detect_and_describe(grey, octaves=1) for grey in (small, large))
    np.testing.assert_array_equal(keypoints[2], expected[2])
    np.testing.assert_allclose(keypoints[3], expected[3], atol=2e-3)


@pytest.mark.parametrize("name", ["000001", "000020", "000029"])
def test_agrees_with_opencv(shared, name):
    opencv = np.load(shared / "surf" / f"{name}.npz")
    xy, sizes, responses, descriptors = surf.detect_and_describe(opencv["grey"])
    assert len(xy) == pytest.approx(len(opencv["xy"]), rel=0.01)

    strongest = np.argsort(-opencv["response"])[:500]
    distance = np.linalg.norm(opencv["xy"][strongest, None] - xy, axis=2)
    distance[abs(np.log(opencv["size"][strongest, None] / sizes)) > 0.1] = np.inf
    match = distance.argmin(axis=1)
    assert (distance.min(axis=1) < 0.1).mean() >= 0.99
    assert np.median(responses[match] / opencv["response"][strongest]) == pytest.approx(1, abs=1e-4)

    # OpenCV's upright frame differs from ours by a 90° rotation.
    rotated = np.rot90(descriptors[match].reshape(-1, 4, 4, 4), -1, axes=(1, 2))
    rotated = (rotated[..., [1, 0, 3, 2]] * [-1, 1, 1, 1]).reshape(-1, 64)
    assert np.median((rotated * opencv["descriptors"][strongest]).sum(axis=1)) >= 0.99
