"""Classifies the input files of `localize` as still images, stacks and videos."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from esslocal.images.decoding import try_read_image_size
from esslocal.images.stacks import is_stack, read_stack_frames
from esslocal.images.value_range import Decoding
from esslocal.images.video import VIDEO_SUFFIXES, Frame, has_video_stream, read_frames
from esslocal.utils.errors import InputError, format_count, log
from esslocal.utils.paths import IMAGE_SUFFIXES, LEGACY_MANIFEST, get_suffix, list_files

_SINGLE_PAGE_SUFFIXES = ("jpg", "jpeg", "jfif", "mpo", "png", "bmp", "ppm", "pgm", "heic", "heif")
"""Files that are not opened to count pages. An animated PNG is reported when it is read."""
_NON_MEDIA_SUFFIXES = (
    *("txt", "xml", "json", "csv", "tsv", "yaml", "yml", "toml", "md", "html", "names"),
    *("npz", "npy", "onnx", "cache", "db", "ini", "log", "py", LEGACY_MANIFEST[1:]),
)
_MAX_LISTED_FILES = 5


class MediaFiles(NamedTuple):
    """Sorted and distinct paths, by the reader that they need."""

    images: list[Path]
    stacks: list[Path]
    videos: list[Path]


def find_media(paths: Iterable[Path]) -> MediaFiles:
    """Classify the files in `paths` and under its directories.

    A file with an unknown suffix is classified by its content. If it is neither an image nor a
    video, a warning names it or, if it is itself in `paths`, the image reader reports it.
    """
    media, skipped = MediaFiles([], [], []), list[Path]()
    for path in paths:
        if not path.exists():
            raise InputError(f"{path}: no such file or directory; check the path")
        if not path.is_dir():
            if not _add_file(media, path):
                media.images.append(path)
            continue
        names = [name for name in list_files(path) if get_suffix(name) not in _NON_MEDIA_SUFFIXES]
        unknown = [path / name for name in names if not _add_file(media, path / name)]
        if len(unknown) == len(names):
            raise InputError(f"{path}: holds no images or videos in a supported format")
        skipped += unknown
    if skipped:
        log.warning(
            "skipped %s in no supported image or video format: %s%s",
            format_count(len(skipped), "file"),
            ", ".join(map(str, skipped[:_MAX_LISTED_FILES])),
            " and others" * (len(skipped) > _MAX_LISTED_FILES),
        )
    return MediaFiles(*(sorted(set(group)) for group in media))


def read_sequence_frames(path: Path, stride: int, decoding: Decoding) -> Iterator[Frame]:
    """Yield the frames of a stack or a video whose index is a multiple of `stride`."""
    has_pages = get_suffix(path.name) not in VIDEO_SUFFIXES and is_stack(path)
    return (read_stack_frames if has_pages else read_frames)(path, stride, decoding)


def _add_file(media: MediaFiles, path: Path) -> bool:
    """Append `path` to its list in `media`, and return whether it is an image or a video."""
    suffix = get_suffix(path.name)
    if suffix in VIDEO_SUFFIXES:
        media.videos.append(path)
    elif suffix in IMAGE_SUFFIXES or (path.is_file() and try_read_image_size(path)):
        has_pages = suffix not in _SINGLE_PAGE_SUFFIXES and is_stack(path)
        (media.stacks if has_pages else media.images).append(path)
    elif path.is_file() and has_video_stream(path):
        media.videos.append(path)
    else:
        return False
    return True
