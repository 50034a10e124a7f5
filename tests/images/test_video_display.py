"""The same frames in any container decode to what a player displays."""

from fractions import Fraction

import numpy as np
import pytest
from PIL import Image

from esslocal.images.decoding import decode_array, fit_decoding
from esslocal.images.discovery import find_media
from esslocal.images.video import Frame, open_video_writer, read_frames

av = pytest.importorskip("av", reason="needs the video extra")


def make_frames(seed, frame_count=10):
    """Return a smooth random image that moves one pixel per frame, so encoders use B-frames."""
    cells = np.random.default_rng(seed).integers(30, 226, (3, 4, 3), np.uint8)
    image = np.asarray(Image.fromarray(cells).resize((64 + frame_count, 48)))
    return [image[:, index : index + 64] for index in range(frame_count)]


def write_video(path, frames, codec="h264", pixel_format="yuv420p", configure=None, **options):
    with av.open(path, "w", **options) as container:
        stream = container.add_stream(codec, 25)
        stream.cctx.height, stream.cctx.width = frames[0].shape[:2]
        stream.cctx.pix_fmt = pixel_format
        stream.cctx.options = {"crf": "12", "x264-params": "b-adapt=0"} if codec == "h264" else {}
        if configure:
            configure(stream)
        for values in frames:
            source_format = "rgb24" if values.dtype == np.uint8 else pixel_format
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(values), format=source_format)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def compute_mean_error(actual, expected):
    assert actual.shape == expected.shape
    return np.abs(actual.astype(int) - expected).mean()


CONTAINERS = [
    *[(suffix, "h264") for suffix in ("mp4", "mov", "3gp", "mkv", "avi", "flv", "wmv", "nut")],
    *[(suffix, "h264") for suffix in ("ts", "m2ts", "h264")],
    *[(suffix, "mpeg2video") for suffix in ("mpg", "vob", "mxf", "m2v", "avi", "wtv")],
    *[("avi", "mpeg4"), ("webm", "libvpx-vp9"), ("ivf", "libvpx"), ("ogv", "libvpx")],
    *[("y4m", "rawvideo"), ("mkv", "ffv1")],
]


@pytest.mark.parametrize(("seed", "container"), list(enumerate(CONTAINERS)), ids=str)
def test_every_container_gives_the_same_frames_and_times(tmp_path, seed, container):
    def enable_b_frames(stream):
        if codec.startswith("mpeg"):
            stream.cctx.max_b_frames = 2

    (suffix, codec), expected = container, make_frames(seed)
    path = write_video(tmp_path / f"a.{suffix}", expected, codec, configure=enable_b_frames)
    assert find_media([tmp_path]).videos == [path]
    frames = list(read_frames(path))
    assert [frame[:2] for frame in frames] == [(index, index / 25) for index in range(10)]
    for frame in frames:
        errors = [compute_mean_error(frame.rgb, rgb) for rgb in expected]
        assert np.argmin(errors) == frame.number
        assert min(errors) < 5


@pytest.mark.parametrize("quarter_turns", range(4))
@pytest.mark.parametrize("is_flipped", [False, True])
def test_aspect_ratio_and_display_matrix_are_applied(tmp_path, quarter_turns, is_flipped):
    def set_geometry(stream):
        stream.cctx.sample_aspect_ratio = Fraction(2)
        stream.set_display_rotation(90 * quarter_turns, hflip=is_flipped)

    (rgb,) = make_frames(0, 1)
    path = write_video(tmp_path / "a.mp4", [rgb[:, ::2]] * 2, configure=set_geometry)
    expected = np.rot90(rgb, quarter_turns)[:, :: -1 if is_flipped else 1]
    for frame in read_frames(path):
        assert compute_mean_error(frame.rgb, expected) < 6


def test_oblique_rotation_keeps_the_whole_frame(tmp_path):
    frames = make_frames(0, 1)
    path = write_video(
        tmp_path / "a.mp4", frames, configure=lambda stream: stream.set_display_rotation(30)
    )
    rgb = next(read_frames(path)).rgb
    expected = Image.fromarray(frames[0]).rotate(30, expand=True).resize(rgb.shape[1::-1])
    assert compute_mean_error(rgb, np.asarray(expected)) < 10


@pytest.mark.parametrize("pixel_format", ["gray16le", "gray12le", "gbrp16le", "gbrp12le"])
def test_high_bit_depth_uses_the_fitted_range(tmp_path, pixel_format):
    values = make_frames(0, 1)[0].astype(np.uint16) + 3000
    values = values[..., 0] if pixel_format.startswith("gray") else values
    decoding = fit_decoding([values, values + 200])
    path = write_video(tmp_path / "a.mkv", [values], "ffv1", pixel_format)
    expected = decode_array(values, decoding=decoding)[0]
    np.testing.assert_array_equal(next(read_frames(path, 1, decoding)).rgb, expected)


@pytest.mark.parametrize(
    ("size", "matrix", "tag", "color_range"),
    [
        ((1280, 720), "ITU709", 2, 1),
        ((720, 576), "ITU601", 2, 1),
        ((1280, 720), "ITU601", 6, 1),
        ((64, 48), "ITU709", 1, 2),
    ],
)
def test_colour_matrix_follows_the_tag_or_the_size(tmp_path, size, matrix, tag, color_range):
    rgb = np.full((*size[::-1], 3), (40, 200, 60), np.uint8)
    frame = av.VideoFrame.from_ndarray(rgb).reformat(
        format="yuv420p", dst_colorspace=matrix, dst_color_range=color_range
    )
    with av.open(path := tmp_path / "a.mkv", "w") as container:
        stream = container.add_stream("ffv1", 25)
        stream.cctx.width, stream.cctx.height = size
        stream.cctx.colorspace = frame.colorspace = tag
        stream.cctx.color_range = color_range
        container.mux([*stream.encode(frame), *stream.encode()])
    assert compute_mean_error(next(read_frames(path)).rgb, rgb) < 2


def test_drawn_video_has_colour_and_rate_tags(tmp_path):
    rgb = np.full((48, 64, 3), (40, 200, 60), np.uint8)
    with open_video_writer(path := tmp_path / "a.mp4") as write_frame:
        for index in range(6):
            write_frame(Frame(index, index / 10, rgb, Fraction(10)))
    with av.open(path) as container:
        context = (stream := container.streams.video[0]).cctx
        assert (context.colorspace, context.color_primaries, context.color_trc) == (1, 1, 1)
        assert (context.color_range, float(stream.average_rate)) == (1, 10)
    assert compute_mean_error(next(read_frames(path)).rgb, rgb) < 3


def test_joined_transport_streams_have_increasing_times(tmp_path):
    path = write_video(tmp_path / "a.ts", make_frames(0))
    path.write_bytes(path.read_bytes() * 2)
    assert [frame.time for frame in read_frames(path)] == [index / 25 for index in range(20)]


def test_unknown_suffix_is_probed_or_reported(tmp_path, caplog):
    path = write_video(tmp_path / "camera.001", make_frames(0), format="mpegts")
    (tmp_path / "other.bin").write_bytes(bytes(100))
    (tmp_path / "labels.txt").touch()
    assert find_media([tmp_path]) == ([], [], [path])
    assert "skipped 1 file" in caplog.text
    assert "other.bin" in caplog.text
