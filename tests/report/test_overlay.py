import numpy as np
import pytest
from PIL import Image

from esslocal.boxes import Detections
from esslocal.report.overlay import draw_boxes, draw_evidence, draw_map, save_image
from esslocal.utils.errors import InputError

BLACK_IMAGE = np.zeros((200, 300, 3), np.uint8)


def test_outlines_lie_on_the_box_edges_for_any_label():
    detections = Detections.of("猫 ü\n", [1.5], [50, 60, 150, 160])
    rendered = draw_boxes(BLACK_IMAGE, detections, np.array([[200, 100, 250, 150]]))
    edges = np.flatnonzero(rendered[120].any(axis=1)).reshape(-1, 2)
    assert edges.tolist() == [[49, 50], [149, 150], [199, 200], [249, 250]]
    assert rendered[120, 200].argmax() == 2
    assert rendered[45:60, 50:80].any()
    assert not BLACK_IMAGE.any()


def test_evidence_is_green_red_or_grey():
    x, weights = np.array([50, 150, 250, 250]), np.array([2, -2, 1, -1])
    green, red, grey = draw_evidence(BLACK_IMAGE, x, np.full(4, 100), weights)[100, x[:3]]
    assert (green.argmax(), red.argmax(), np.ptp(grey)) == (1, 0, 0)
    assert grey[0] > 50


def test_a_map_shows_signs_masks_and_outlines():
    rendered = draw_map(
        np.array([[1, -1, -np.inf, 0]]), [np.array([[0, 0], [1, 0], [1, 1], [0, 1]])]
    )
    red, blue, dark, light = rendered[100, 100::200]
    assert rendered.shape == (200, 800, 3)
    assert (red.argmax(), blue.argmax(), dark.max(), light.min()) == (0, 2, 70, 247)
    assert not rendered[100, 200].any()


def test_isolated_point_in_a_large_map_is_visible():
    scores = np.zeros((1000, 2000), np.int8)
    scores[500, 700] = 1
    assert (draw_map(scores, [])[..., 1] < 100).sum() == 25


def test_minimal_inputs_are_drawn():
    pixel, empty = BLACK_IMAGE[:1, :1], np.empty(0)
    assert draw_boxes(pixel, Detections.of("a", [0], [0, 0, 0.2, 0.2])).shape == (1, 1, 3)
    assert draw_evidence(pixel, empty, empty, empty).shape == (1, 1, 3)
    assert draw_map(np.full((1, 1), -np.inf), []).max() == 70


def test_image_format_follows_the_suffix(tmp_path):
    save_image(tmp_path / "new/a.JPG", BLACK_IMAGE)
    with Image.open(tmp_path / "new/a.JPG") as image:
        assert (image.format, image.size) == ("JPEG", (300, 200))
    with pytest.raises(InputError, match=r"\.png"):
        save_image(tmp_path / "a.txt", BLACK_IMAGE)


def test_three_hundred_boxes_do_not_hide_their_objects():
    corners = np.mgrid[40:640:30, 60:510:30].reshape(2, -1).T
    detections = Detections.of("cell", np.linspace(0, 1, 300), np.hstack([corners, corners + 24]))
    rendered = draw_boxes(np.zeros((540, 680, 3), np.uint8), detections)
    assert rendered[corners[:, 1], corners[:, 0]].any(axis=1).all()
    assert not rendered[corners[:, 1] + 12, corners[:, 0] + 12].any()
    assert rendered[:12, :30].any(), "the legend"
