"""The numbers of the hits on `find`'s contact sheets, by which a later search names them."""

from collections.abc import Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import NamedTuple

from esslocal.boxes import Detection, Detections
from esslocal.formats.results.hit_list import read_hit_list
from esslocal.utils.errors import InputError


class HitReference(NamedTuple):
    """Some of the hits on a contact sheet."""

    sheet_path: Path
    numbers: Sequence[range]


def load_hits(references: Sequence[HitReference]) -> list[Detection]:
    """Return the hits that `references` name, each once."""
    hits = []
    for sheet_path, ranges in references:
        hit_by_number = read_hit_list(sheet_path)
        for number in (number for numbers in ranges for number in numbers):
            if number not in hit_by_number:
                accepted = f"1 to {max(hit_by_number)}" if hit_by_number else "none"
                raise InputError(f"{sheet_path}: has no hit {number}; its hits are {accepted}")
            hits.append(hit_by_number[number])
    return list({get_hit_key(hit): hit for hit in hits}.values())


def get_hit_key(hit: Detection) -> tuple[Path, str, tuple[float, ...]]:
    """Return a value that is equal for hits with the same image file, class and box."""
    return Path(hit.image).resolve(), hit.label, hit.box


def number_hits(detections: Detections, earlier_hits: Mapping[int, Detection]) -> list[int]:
    """Return each detection's number in `earlier_hits`, or else the next unused number."""
    number_by_key = {get_hit_key(hit): number for number, hit in earlier_hits.items()}
    new_numbers = count(max(earlier_hits, default=0) + 1)
    return [number_by_key.get(get_hit_key(hit)) or next(new_numbers) for hit in detections]
