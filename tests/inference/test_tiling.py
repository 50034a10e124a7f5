import cv2
import numpy as np
import pytest

from esslocal.box_ops import box_iou
from esslocal.boxes import Detections
from esslocal.detectors.interface import Detector, Evidence
from esslocal.inference.tiling import Tiled, TileGrid
from esslocal.utils.errors import InputError


class BlobDetector(Detector):
    """Finds bright blobs, and records the largest image that it was given."""

    config, classes, max_input_side = None, ("blob",), 0

    def predict(self, images):
        return [self.detect_blobs(image) for image in images]

    def detect_blobs(self, image):
        self.max_input_side = max(self.max_input_side, *image.shape)
        stats = cv2.connectedComponentsWithStats(np.uint8(image[..., 0] > 127))[2][1:]
        boxes = np.hstack([stats[:, :2], stats[:, :2] + stats[:, 2:4]])
        return Detections.of("blob", np.full(len(boxes), 0.9), boxes)

    def evidence(self, image, labels):
        y, x = np.indices(image.shape[:2]).reshape(2, -1)
        return [Evidence(x + 0.5, y + 0.5, image[..., label].ravel() - 127.0) for label in labels]

    def state(self):
        return {}, {}


def draw_rectangles(rng, size, sides, count):
    image, boxes = np.zeros((*size[::-1], 3), np.uint8), []
    for extent in rng.integers(*sides, (count, 2)):
        left, top = rng.integers(0, size - extent + 1)
        right, bottom = np.add((left, top), extent)
        if not image[max(top - 9, 0) : bottom + 9, max(left - 9, 0) : right + 9].any():
            image[top:bottom, left:right] = 255
            boxes.append((left, top, right, bottom))
    return image, np.array(boxes)


@pytest.mark.parametrize("sides", [(3, 14), (3, 60), (20, 200)], ids=str)
@pytest.mark.parametrize("seed", range(5))
def test_each_object_is_found_once_for_any_tile_borders(seed, sides):
    rng = np.random.default_rng(seed)
    image, boxes = draw_rectangles(rng, rng.integers(200, 500, 2), sides, 150)
    (detections,) = Tiled(BlobDetector(), 64, 16).predict([image])
    assert sorted(detections.boxes.tolist()) == sorted(boxes.tolist())


def test_a_detector_input_never_exceeds_its_max_side():
    detector = BlobDetector()
    detector.longest = 100
    image, boxes = draw_rectangles(np.random.default_rng(0), np.array([900, 700]), (20, 30), 100)
    empty, detections, small = Tiled(detector, 200, 60).predict(
        [image * 0, image, image[:1, :1] * 0]
    )
    assert (len(empty), len(detections), len(small), detector.max_input_side) == (
        0,
        len(boxes),
        0,
        100,
    )
    assert box_iou(boxes, detections.boxes).max(axis=1).min() > 0.75


def test_evidence_covers_each_pixel_once():
    image = np.random.default_rng(0).integers(0, 256, (70, 90, 3), np.uint8)
    evidence = Tiled(BlobDetector(), 32, 8).evidence(image, [2, 0])
    for label, (x, y, weights) in zip([2, 0], evidence, strict=True):
        assert len(weights) == 70 * 90
        assert (weights == image[y.astype(int), x.astype(int), label] - 127.0).all()


def test_an_image_as_large_as_a_tile_is_one_tile():
    assert TileGrid((640, 3), 640, 100).tiles.tolist() == [[0, 0, 640, 3]]
    with pytest.raises(InputError, match="margin=40, side=64"):
        Tiled(BlobDetector(), 64, 40)
