"""Upright SURF (Bay, Ess, Tuytelaars and Van Gool, *Speeded-Up Robust Features*, 2008).

Keypoints are the maxima, over position and scale, of the determinant of a Hessian whose second
derivatives are box filters. A descriptor sums Haar wavelet responses over 4 × 4 regions.
"""

import cv2
import numpy as np

from esslocal.features.integral_images import (
    allocate_workspace,
    compute_cell_means,
    make_patch_rectangles,
)
from esslocal.utils.jit import fast_kernel, helper, kernel
from esslocal.utils.types import Array

_SAMPLES_PER_SIDE = 20
"""Wavelet responses along the side of a patch. At scale s, they are s apart and 2s wide."""

_PATCH_TO_FILTER_RATIO = (_SAMPLES_PER_SIDE + 1) * 1.2 / 9
"""A filter 9 pixels wide corresponds to the scale s = 1.2."""

_SAMPLE_OFFSETS = np.arange(_SAMPLES_PER_SIDE) - (_SAMPLES_PER_SIDE - 1) / 2
_SQUARED_RADII = _SAMPLE_OFFSETS[:, None] ** 2 + _SAMPLE_OFFSETS**2
_GAUSSIAN_WINDOW = np.exp(-_SQUARED_RADII / (2 * 3.3**2)).astype(np.float32)


def detect_and_describe(
    grey: Array, threshold: float = 100.0, octaves: int = 4, layers: int = 3
) -> tuple[Array, Array, Array, Array]:
    """Detect the keypoints of a (height, width) uint8 image, in `layers` scales per octave.

    Returns (n, 2) positions (x, y), (n,) filter sizes, (n,) responses and (n, 64) descriptors. A
    response is Dxx·Dyy − (0.9·Dxy)², with each lobe of a filter averaged over its area, and must
    exceed `threshold`. Thresholds and sizes have the same meaning as in OpenCV.
    """
    integral = _compute_integral_image(grey)
    # Sums modulo 2³² suffice for the detector, because the overflow cancels within a filter.
    wrapped_integral = integral[..., 0].astype(np.int64).astype(np.uint32)
    keypoints = _detect_keypoints(wrapped_integral, float(threshold), octaves, layers)
    xy, sizes, responses = keypoints[:, :2].copy(), keypoints[:, 2].copy(), keypoints[:, 3].copy()
    rectangles = make_patch_rectangles(xy, sizes * _PATCH_TO_FILTER_RATIO)
    return xy, sizes, responses, _pool_wavelet_responses(integral, rectangles)


def describe_patches(grey: Array, xy: Array, sizes: Array) -> Array:
    """Return (n, 64) SURF descriptors of square patches with centres `xy` and sides `sizes`.

    Each of 4 × 4 regions, in row-major order, gives Σdx, Σdy, Σ|dx| and Σ|dy|. A descriptor has
    unit length, or is zero if the patch is uniform.
    """
    return _pool_wavelet_responses(_compute_integral_image(grey), make_patch_rectangles(xy, sizes))


def _compute_integral_image(grey: Array) -> Array:
    return cv2.integral(grey, sdepth=cv2.CV_64F)[..., None]


@kernel
def _detect_keypoints(integral: Array, threshold: float, octaves: int, layers: int) -> Array:
    """Return rows of (x, y, size, response). A ring buffer holds three rows of each layer."""
    height, width = integral.shape[0] - 1, integral.shape[1] - 1
    keypoints = [(0.0, 0.0, 0.0, 0.0)]  # A placeholder: Numba cannot convert an empty list.
    column_sums = np.empty((3, width + 1), np.uint32)
    is_peak = np.empty(width, np.bool_)
    cube = np.empty((3, 3, 3))
    for octave in range(octaves):
        step = 1 << octave
        if 21 * step > min(height, width):
            break
        row_count, column_count = height // step, width // step
        ring = np.zeros((layers + 2, 3, column_count), np.float32)
        for next_row in range(row_count):
            for layer in range(layers + 2):
                size, responses = (9 + 6 * layer) * step, ring[layer, next_row % 3]
                _compute_hessian_row(integral, size, step, next_row, column_sums, responses)
            row = next_row - 1
            for layer in range(1, layers + 1):
                size = (9 + 6 * layer) * step
                margin = size // step // 2 + 4  # The next larger filter must fit at each neighbour.
                if not margin <= row < row_count - margin:
                    continue
                _mark_peaks(ring[layer], row, np.float32(threshold), is_peak)
                for column in range(margin, column_count - margin):
                    if is_peak[np.uint64(column)] and _is_maximum(ring, layer, row, column, cube):
                        dx, dy, ds = _interpolate_peak(cube)
                        if abs(dx) <= 1 and abs(dy) <= 1 and abs(ds) <= 1:
                            centre = (size - 1) / 2 - size // 2 // step * step
                            x, y = (column + dx) * step + centre, (row + dy) * step + centre
                            keypoints.append((x, y, np.rint(size + 6 * step * ds), cube[1, 1, 1]))
    return np.array(keypoints, np.float32)[1:]


