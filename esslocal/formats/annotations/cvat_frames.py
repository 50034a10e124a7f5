"""Mapping the frame numbers of CVAT's tracks to images, which a video export does not name."""

import re
from pathlib import Path

from esslocal.formats.annotations.voc import Element
from esslocal.utils import limits
from esslocal.utils.errors import InputError, format_count
from esslocal.utils.paths import strip_suffix

_FRAME_NUMBER_PATTERN = re.compile(r"(\d{1,9})\D*$")
_STEP_PATTERN = re.compile(r"step\s*=\s*([1-9]\d{0,8})")
_NUMBER_PATTERN = re.compile(r"\d+")


def map_frames_to_images(path: Path, document: Element, images: list[str]) -> dict[int, str]:
    """Return the image of each frame of the task that the tracks of `document` belong to."""
    # A project's export offsets the frame numbers of all tasks but the first.
    task_ids = {track.get("task_id") for track in document.iterfind("track")}
    task_ids.add(document.findtext("meta/project/tasks/task/id"))
    if len(task_ids - {None}) > 1:
        raise InputError(f"{path}: has the frames of several tasks; export each task separately")
    if not images:
        return {}
    mode = (document.findtext("meta//mode") or "").strip()
    is_image_task = mode == "annotation" and document.find("meta//original_size") is None
    map_task = _map_image_task if is_image_task else _map_video_task
    return map_task(path, _parse_frames(document), images)


def parse_integer(element: Element, xpath: str, default: int) -> int:
    """Return the non-negative integer at `xpath`, or `default` if there is none."""
    text = (element.findtext(xpath) or "").strip()
    return int(text) if text.isdecimal() and len(text) < 10 else default


def _parse_frames(document: Element) -> range:
    """Return the numbers of the task's frames in its source video or image list."""
    match = _STEP_PATTERN.search(document.findtext("meta//frame_filter") or "")
    start, step = parse_integer(document, "meta//start_frame", 0), int(match[1]) if match else 1
    size = parse_integer(document, "meta//size", limits.MAX_COORDINATE)
    last = parse_integer(document, "meta//stop_frame", start + (size - 1) * step)
    return range(start, last + 1, step)


def _parse_numbers(images: list[str]) -> list[tuple[int, str]]:
    """Return the last number in the name of each image that has one, with the image."""
    matches = ((_FRAME_NUMBER_PATTERN.search(strip_suffix(image)), image) for image in images)
    return [(int(match[1]), image) for match, image in matches if match]


def _map_video_task(path: Path, frames: range, images: list[str]) -> dict[int, str]:
    """Match by number, or by position if only the task's frames were extracted and renumbered."""
    numbered = _parse_numbers(images)
    numbered = [(number, image) for number, image in numbered if "frame_" in image] or numbered
    images_by_number = dict(sorted(numbered))
    first, last = min(images_by_number, default=0), max(images_by_number, default=0)
    has_repeats = len(images_by_number) < len(numbered)
    if not has_repeats and first <= 1 and len(numbered) == len(frames) == last - first + 1:
        return dict(zip(frames, images_by_number.values(), strict=True))
    is_one_based = first == 1 and (frames.start != 1 or last >= frames.stop)
    if has_repeats or is_one_based:
        raise InputError(
            f"{path}: counts frames from 0, but the images' numbers repeat or start at 1; export "
            "it with its images, or name them frame_000000 and so on"
        )
    return {number: image for number, image in images_by_number.items() if number in frames}


def _map_image_task(path: Path, frames: range, images: list[str]) -> dict[int, str]:
    """Match by position in the sorted `images`, whatever numbers their names contain."""
    ordered = sorted(images)
    advice = 'export the task as "CVAT for images", which names each image'
    if ordered != sorted(ordered, key=_get_natural_key):
        raise InputError(
            f"{path}: its tracks refer to images by position, but it does not record whether the "
            f"task sorted them lexicographically or naturally, which differ here; {advice}"
        )
    if len(ordered) == len(frames):
        return dict(zip(frames, ordered, strict=True))
    numbers = [number for number, _ in _parse_numbers(ordered)]
    # A job, a start frame or a step selects some of the images that were uploaded.
    is_selection = frames.start > 0 or frames.step > 1
    if numbers == [*range(len(ordered))] or (is_selection and len(ordered) >= frames.stop):
        return {frame: image for frame, image in enumerate(ordered) if frame in frames}
    if len(set(numbers)) == len(ordered) and (numbers[0], numbers[-1] + 1) == (0, frames.stop):
        return {frame: image for frame, image in _parse_numbers(ordered) if frame in frames}
    raise InputError(
        f"{path}: its tracks refer to the task's images by position, but the directory has "
        f"{format_count(len(ordered), 'image')} for frames {frames.start} to {frames.stop - 1}; "
        f"keep exactly the task's images there, or {advice}"
    )


def _get_natural_key(name: str) -> str:
    return _NUMBER_PATTERN.sub(lambda match: match[0].zfill(20), name)
