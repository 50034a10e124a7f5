"""Fits a circle, ellipse, rotated box or mask to each detection of any detector.

A model that was trained on boxes has no evidence finer than a box. So the evidence in a box gives
an appearance model of the object, and a ring around it one of the background. Their log-likelihood
ratio scores each pixel, and the exact search finds the shape with the highest sum.
"""

from dataclasses import replace

import cv2
import numpy as np
from numpy.typing import ArrayLike
from scipy.ndimage import gaussian_filter

from esslocal import search
from esslocal.box_ops import contains_points
from esslocal.boxes import SHAPE_KINDS, Detections, Shape, make_rotation_matrix
from esslocal.detectors.interface import Evidence
from esslocal.search.core.score_maps import as_map
from esslocal.utils.errors import InputError
from esslocal.utils.types import Array

_BOX_CELLS = 40
"""The cells per side of a square box. More cells are more precise, and slower."""
_MAX_BOX_CELLS = 120
"""The maximum number of cells along an elongated box."""
_CONTEXT_CELLS = 10
"""The cells of background on each side of the box."""
_HISTOGRAM_BINS = 10
"""The bins per appearance channel. More bins separate closer colours, and are noisier."""
_MIN_CHANNEL_STD = 6.0
"""The lower limit on the standard deviation by which a channel is normalized."""
_MAX_ABS_LOGIT = 3.0
_INSIDE_LOGIT_BIAS = 0.03
"""Added to each logit. Higher values keep object parts that resemble the background."""
_OUTSIDE_TOLERANCE_CELLS = 3.0
"""The distance from the box at which the penalty for leaving it reaches its maximum."""


class ShapeFitter:
    """Fits `shape`: `circle`, `ellipse`, `rotated`, or a 2-D mask to scale to each object."""

    def __init__(self, shape: str | ArrayLike) -> None:
        self.kind, self.contour = "mask", None
        if not isinstance(shape, str):
            self.mask = as_map(shape) != 0
            self.contour = _find_contour(self.mask)
        elif shape in SHAPE_KINDS and shape != "mask":
            self.kind = shape
        else:
            raise InputError(f"shape must be circle, ellipse, rotated or a 2-D mask; got {shape!r}")

    def __call__(
        self, rgb: Array, detections: Detections, evidence: dict[str, Evidence]
    ) -> Detections:
        """Return `detections` with `shapes`. `evidence` is by class, in the pixels of `rgb`."""
        shapes = [
            self._fit_shape(_RoI(rgb, detection.box), evidence[detection.label])
            for detection in detections
        ]
        return replace(detections, shapes=np.array(shapes, object))

    def _fit_shape(self, roi: _RoI, evidence: Evidence) -> Shape:
        """Search twice, estimating both appearance models again from the first shape."""
        foreground = roi.compute_foreground_weights(evidence)
        initial_shape = self._search_shape(roi, roi.compute_logits(foreground, roi.distances > 1))
        mask = roi.rasterize_shape(initial_shape)
        return self._search_shape(roi, roi.compute_logits(mask, ~mask))

    def _search_shape(self, roi: _RoI, logits: Array) -> Shape:
        if self.kind == "rotated":
            angles = sorted(range(-45, 45), key=abs)
            score_maps = np.array([_rotate_map(logits, angle) for angle in angles])
            boxes, sums = search.best_boxes(score_maps)
            angle, box = angles[sums.argmax()], boxes[sums.argmax()]
            map_shape = score_maps.shape[1:]
        else:
            angle = _estimate_orientation(logits) if self.kind == "ellipse" else 0
            scores = _rotate_map(logits, angle)
            box = np.array(search.maximise(self._make_quality(scores)).box)
            map_shape = scores.shape
        offset = make_rotation_matrix(angle) @ (box[:2] + box[2:] - map_shape[::-1]) / 2
        centre, size = roi.centre + offset * roi.cell_size, (box[2:] - box[:2]) * roi.cell_size
        (x, y), (width, height) = np.round([centre, size], 2).tolist()
        return Shape(self.kind, (x, y), (width, height), float(angle), self.contour)

    def _make_quality(self, logits: Array) -> search.Quality:
        if self.kind == "mask":
            return search.Mask(logits, self.mask)
        return search.Circle(logits) if self.kind == "circle" else search.Ellipse(logits)


