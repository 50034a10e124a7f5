"""Inference on any mix of images, directories and videos, as one lazy stream of results."""

import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from esslocal.boxes import Annotation, Detections
from esslocal.detectors.interface import Detector
from esslocal.images.decoding import read_image_size
from esslocal.images.discovery import MediaFiles, find_media, read_sequence_frames
from esslocal.images.origin import ImageOrigin
from esslocal.images.sources import is_image_collection, is_single_image, parse_image
from esslocal.images.value_range import Decoding
from esslocal.inference.batches import detect_samples
from esslocal.samples import Sample
from esslocal.utils.arguments import make_argument_error, parse_path
from esslocal.utils.errors import InputError, log

_Input = tuple[Sample, ImageOrigin]


def detect_stream(
    detector: Detector, decoding: Decoding, images: object, frame_stride: int
) -> Iterator[Detections]:
    """Return an iterator over each image's unfiltered detections, which have their `origin` set.

    `images` and `frame_stride` are as for `Model.localize_each`. The type of `images` is validated
    at once, and its items as they are read.
    """
    reader = _InputReader(decoding, detector.longest, frame_stride)
    if isinstance(images, str | os.PathLike):
        return _detect_inputs(detector, reader.open_media(parse_path("images", images)))
    if not isinstance(images, Iterable) or is_single_image(images):
        expected = "a video, a directory or an iterable of images (for one image, call localize)"
        raise make_argument_error("images", expected, images)
    return _detect_inputs(detector, reader.read_items(images))


def _detect_inputs(detector: Detector, inputs: Iterator[_Input]) -> Iterator[Detections]:
    """Yield the detections of `inputs`, and raise an input's error after all earlier results.

    The result for a frame, or for an iterator's array, holds its pixels only until the next result
    is requested, so that a list of results does not hold a whole video.
    """
    pending_origins, errors = deque[ImageOrigin](), list[InputError]()

    def iter_samples() -> Iterator[Sample]:
        try:
            for sample, origin in inputs:
                pending_origins.append(origin)
                yield sample
        except InputError as error:
            errors.append(error)

    for sample, detections in detect_samples(detector, iter_samples()):
        origin, row_count = pending_origins.popleft(), len(detections)
        if origin.frame is not None:
            frames, times = np.full(row_count, origin.frame), np.full(row_count, origin.time)
            detections = replace(detections, frames=frames, times=times)
        retained_pixels = origin.pixels
        if origin.frame is not None or (origin.path is None and retained_pixels is None):
            origin.pixels = sample.pixels()
        yield replace(detections.with_image_id(sample.id), origin=origin)
        origin.pixels = retained_pixels
    if errors:
        raise errors[0]


class _InputReader:
    """Decodes each input to a sample with a long side of at most `max_side` pixels."""

    def __init__(self, decoding: Decoding, max_side: int | None, frame_stride: int) -> None:
        self._decoding, self._max_side, self._frame_stride = decoding, max_side, frame_stride

    def read_items(self, items: Iterable[object]) -> Iterator[_Input]:
        """Yield the image of each item, or all the images of a directory or a video."""
        for index, item in enumerate(items):
            parameter = f"images[{index}]"
            if isinstance(item, Annotation):
                if item.image is None:
                    raise InputError(f"{item.id}: has an annotation but no image file")
                size = read_image_size(item.image, item.size, self._decoding)
                yield self._decode_sample(Sample(item.id, item.image, "", size))
            elif isinstance(item, str | os.PathLike) and is_image_collection(
                path := parse_path(parameter, item)
            ):
                yield from self.open_media(path)
            elif isinstance(image := parse_image(item, parameter), Path):
                yield self._decode_sample(Sample.from_image(image, self._decoding))
            else:
                # A camera may reuse one buffer for every frame.
                sample, origin = self._decode_sample(Sample.from_image(image.copy()))
                origin.pixels = image if isinstance(items, Sequence | np.ndarray) else None
                yield sample, origin

    def open_media(self, path: Path) -> Iterator[_Input]:
        """List the files at `path`, and return an iterator over their images and frames."""
        return self._read_media(find_media([path]), path.is_dir())

    def _read_media(self, media: MediaFiles, skips_unreadable: bool) -> Iterator[_Input]:
        for path in media.images:
            with _skip_unreadable(skips_unreadable):
                yield self._decode_sample(Sample.from_image(path, self._decoding))
        for path in media.stacks + media.videos:
            with _skip_unreadable(skips_unreadable):
                for frame in read_sequence_frames(path, self._frame_stride, self._decoding):
                    sample = replace(Sample.from_image(frame.rgb), id=str(path))
                    origin = ImageOrigin(sample.size, path.absolute(), *frame[:2], self._decoding)
                    yield sample.decode_image(self._max_side), origin

    def _decode_sample(self, sample: Sample) -> _Input:
        path = sample.source.absolute() if isinstance(sample.source, Path) else None
        decoded = replace(sample, decoding=self._decoding).decode_image(self._max_side)
        return decoded, ImageOrigin(sample.size, path, decoding=self._decoding)


@contextmanager
def _skip_unreadable(is_enabled: bool) -> Iterator[None]:
    """Log the block's `InputError` instead of raising it, if `is_enabled`."""
    try:
        yield
    except InputError as error:
        if not is_enabled:
            raise
        log.warning("skipped %s", error)
