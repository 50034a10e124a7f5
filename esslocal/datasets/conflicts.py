"""Resolves conflicts between several annotations of one image, within one format."""

from collections import Counter, defaultdict
from dataclasses import replace

from esslocal.formats.annotations.image_matching import Entry, Source
from esslocal.utils.errors import InputError


def resolve_conflicts(source: Source) -> Source:
    """Return `source` with one annotation per image and split."""
    candidates_by_image = defaultdict(list)
    entry_counts = Counter(entry.file for entry in source.entries)
    for entry in sorted(source.entries, key=lambda entry: -entry_counts[entry.file]):
        candidates_by_image[entry.image or entry.path_stem].append(entry)
    entries = []
    for image, candidates in candidates_by_image.items():
        if len(candidates) > 1:
            max_priority = max(map(get_priority, candidates))
            candidates = [entry for entry in candidates if get_priority(entry) == max_priority]
            for split, count in Counter(entry.split for entry in candidates).items():
                first, *others = (entry for entry in candidates if entry.split == split)
                if count > 1 and first.labelled:
                    _require_equal_labels(source, image, first, others)
                candidates = [entry for entry in candidates if entry not in others]
        entries += candidates
    used_files = {entry.file for entry in entries}
    redundant_files = {
        entry.file: "since another file labels the same images"
        for entry in source.entries
        if entry.file and entry.file not in used_files
    }
    return replace(source, entries=entries, skipped_files=source.skipped_files | redundant_files)


def get_priority(entry: Entry) -> tuple[int, bool, bool]:
    """Rank a person's labels above a draft, and `train.json` above an `all.json` with no split."""
    return entry.labelled * (2 - entry.undecided), bool(entry.file), bool(entry.split)


def _require_equal_labels(source: Source, image: str, first: Entry, others: list[Entry]) -> None:
    def read_labels(entry: Entry) -> object:
        raw = source.read(entry)
        return raw.objects, set(raw.image_labels or ())

    first_labels = read_labels(first)
    for entry in others:
        if read_labels(entry) == first_labels:
            continue
        if entry.file == first.file:
            raise InputError(
                f"{source.root / str(entry.file)}: {first.listed_name!r} and "
                f"{entry.listed_name!r} both match {image}, but their labels differ; remove one, "
                "or give each its own image file with that name"
            )
        raise InputError(
            f"{source.root}: conflicting files {first.file} and {entry.file} label {image} "
            "differently; remove one or, if it lists many images, give its path"
        )
