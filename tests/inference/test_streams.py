"""`Model.localize_each` on videos, directories and datasets, and the arguments of `localize`."""

import math
import shutil

import numpy as np
import pytest
from PIL import Image

import esslocal
from esslocal import Detections, InputError
from esslocal.images.video import Frame, open_video_writer
from tests.commands import run_cli
from tests.detectors.toy import ToyConfig, ToyDetector


@pytest.fixture(params=[False, True], ids=["unthreaded", "threaded"])
def model(request):
    """A model that finds a white bar."""
    weights = np.array([[-1.0] * 7 + [1.0]])
    detector = ToyDetector(ToyConfig(family="toy", levels=2), ["bar"], weights)
    detector.threaded = request.param
    return esslocal.Model(detector)


def draw_bar(index):
    rgb = np.zeros((32, 160, 3), np.uint8)
    rgb[:, 16 * index : 16 * index + 16] = 255
    return rgb


def write_clip(path, frame_count):
    with open_video_writer(path) as write_frame:
        for index in range(frame_count):
            write_frame(Frame(index, index / 25, draw_bar(index)))
    return path


def test_a_video_gives_a_result_per_frame_that_holds_no_pixels(model, tmp_path):
    results = list(model.localize_each(str(write_clip(tmp_path / "a.mp4", 7)), every=3))
    table = Detections.concatenate(results).to_dict()
    assert table["frame"].tolist() == [result.origin.frame for result in results] == [0, 3, 6]
    assert table["time"].tolist() == [0, 0.12, 0.24]
    assert table["left"].tolist() == [0, 48, 96]
    assert all(result.origin.pixels is None for result in results)
    for index, result in zip((0, 3, 6), results, strict=True):
        assert abs(np.asarray(result[:0].plot(), int) - draw_bar(index)).mean() < 3


def test_a_directory_gives_images_then_frames_and_skips_unreadable_files(model, tmp_path, caplog):
    write_clip(tmp_path / "a.mp4", 2)
    Image.fromarray(draw_bar(5)).save(tmp_path / "b.png")
    (tmp_path / "c.jpg").write_text("not an image")
    results = Detections.concatenate(model.localize_each(tmp_path))
    assert [*results.images] == [str(tmp_path / name) for name in ("b.png", "a.mp4", "a.mp4")]
    assert results.frames.tolist() == [-1, 0, 1]
    assert "skipped" in caplog.text
    assert "c.jpg" in caplog.text


def test_an_invalid_item_is_raised_after_the_earlier_results(model):
    results = model.localize_each([draw_bar(1), None])
    assert next(results).boxes.tolist() == [[16, 0, 32, 32]]
    with pytest.raises(InputError, match=r"images\[1\] must be a path"):
        next(results)


def test_a_palette_image_is_read_as_its_colours(model):
    image = Image.fromarray(draw_bar(2)).quantize(2)
    assert list(model.localize(image)) == list(model.localize(draw_bar(2)))


@pytest.mark.parametrize("images", [None, 3, "missing.mp4", "", np.zeros((8, 8, 3)), np.eye(8)])
def test_invalid_images_are_rejected_before_iteration(model, images):
    with pytest.raises(InputError):
        model.localize_each(images)


@pytest.mark.parametrize(
    "arguments",
    [
        *({"image": image} for image in (None, ".", b"a", [["a"]], [[1], [1, 2]], {}, np.ones(3))),
        *({"min_score": value} for value in ("0.5", math.nan, [1], {"bar": "1"}, {"cat": 1})),
        *({"classes": value} for value in ([], "cat", [0], 3)),
    ],
)
def test_invalid_localize_arguments_are_rejected(model, arguments):
    with pytest.raises(InputError, match=next(iter(arguments))):
        model.localize(**{"image": draw_bar(0)} | arguments)


@pytest.mark.parametrize("format_name", ["csv", "json"])
def test_load_results_keeps_the_frames_of_a_video(finished, drawn, tmp_path, format_name):
    (media := tmp_path / "media").mkdir()
    image = Image.open(shutil.copy(drawn / "JPEGImages/000021.jpg", media))
    image.save(media / "stack.tif", save_all=True, append_images=[image])
    model_path, output = finished / "model.npz", tmp_path / f"results.{format_name}"
    run_cli("localize", "--model", model_path, media, "-o", output, "--jobs", 1)
    expected = Detections.concatenate(esslocal.load_model(model_path).localize_each(media))
    assert set(expected.frames) == {-1, 0, 1}
    assert esslocal.load_results(output).to_pandas().equals(expected.to_pandas())
