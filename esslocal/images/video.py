"""Frame-by-frame video decoding and encoding with PyAV. Requires the `video` extra."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from fractions import Fraction
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from esslocal.images.value_range import Decoding
from esslocal.images.video_display import DisplayGeometry, convert_to_rgb
from esslocal.utils import limits
from esslocal.utils.errors import InputError, log
from esslocal.utils.files import write_atomically
from esslocal.utils.types import Array

VIDEO_SUFFIXES = (
    *("mp4", "m4v", "mov", "qt", "3gp", "3g2", "f4v", "mkv", "webm", "avi", "wmv", "asf", "flv"),
    *("mpg", "mpeg", "vob", "m2v", "ts", "m2t", "mts", "m2ts", "ogv", "mxf", "nut", "dv", "y4m"),
    *("ivf", "h264", "264", "h265", "265", "hevc", "mjpeg", "mjpg", "rm", "rmvb", "dav", "wtv"),
)
_DEMUXER_OPTIONS = {
    "format_whitelist": "asf,avi,dhav,dv,flv,h264,hevc,ivf,jpeg_pipe,m4v,matroska,mjpeg,mov,mpeg,"
    "mpegts,mpegvideo,mxf,nut,obu,ogg,rm,wtv,yuv4mpegpipe"
}
"""Excludes playlists, which could open other files or the network under a video's suffix."""
_DURATION_TOLERANCE_SECONDS = 0.15
"""How early, beyond one frame, an intact file may end. More misses small truncations."""
_TIME_BASE = Fraction(1, 90_000)
_DECODE_ORDER_FORMATS = ("avi", "asf")
"""The containers that store no presentation timestamps."""
_RESTARTING_FORMATS = ("mpeg", "mpegts", "ogg")
"""The containers whose files can be concatenated, after which their timestamps restart."""
_DEFAULT_FRAME_RATE = Fraction(25)
_DEFAULT_DECODING = Decoding()
_BT709 = 1
"""The code of BT.709 as a matrix, as primaries and as a transfer function (ITU-T H.273)."""
_LIMITED_RANGE = 1


class Frame(NamedTuple):
    """A video frame, as a player displays it."""

    number: int
    """The 0-based index in the video, counting skipped frames."""
    time: float
    """Seconds since the first frame."""
    rgb: Array
    """uint8, of shape (height, width, 3)."""
    rate: Fraction = _DEFAULT_FRAME_RATE
    """The nominal number of frames per second, not counting skipped frames."""


def has_video_stream(path: Path) -> bool:
    """Return whether a file's content is a supported video. Without PyAV, nothing is."""
    with suppress(InputError):
        av = _import_av(path)
        with suppress(av.FFmpegError), _open_container(av, path) as container:
            return bool(_list_video_streams(av, container))
    return False


def count_frames(path: Path, max_count: int) -> int:
    """Count a video's frames up to `max_count`, without decoding. An unreadable file has none."""
    with suppress(InputError):
        av = _import_av(path)
        with suppress(av.FFmpegError), _open_container(av, path) as container:
            packets = container.demux(_select_stream(av, container, path))
            return sum(packet.size > 0 for packet in islice(packets, max_count))
    return 0


def read_frames(
    path: Path, stride: int = 1, decoding: Decoding = _DEFAULT_DECODING
) -> Iterator[Frame]:
    """Yield the frames of a video file whose index is a multiple of `stride`.

    `decoding` converts frames of over 8 bits; pass the model's. A damaged file yields the frames
    that can be decoded, and then raises an `InputError`.
    """
    av = _import_av(path)
    errors: list[str] = []
    geometry, frame_count = None, 0
    try:
        with _open_container(av, path) as container:
            stream = _select_stream(av, container, path)
            aspect_ratio = _to_fraction(stream.sample_aspect_ratio, Fraction(1))
            pixel_count = stream.cctx.width * stream.cctx.height * max(aspect_ratio, 1)
            if pixel_count > limits.MAX_IMAGE_PIXELS:
                megapixels = limits.MAX_IMAGE_PIXELS // 10**6
                raise InputError(f"{path}: over the limit of {megapixels} megapixels per frame")
            rate = _to_fraction(stream.guessed_rate, _DEFAULT_FRAME_RATE)
            period = float(1 / rate)
            decoded = _decode_frames(av, container, stream, period, errors)
            can_restart = container.format.name in _RESTARTING_FORMATS
            for index, (frame, time) in enumerate(_rebase_times(decoded, period, can_restart)):
                if frame is None:
                    continue
                frame_count += 1
                geometry = geometry or DisplayGeometry.from_frame(frame, aspect_ratio)
                if index % stride == 0:
                    rgb = geometry.transform_image(convert_to_rgb(frame, decoding))
                    yield Frame(index, round(time, 6), rgb, rate / stride)
    except av.FFmpegError as error:
        errors.append(error.strerror)
    if not frame_count:
        raise InputError(f"{path}: empty, damaged, or in an unsupported video format")
    if errors:
        raise InputError(f"{path}: damaged ({errors[0]}); {frame_count:,} frames could be read")


def _open_container(av: Any, path: Path) -> Any:
    return av.open(str(path.absolute()), options=_DEMUXER_OPTIONS)


def _list_video_streams(av: Any, container: Any) -> list[Any]:
    """Return the video streams that have a decoder and are not cover art."""
    cover_art = av.stream.Disposition.attached_pic
    streams = container.streams.video
    return [stream for stream in streams if stream.cctx and not stream.disposition & cover_art]


