import csv
import io
import json
import threading

import numpy as np
import pytest
from PIL import Image

import esslocal
from esslocal.datasets.dataset import open_dataset
from esslocal.images.decoding import read_image
from esslocal.images.video import read_frames
from tests.commands import run_cli
from tests.detectors.toy import ToyConfig, ToyDetector

av = pytest.importorskip("av", reason="needs the video extra")


def write_video(path, frames, codec="h264", rotation=0):
    options = {"movflags": "faststart"} if path.suffix == ".mp4" else {}
    with av.open(path, "w", options=options) as file:
        stream = file.add_stream(codec, 10)
        stream.cctx.height, stream.cctx.width = frames[0].shape[:2]
        stream.cctx.pix_fmt, stream.cctx.gop_size = "yuvj420p" if codec == "mjpeg" else "yuv420p", 5
        if rotation:
            stream.set_display_rotation(rotation)
        for rgb in frames:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(rgb))))
        file.mux(stream.encode())
    return path


def make_noise_frames(count):
    return list(np.random.default_rng(0).integers(0, 255, (count, 48, 64, 3), np.uint8))


@pytest.fixture(scope="module")
def images(drawn):
    return [
        read_image(annotation.image)[0][:150, :200]
        for annotation in open_dataset(drawn).read("val")
    ]


@pytest.mark.parametrize("jobs", [1, 2])
def test_video_gives_result_rows_and_an_annotated_video(finished, images, tmp_path, jobs):
    clip, model = write_video(tmp_path / "clip.mp4", images * 3), finished / "model.npz"
    options = "--every", 3, "--draw", tmp_path / "drawn", "--format", "json", "--jobs", jobs
    rows = json.loads(run_cli("localize", "--model", model, clip, *options).stdout)
    frames = list(read_frames(clip))[::3]
    results = esslocal.load_model(model).localize_each(frame.rgb for frame in frames)
    assert [(row["frame"], row["time"], tuple(row["box"])) for row in rows] == [
        (3 * index, round(0.3 * index, 6), detection.box)
        for index, detections in enumerate(results)
        for detection in detections
    ]
    drawn_frames = list(read_frames(tmp_path / "drawn/clip.mp4"))
    assert [frame.time for frame in drawn_frames] == [frame.time for frame in frames]


def test_directory_of_images_and_videos(finished, drawn, images, tmp_path):
    write_video(tmp_path / "a.MKV", images[:2])
    (tmp_path / "b.jpg").write_bytes(next(drawn.glob("JPEGImages/*")).read_bytes())
    (tmp_path / "c.mp4").write_text("#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\na.MKV\n")
    result = run_cli("localize", "--model", finished / "model.npz", tmp_path, "--jobs", 1, status=1)
    frame_positions = {
        (row["frame"], row["time"]) for row in csv.DictReader(io.StringIO(result.stdout))
    }
    assert frame_positions == {("", ""), ("0", "0.0"), ("1", "0.1")}
    assert "c.mp4: empty, damaged, or in an unsupported video format" in result.stderr


@pytest.mark.parametrize("quarter_turns", [1, 2, -1])
def test_rotated_video_is_upright(images, tmp_path, quarter_turns):
    clip = write_video(
        tmp_path / "phone.mp4",
        [np.rot90(images[0], -quarter_turns)] * 2,
        rotation=90 * quarter_turns,
    )
    assert np.abs(next(read_frames(clip)).rgb - images[0].astype(int)).mean() < 10


@pytest.mark.parametrize(
    ("name", "codec"),
    [("a.mp4", "h264"), ("a.mkv", "h264"), ("a.avi", "mjpeg"), ("a.avi", "mpeg4")],
)
@pytest.mark.parametrize("damage", ["cut", "zeroed"])
def test_damaged_video_yields_its_intact_frames_then_raises(tmp_path, name, codec, damage):
    content = (clip := write_video(tmp_path / name, make_noise_frames(30), codec)).read_bytes()
    assert len(list(read_frames(clip))) == 30
    offset, frames = len(content) * 2 // 3, []
    clip.write_bytes(
        content[:offset] + (bytes(4000) + content[offset + 4000 :]) * (damage == "zeroed")
    )
    with pytest.raises(esslocal.InputError, match=r"damaged.*frames could be read"):
        frames.extend(read_frames(clip))
    assert len(frames) >= 10


def test_frames_are_prefetched_one_batch_ahead_in_another_thread():
    buffer, reader_threads = np.zeros((8, 40, 3), np.uint8), []

    def generate_frames():
        for column in range(40):
            reader_threads.append(threading.current_thread())
            buffer[:] = 0
            buffer[:, column] = 255
            yield buffer

    weights = np.array([[-1.0] * 7 + [1.0]])
    model = esslocal.Model(ToyDetector(ToyConfig(family="toy", levels=2), ["bar"], weights))
    for column, detections in enumerate(model.localize_each(generate_frames())):
        assert detections.boxes.tolist() == [[column, 0, column + 1, 8]]
        assert len(reader_threads) <= column + 2 * model.detector.batch
    assert len(reader_threads) == 40
    assert threading.main_thread() not in reader_threads


def test_tiff_stack_gives_rows_and_a_drawing_per_page(finished, images, tmp_path):
    first, second = map(Image.fromarray, images[:2])
    first.save(stack := tmp_path / "stack.tif", save_all=True, append_images=[second])
    model = finished / "model.npz"
    options = "--draw", tmp_path / "drawn", "--format", "json", "--jobs", 1
    rows = json.loads(run_cli("localize", "--model", model, stack, *options).stdout)
    assert {row["frame"] for row in rows} == {0, 1}
    assert [tuple(row["box"]) for row in rows] == [
        detection.box
        for detections in esslocal.load_model(model).localize_each(images[:2])
        for detection in detections
    ]
    names = sorted(path.name for path in (tmp_path / "drawn").glob("*.jpg"))
    assert names == ["stack_000000.jpg", "stack_000001.jpg"]
