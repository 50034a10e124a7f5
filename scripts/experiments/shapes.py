"""Measure the IoU of fitted shapes and of plain boxes with synthetic ellipses and rotated boxes."""

import time

import click
import cv2
import numpy as np

import esslocal
from esslocal.box_ops import box_iou
from esslocal.boxes import Shape
from esslocal.formats.synthetic import paint

IMAGE_SIZE = (256, 192)


def rasterize_polygon(outline):
    """Return a mask of the image's pixels whose centres are inside a polygon."""
    corners = np.rint((outline - 0.5) * 16).astype(np.int32)
    return cv2.fillPoly(np.zeros(IMAGE_SIZE[::-1], np.uint8), [corners], 1, shift=4) > 0


def compute_polygon_iou(first, second):
    """Compute the IoU of two polygons."""
    first, second = rasterize_polygon(first), rasterize_polygon(second)
    return (first & second).sum() / (first | second).sum()


def generate_scene(kind, rng):
    """Return a cluttered image with two patterned shapes, the shapes, and their bounding boxes."""
    image, shapes = paint(IMAGE_SIZE, [], np.empty((0, 4)), rng), []
    pattern = paint(IMAGE_SIZE, ["board"], np.array([[0, 0, *IMAGE_SIZE]]), rng)
    for x in (64, 192):
        length = rng.uniform(50, 90)
        size = length, length * (1 if kind == "circle" else rng.uniform(0.35, 0.7))
        centre = x + rng.uniform(-8, 8), rng.uniform(60, 132)
        shapes.append(Shape(kind, centre, size, rng.uniform(-90, 90)))
        inside = rasterize_polygon(shapes[-1].outline())
        image[inside] = pattern[inside]
    boxes = [[*shape.outline().min(axis=0), *shape.outline().max(axis=0)] for shape in shapes]
    return image, shapes, np.array(boxes)


def iter_shape_ious(model, kind, scenes):
    """Yield each object's IoU with the nearest detection's shape and box; 0 for a miss."""
    for image, shapes, boxes in scenes:
        detections = model.with_shapes(image, model.localize(image), kind)
        for gt_shape, ious in zip(shapes, box_iou(boxes, detections.boxes), strict=True):
            if not ious.any():
                yield 0, 0
                continue
            box_outline = detections.boxes[ious.argmax()][[[0, 1], [2, 1], [2, 3], [0, 3]]]
            shape_outline = detections.shapes[ious.argmax()].outline()
            yield (
                compute_polygon_iou(shape_outline, gt_shape.outline()),
                compute_polygon_iou(box_outline, gt_shape.outline()),
            )


@click.command(help=__doc__)
@click.option("--config", default="deep")
@click.option("--effort", default=1.0, help="Multiplies the training steps of a neural config.")
def main(config, effort):
    rng, kinds = np.random.default_rng(0), ("ellipse", "rotated")
    images, _, boxes = zip(*(generate_scene(kind, rng) for kind in kinds * 15), strict=True)
    settings = {} if effort == 1 else {"training.effort": effort}
    model = esslocal.train(images, boxes, [["thing"] * 2] * 30, config=config, settings=settings)
    print("| Drawn | Shapes | Plain boxes | CPU ms an image |\n|---|--:|--:|--:|")
    for kind in kinds:
        scenes = [generate_scene(kind, rng) for _ in range(50)]
        list(iter_shape_ious(model, kind, scenes[:1]))  # Compiles the search.
        start = time.process_time()
        shape_mean_iou, box_mean_iou = np.mean(list(iter_shape_ious(model, kind, scenes)), axis=0)
        cost = 1000 * (time.process_time() - start) / len(scenes)
        print(f"| {kind} | {shape_mean_iou:.3f} | {box_mean_iou:.3f} | {cost:.0f} |")


if __name__ == "__main__":
    main()