def _select_stream(av: Any, container: Any, path: Path) -> Any:
    if not (streams := _list_video_streams(av, container)):
        raise InputError(f"{path}: contains no video stream that can be decoded")
    best = container.streams.best("video")
    stream = best if best in streams else streams[0]
    if len(streams) > 1:
        log.warning(
            "%s: has %d video streams, and only stream %d is read; save the others as files",
            path,
            len(streams),
            stream.index,
        )
    return stream


def _to_fraction(ratio: Any, default: Fraction) -> Fraction:
    """Convert a PyAV rational, which is zero or None if the file does not state it."""
    return Fraction(ratio.numerator, ratio.denominator) if ratio else default


def _rebase_times(
    frames: Iterator[tuple[Any, float | None]], period: float, can_restart: bool
) -> Iterator[tuple[Any, float]]:
    """Yield each frame with its seconds since the first.

    A frame follows the previous one by `period` seconds if its timestamp is missing or, with
    `can_restart`, does not increase.
    """
    offset, time = None, -period
    for frame, timestamp in frames:
        if timestamp is None:
            time += period * (frame is not None)
        else:
            if offset is None or (can_restart and timestamp + offset <= time):
                offset = time + period - timestamp
            time = timestamp + offset
        yield frame, time


def _decode_frames(
    av: Any, container: Any, stream: Any, period: float, errors: list[str]
) -> Iterator[tuple[Any, float | None]]:
    """Yield PyAV frames in display order, each with any timestamp in seconds.

    An undecodable packet gives the frame None, and any damage is appended to `errors`. `period` is
    the time between frames, in seconds.
    """
    start_time, end_time = np.inf, -np.inf
    has_decode_order = container.format.name in _DECODE_ORDER_FORMATS
    decode_times = deque[float]()
    for packet in container.demux():
        if (timestamp := packet.dts if packet.pts is None else packet.pts) is not None:
            start_time = min(start_time, float(timestamp * packet.time_base))
            end_time = max(end_time, float((timestamp + (packet.duration or 0)) * packet.time_base))
        if packet.stream is not stream:
            continue
        if has_decode_order and packet.dts is not None:
            decode_times.append(float(packet.dts * packet.time_base))
        try:
            frames = packet.decode()
        except av.FFmpegError:
            frames = [None]
        if not errors and any(frame is None or frame.is_corrupt for frame in frames):
            errors.append(f"a corrupt frame near {end_time - start_time:.1f} s")
        for frame in frames:
            if has_decode_order:  # The nth frame to be displayed takes the nth packet's time.
                yield frame, decode_times.popleft() if decode_times else None
            else:
                yield frame, None if frame is None else frame.time
    declared_duration = (container.duration or 0) / av.time_base
    if container.format.name == "avi":  # FFmpeg shortens an AVI's duration to match its file size.
        declared_duration = stream.frames * float(stream.time_base)
    duration = end_time - min(start_time, 0)
    if (
        np.isfinite(duration)
        and duration < declared_duration - period - _DURATION_TOLERANCE_SECONDS
    ):
        errors.append(f"it ends after {duration:.1f} s of {declared_duration:.1f} s")


@contextmanager
def open_video_writer(path: Path) -> Iterator[Callable[[Frame], None]]:
    """Yield `write_frame(frame)`. The H.264 file appears on exit, unless no frame was written."""
    stream: Any = None
    timestamp = -1
    with ExitStack() as stack:

        def write_frame(frame: Frame) -> None:
            nonlocal stream, timestamp
            av = _import_av(path)
            # 4:2:0 chroma subsampling requires an even width and height.
            rgb = np.pad(frame.rgb, [(0, side % 2) for side in frame.rgb.shape[:2]] + [(0, 0)])
            if stream is None:
                temporary_path = stack.enter_context(write_atomically(path)).absolute()
                container = stack.enter_context(av.open(str(temporary_path), "w", format="mp4"))
                stream = container.add_stream("h264", frame.rate, options={"preset": "veryfast"})
                stream.cctx.height, stream.cctx.width = rgb.shape[:2]
                stream.cctx.pix_fmt, stream.cctx.time_base = "yuv420p", _TIME_BASE
                stream.cctx.colorspace = stream.cctx.color_primaries = _BT709
                stream.cctx.color_trc, stream.cctx.color_range = _BT709, _LIMITED_RANGE
                stream.cctx.sample_aspect_ratio = Fraction(1)
                stack.callback(lambda: container.mux(stream.encode()))
            av_frame = av.VideoFrame.from_ndarray(rgb, format="rgb24").reformat(
                stream.cctx.width,
                stream.cctx.height,
                "yuv420p",
                dst_colorspace="ITU709",
                dst_color_range=_LIMITED_RANGE,
            )
            av_frame.duration = round(1 / (frame.rate * _TIME_BASE))
            # Timestamps must increase strictly, which those of a damaged input may not.
            timestamp = max(round(frame.time / _TIME_BASE), timestamp + 1)
            av_frame.pts, av_frame.time_base = timestamp, _TIME_BASE
            stream.container.mux(stream.encode(av_frame))

        yield write_frame


def _import_av(path: Path) -> Any:
    try:
        import av
    except ImportError:
        raise InputError(
            f'{path}: video needs the video extra: run pip install ".[video]" in the checkout'
        ) from None
    return av
