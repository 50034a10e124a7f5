"""Inference on a video's frames, with memory use that is independent of the video's length."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import batched, chain, islice

from esslocal.boxes import Detections
from esslocal.images.video import Frame
from esslocal.inference.batches import detect_samples
from esslocal.pipeline.localize import ModelFile, Postprocessing, load_cached_model
from esslocal.pipeline.workers import Workers
from esslocal.samples import Sample
from esslocal.utils.errors import InputError

_FRAMES_PER_TASK = 8
"""More frames keep the workers busier, and take more memory."""


def localize_frames(
    model_file: ModelFile,
    frames: Iterable[Frame],
    postprocessing: Postprocessing,
    workers: Workers,
    errors: list[str],
) -> Iterator[tuple[Frame, Detections]]:
    """Yield each frame with its detections, in order.

    A decoding error ends the video, and its message is appended to `errors`.
    """
    model, pending_frames = load_cached_model(model_file), deque[Frame]()

    def iter_samples() -> Iterator[Sample]:
        try:
            for frame in frames:
                pending_frames.append(frame)
                yield Sample.from_image(frame.rgb).decode_image(model.detector.longest)
        except InputError as error:
            errors.append(str(error))

    for detections in _detect_stream(model_file, iter_samples(), workers):
        frame = pending_frames.popleft()
        yield frame, postprocessing.apply_to(detections, model, frame.rgb)


def _detect_stream(
    model_file: ModelFile, samples: Iterator[Sample], workers: Workers
) -> Iterator[Detections]:
    """Yield each sample's raw detections, reading ahead by at most one task per core."""
    if (detector := load_cached_model(model_file).detector).threaded:
        with workers.use_all_threads():
            yield from (detections for _, detections in detect_samples(detector, samples))
        return
    batches = batched(samples, _FRAMES_PER_TASK, strict=False)
    all_tasks = (partial(_detect_batch, model_file, batch) for batch in batches)
    while tasks := list(islice(all_tasks, workers.core_count)):
        yield from chain.from_iterable(workers.map_tasks("localize", tasks, quiet=True))


def _detect_batch(model_file: ModelFile, samples: Sequence[Sample]) -> list[Detections]:
    return [
        detections
        for _, detections in detect_samples(load_cached_model(model_file).detector, samples)
    ]