@helper
def _compute_hessian_row(
    integral: Array, size: int, step: int, row: int, column_sums: Array, responses: Array
) -> None:
    """Write one row of determinants to `responses`, every `step` pixels where the filter fits.

    Each filter is separable. On a grid of ninths of `size`, Dxx weights columns 0–3, 3–6 and 6–9
    by 1, −2 and 1 over rows 2–7; Dyy is its transpose; Dxy weights 1–4 and 5–8 by 1 and −1 on both
    axes. The vertical pass writes to `column_sums`, and the horizontal pass reads from it.
    """
    height, width = integral.shape[0] - 1, integral.shape[1] - 1
    margin = size // 2 // step
    top = (row - margin) * step
    if top < 0 or top + size > height or size > width:
        return
    band, (xx, yy, xy) = integral[top:], (column_sums[0], column_sums[1], column_sums[2])
    n1, n2, n3 = _round_ninths(size, 1), _round_ninths(size, 2), _round_ninths(size, 3)
    n4, n5, n6 = _round_ninths(size, 4), _round_ninths(size, 5), _round_ninths(size, 6)
    n7, n8, n9 = _round_ninths(size, 7), _round_ninths(size, 8), _round_ninths(size, 9)
    for k in range(width + 1):
        xx[k] = band[n7, k] - band[n2, k]
    for k in range(width + 1):
        yy[k] = band[n9, k] - band[0, k] - 3 * (band[n6, k] - band[n3, k])
    for k in range(width + 1):
        xy[k] = band[n4, k] - band[n1, k] - (band[n8, k] - band[n5, k])

    lobe_scale, xy_scale = np.float32(1 / (n3 * (n7 - n2))), np.float32(0.9 / (n3 * n3))
    valid_responses = responses[margin:]
    for j in range((width - size) // step + 1):
        x = np.uint64(j * step)
        dxx = np.float32(np.int32(xx[x + n9] - xx[x] - 3 * (xx[x + n6] - xx[x + n3]))) * lobe_scale
        dyy = np.float32(np.int32(yy[x + n7] - yy[x + n2])) * lobe_scale
        dxy = np.float32(np.int32(xy[x + n4] - xy[x + n1] - xy[x + n8] + xy[x + n5])) * xy_scale
        valid_responses[j] = dxx * dyy - dxy * dxy


@helper
def _round_ninths(size: int, count: int) -> np.uint64:
    """Round size × count / 9. An unsigned index lets Numba omit its check for negative ones."""
    return np.uint64((size * count + 4) // 9)


@helper
def _mark_peaks(ring: Array, row: int, threshold: np.float32, is_peak: Array) -> None:
    """Mark the responses in `row` that exceed `threshold` and their 8 neighbours, branch-free."""
    above, current, below = ring[(row - 1) % 3], ring[row % 3], ring[(row + 1) % 3]
    for j in range(len(current) - 2):
        value = current[j + 1]
        is_greatest = (value > threshold) & (value > current[j]) & (value > current[j + 2])
        for k in range(3):
            is_greatest &= (value > above[j + k]) & (value > below[j + k])
        is_peak[j + 1] = is_greatest


@helper
def _is_maximum(ring: Array, layer: int, row: int, column: int, cube: Array) -> bool:
    """Return whether a response exceeds its 26 neighbours; if so, `cube[scale, y, x]` has all."""
    value = ring[layer, row % 3, column]
    for i in range(3):
        ring_row = (row - 1 + i) % 3
        not_lower_count = 0
        for s in range(3):
            for j in range(3):
                cube[s, i, j] = ring[layer - 1 + s, ring_row, column - 1 + j]
                not_lower_count += cube[s, i, j] >= value
        if not_lower_count > (i == 1):  # The middle row includes the response itself.
            return False
    return True


@helper
def _interpolate_peak(c: Array) -> tuple[float, float, float]:
    """Return the (x, y, scale) offset −H⁻¹∇ of the maximum of a quadratic fit to the cube `c`."""
    x, xx = (c[1, 1, 0] - c[1, 1, 2]) / 2, c[1, 1, 0] - 2 * c[1, 1, 1] + c[1, 1, 2]
    y, yy = (c[1, 0, 1] - c[1, 2, 1]) / 2, c[1, 0, 1] - 2 * c[1, 1, 1] + c[1, 2, 1]
    s, ss = (c[0, 1, 1] - c[2, 1, 1]) / 2, c[0, 1, 1] - 2 * c[1, 1, 1] + c[2, 1, 1]
    xy = (c[1, 2, 2] - c[1, 2, 0] - c[1, 0, 2] + c[1, 0, 0]) / 4
    xs = (c[2, 1, 2] - c[2, 1, 0] - c[0, 1, 2] + c[0, 1, 0]) / 4
    ys = (c[2, 2, 1] - c[2, 0, 1] - c[0, 2, 1] + c[0, 0, 1]) / 4
    # H⁻¹ is the cofactor matrix divided by the determinant.
    cxx, cyy, css = yy * ss - ys * ys, xx * ss - xs * xs, xx * yy - xy * xy
    cxy, cxs, cys = xs * ys - xy * ss, xy * ys - xs * yy, xy * xs - xx * ys
    determinant = xx * cxx + xy * cxy + xs * cxs
    return (
        (cxx * x + cxy * y + cxs * s) / determinant,
        (cxy * x + cyy * y + cys * s) / determinant,
        (cxs * x + cys * y + css * s) / determinant,
    )


@fast_kernel
def _pool_wavelet_responses(integral: Array, rectangles: Array) -> Array:
    descriptors = np.empty((len(rectangles), 64), np.float32)
    workspace = allocate_workspace(_SAMPLES_PER_SIDE + 1, 1)
    responses = np.empty((2, _SAMPLES_PER_SIDE, _SAMPLES_PER_SIDE), np.float32)
    for index in range(len(rectangles)):
        means = compute_cell_means(integral, rectangles[index], workspace)
        descriptor = descriptors[index]
        for i in range(_SAMPLES_PER_SIDE):
            for j in range(_SAMPLES_PER_SIDE):
                diagonal = (means[i + 1, j + 1, 0] - means[i, j, 0]) * _GAUSSIAN_WINDOW[i, j]
                antidiagonal = (means[i, j + 1, 0] - means[i + 1, j, 0]) * _GAUSSIAN_WINDOW[i, j]
                responses[0, i, j] = diagonal + antidiagonal
                responses[1, i, j] = diagonal - antidiagonal
        squared_norm = np.float32(0)
        for region in range(16):
            top, left = region // 4 * 5, region % 4 * 5
            for axis in range(2):
                signed_sum = absolute_sum = np.float32(0)
                for i in range(5):
                    for j in range(5):
                        signed_sum += responses[axis, top + i, left + j]
                        absolute_sum += abs(responses[axis, top + i, left + j])
                descriptor[4 * region + axis] = signed_sum
                descriptor[4 * region + 2 + axis] = absolute_sum
                squared_norm += signed_sum * signed_sum + absolute_sum * absolute_sum
        scale = np.float32(1 / np.sqrt(squared_norm) if squared_norm > 1e-4 else 0)
        for k in range(64):
            descriptor[k] *= scale
    return descriptors
