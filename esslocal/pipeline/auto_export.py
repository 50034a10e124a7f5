"""Running a model through a cached ONNX export, if the input is long enough to repay exporting."""

import importlib.metadata
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

import platformdirs

from esslocal.formats.model_onnx import is_own_output
from esslocal.images.video import count_frames, read_frames
from esslocal.model import Model
from esslocal.pipeline import export
from esslocal.pipeline.localize import ModelFile, load_cached_model
from esslocal.samples import ImageSource, Sample
from esslocal.utils.errors import InputError, log
from esslocal.utils.files import compute_file_digest
from esslocal.utils.paths import sample_evenly

_MAX_CACHED_EXPORTS = 4
_VERIFICATION_FRAME_STRIDE = 10


def choose_fastest_file(
    model_file: ModelFile, images: Sequence[Path], videos: Sequence[Path], frame_stride: int
) -> ModelFile:
    """Return `model_file`, or its export if that processes `images` and `videos` sooner.

    The choice depends on the number of images and frames, and not on what is cached, so repeating
    a command repeats its output.
    """
    model = load_cached_model(model_file)
    if (min_count := model.detector.count_images_to_repay_export()) is None:
        return model_file
    frame_count = sum(count_frames(path, min_count * frame_stride) for path in videos)
    if len(images) + frame_count // frame_stride < min_count:
        return model_file
    directory = platformdirs.user_cache_path("esslocal") / "exports"
    version = importlib.metadata.version("esslocal")
    path = directory / f"{compute_file_digest(model_file.path)}-{version}.onnx"
    try:
        if not (path.is_file() and path.stat().st_size and is_own_output(path)):
            directory.mkdir(parents=True, exist_ok=True)
            exports = sorted(directory.glob("*.onnx"), key=lambda file: -file.stat().st_mtime)
            for old_path in exports[_MAX_CACHED_EXPORTS - 1 :]:
                old_path.unlink(missing_ok=True)
            export.export_onnx(model, path, _read_verification_images(model, images, videos))
    except (InputError, OSError) as error:
        log.info("localize: continuing without an export (%s)", error)
        return model_file
    log.info("localize: using an export of the model, which is faster: %s", path)
    return ModelFile.from_path(path, "cpu")


def _read_verification_images(
    model: Model, images: Sequence[Path], videos: Sequence[Path]
) -> list[ImageSource]:
    """Select some readable images and frames. Inference reports the unreadable files later."""
    sources: list[ImageSource] = []
    for path in sample_evenly(images, export.MAX_VERIFICATION_IMAGES):
        with suppress(InputError):
            Sample.from_image(path, model.decoding).pixels()
            sources.append(path)
    for path in videos[:1]:
        with suppress(InputError):
            frames = read_frames(path, _VERIFICATION_FRAME_STRIDE, model.decoding)
            sources += [frame.rgb for frame in islice(frames, export.MAX_VERIFICATION_IMAGES)]
    return sources
