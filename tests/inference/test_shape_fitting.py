import numpy as np
import pytest

from esslocal import Detections, InputError, Shape
from esslocal.detectors.interface import Evidence
from esslocal.inference.shape_fitting import ShapeFitter
from scripts.experiments.shapes import (
    IMAGE_SIZE,
    compute_polygon_iou,
    generate_scene,
    rasterize_polygon,
)

NO_EVIDENCE = {"a": Evidence(*np.empty((3, 0)))}


def fit_shapes(shape, image, boxes, evidence=NO_EVIDENCE):
    return ShapeFitter(shape)(
        image, Detections.of("a", np.ones(len(boxes)), boxes), evidence
    ).shapes


def render_mask(inside):
    return np.where(inside[..., None], (200, 60, 60), (90, 90, 90)).astype(np.uint8)


@pytest.mark.parametrize("kind", ["circle", "ellipse", "rotated"])
def test_shapes_follow_drawn_ones_from_loose_boxes(kind):
    rng, scores = np.random.default_rng(1), []
    for _ in range(4):
        image, shapes, boxes = generate_scene(kind, rng)
        fitted = fit_shapes(kind, image, boxes + rng.uniform(-3, 3, boxes.shape))
        scores += [
            compute_polygon_iou(a.outline(), b.outline())
            for a, b in zip(fitted, shapes, strict=True)
        ]
    assert min(scores) > 0.8


def test_angles_are_clockwise_and_sizes_are_in_pixels():
    expected = Shape("rotated", (120, 90), (100, 30), 25)
    corners = expected.outline()
    assert corners[1, 1] > corners[0, 1]  # The top edge falls to the right.
    (shape,) = fit_shapes(
        "rotated", render_mask(rasterize_polygon(corners)), [[*corners.min(0), *corners.max(0)]]
    )
    assert (*shape.centre, *shape.size, shape.angle) == pytest.approx((120, 90, 100, 30, 25), abs=3)


def test_a_circle_extends_past_the_image_border():
    image = render_mask(rasterize_polygon(Shape("circle", (22, 90), (60, 60)).outline()))
    (shape,) = fit_shapes("circle", image, [[0, 60, 52, 120]])
    assert (*shape.centre, *shape.size) == pytest.approx((22, 90, 60, 60), abs=3)


def test_an_object_that_looks_like_its_background_fills_its_box():
    (shape,) = fit_shapes(
        "rotated", render_mask(np.zeros(IMAGE_SIZE[::-1], bool)), [[40, 50, 140, 90]]
    )
    assert (*shape.centre, *shape.size, shape.angle) == pytest.approx((90, 70, 100, 40, 0), abs=2)


def test_a_mask_is_stretched_over_the_object():
    cross = np.array([[0, 1, 0], [1, 1, 1], [0, 1, 0]])
    inside = np.zeros(IMAGE_SIZE[::-1], bool)
    inside[40:100, 50:140] = cross.repeat(20, 0).repeat(30, 1)
    (shape,) = fit_shapes(cross, render_mask(inside), [[47, 42, 142, 98]])
    assert (rasterize_polygon(shape.outline()) ^ inside).sum() < 0.15 * inside.sum()


@pytest.mark.parametrize("kind", ["circle", "ellipse", "rotated"])
def test_any_box_gets_a_shape_with_some_area(kind):
    image = np.random.default_rng(0).integers(0, 256, (40, 600, 3), np.uint8)
    boxes = [[0, 0, 1, 1], [0, 0, 600, 40], [599, 39, 600, 40], [5, 20, 590, 21]]
    assert all(min(shape.size) > 0 for shape in fit_shapes(kind, image, boxes))


@pytest.mark.parametrize("shape", ["star", "mask", np.zeros((3, 3)), np.ones(3)])
def test_unknown_shapes_and_invalid_masks_are_rejected(shape):
    with pytest.raises(InputError):
        ShapeFitter(shape)