class _RoI:
    """A box and its context ring, resampled to square cells of `cell_size` pixels."""

    def __init__(self, rgb: Array, box: tuple[float, float, float, float]) -> None:
        top_left, bottom_right = np.reshape(box, (2, 2))
        sides = np.maximum(bottom_right - top_left, 1)
        self.box, self.centre = box, (top_left + bottom_right) / 2
        self.cell_size = max(np.sqrt(sides.prod()) / _BOX_CELLS, sides.max() / _MAX_BOX_CELLS)
        grid_size = np.ceil(sides / self.cell_size).astype(int) + 2 * _CONTEXT_CELLS
        self.origin = self.centre - grid_size * self.cell_size / 2
        x, y = np.meshgrid(*((np.arange(count) + 0.5) * self.cell_size for count in grid_size))
        x, y = x + self.origin[0], y + self.origin[1]
        self.is_in_image = contains_points((0, 0, *rgb.shape[1::-1]), x, y)
        margins = [top_left[0] - x, x - bottom_right[0], top_left[1] - y, y - bottom_right[1]]
        self.distances = np.max(margins, 0) / self.cell_size
        """Each cell's Chebyshev distance from the box, in cells; negative inside."""
        offsets = (np.dstack([x, y]) - self.centre) / sides * 2
        self.centre_prior = (1 - (offsets**2).sum(axis=2)).clip(0) ** 2

        left, top = np.clip(self.origin, 0, np.subtract(rgb.shape[1::-1], 1)).astype(int)
        right, bottom = (self.origin + grid_size * self.cell_size).astype(int) + 2
        crop = rgb[top:bottom, left:right]
        size = np.ceil(np.divide(crop.shape[1::-1], max(self.cell_size, 1))).astype(int)
        scale = size / crop.shape[1::-1]
        coordinates = (np.dstack([x - left, y - top]) * scale - 0.5).astype(np.float32)
        resized = cv2.resize(crop, size.tolist(), interpolation=cv2.INTER_AREA)
        self.bin_indices = _quantize_appearance(
            cv2.remap(resized, coordinates, None, cv2.INTER_LINEAR, None, cv2.BORDER_REPLICATE)
        )

    def compute_logits(self, foreground_weights: Array, background_weights: Array) -> Array:
        """Compute each cell's foreground logit from weighted cells; near 0 outside the image."""
        foreground, background = (
            _estimate_density(self.bin_indices, weights * self.is_in_image)
            for weights in (foreground_weights, background_weights)
        )
        logits = np.log(foreground / background).clip(-_MAX_ABS_LOGIT, _MAX_ABS_LOGIT)
        logits += _INSIDE_LOGIT_BIAS
        logits -= (_MAX_ABS_LOGIT + 1) * (self.distances / _OUTSIDE_TOLERANCE_CELLS).clip(0, 1)
        return np.where(self.is_in_image, logits, -0.01)

    def rasterize_shape(self, shape: Shape) -> Array:
        """Return a mask of the cells inside `shape`."""
        vertices = np.rint((shape.outline() - self.origin) / self.cell_size - 0.5).astype(np.int32)
        mask = np.zeros(self.distances.shape, np.uint8)
        return np.asarray(cv2.fillPoly(mask, [vertices], [1]) > 0)

    def compute_foreground_weights(self, evidence: Evidence) -> Array:
        """Weight each cell by the model's smoothed evidence and by the centre prior."""
        x, y, weights = np.compress(contains_points(self.box, *evidence[:2]), evidence, axis=1)
        columns, rows = ((np.array([x, y]).T - self.origin) / self.cell_size).astype(int).T
        sums = np.zeros(self.distances.shape)
        np.add.at(sums, (rows, columns), weights)
        smoothed = gaussian_filter(sums, _BOX_CELLS / 6).clip(0)
        return np.asarray((0.5 + smoothed / (smoothed.max() or 1)) * self.centre_prior)


def _quantize_appearance(rgb: Array) -> Array:
    """Return each cell's bin index in a 4-D histogram over L*a*b* colour and texture energy."""
    lab = cv2.cvtColor(rgb, cv2.COLOR_RGB2Lab).astype(np.float32)
    # The median filter keeps texture, and removes the thin response to an edge.
    texture = cv2.medianBlur(abs(lab[..., 0] - cv2.medianBlur(lab[..., 0], 3)), 5)
    channels = np.dstack([cv2.medianBlur(lab, 3), 3 * texture])
    deviations = np.maximum(channels.std((0, 1)), _MIN_CHANNEL_STD)
    channels = (channels - channels.mean((0, 1))) / deviations
    bins = ((channels / 5 + 0.5) * _HISTOGRAM_BINS).clip(0, _HISTOGRAM_BINS - 1).astype(int)
    return np.asarray(bins @ _HISTOGRAM_BINS ** np.arange(4))


def _estimate_density(bin_indices: Array, weights: Array) -> Array:
    """Return each cell's probability under the smoothed histogram of the weighted cells."""
    counts = np.bincount(bin_indices.ravel(), weights.ravel(), _HISTOGRAM_BINS**4)
    histogram = gaussian_filter(counts.reshape([_HISTOGRAM_BINS] * 4), 0.6)
    return np.asarray(histogram.ravel()[bin_indices] / (weights.sum() or 1) + 1e-4)


def _estimate_orientation(logits: Array) -> int:
    """Return the angle of the positive cells' principal axis, in degrees from −45 to 45."""
    moments = cv2.moments(logits.clip(0))
    double_angle = np.arctan2(2 * moments["mu11"], moments["mu20"] - moments["mu02"])
    return (round(float(np.degrees(double_angle)) / 2) + 45) % 90 - 45


def _rotate_map(logits: Array, angle: float) -> Array:
    """Rotate `logits` about its centre, so that a shape at `angle` degrees is axis-aligned."""
    size, rotation = np.array(logits.shape[::-1]), make_rotation_matrix(angle)
    padding = np.ceil((np.hypot(*(size - _CONTEXT_CELLS)) - size) / 2).clip(0).astype(int)
    output_size = size + 2 * padding
    return cv2.warpAffine(
        logits.astype(np.float32),
        np.column_stack([rotation, (size - 1 - rotation @ (output_size - 1)) / 2]),
        output_size.tolist(),
        flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
        borderValue=-_MAX_ABS_LOGIT,
    )


def _find_contour(mask: Array) -> Array:
    """Return the contour of the largest component of `mask`, in a square from −0.5 to 0.5."""
    resized = cv2.resize(mask.astype(np.uint8), (256, 256), interpolation=cv2.INTER_NEAREST_EXACT)
    contours = cv2.findContours(resized, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
    if not contours:
        raise InputError("the mask is empty; give it a non-zero cell")
    vertices = cv2.approxPolyDP(max(contours, key=cv2.contourArea), 1, closed=True)
    return np.asarray(vertices[:, 0] / 255 - 0.5)
