"""Detects a class that was added in a batch of new images and never labelled in the older ones.

No format records which classes an image was checked for. A rare class is scattered through a
dataset, whereas an added class is confined to the last images or to one batch.
"""

import json
import math
import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from esslocal.boxes import Annotation
from esslocal.formats.annotations.class_names import casefold_label, get_canonical_labels
from esslocal.formats.annotations.image_matching import AmbiguousLabelsError, Entry, Source
from esslocal.images.decoding import try_read_image_size
from esslocal.utils import limits
from esslocal.utils.errors import format_count
from esslocal.utils.paths import get_basename, get_directory
from esslocal.utils.types import Array

_SIGNIFICANCE_LEVEL = 0.005
"""The probability, over all classes, that scattered classes are confined by chance."""
_MAX_BATCH_FRACTION = 0.5
"""The largest batch that counts as an addition, if it also holds the older classes."""
_MAX_SEPARATE_BATCH_FRACTION = 0.25
"""The same, if it holds none of them."""

_MIN_KUIPER_STATISTIC = 0.5
_KUIPER_CRITICAL = 1.7
"""The statistic times the root of the effective sample size, at a significance of about 0.05."""


class _Criterion(NamedTuple):
    """One way to order or partition the images."""

    description: str
    ranks: Array
    """Each image's position in the order, or the index of its batch."""
    is_ordered: bool


def require_complete_classes(
    source: Source,
    images: Sequence[Annotation],
    entries: Mapping[str, Entry],
    units: Mapping[str, str],
    classes: Sequence[str],
    complete_classes: str,
    drafts: bool,
) -> None:
    """Raise an error if one of `classes` seems to be labelled in only some of the images.

    Parameters
    ----------
    images, entries, units
        The labelled images, and by id their entries and their units (`holdout.assign_units`).
    complete_classes, drafts
        The settings `data.complete_classes` and `data.drafts`.
    """
    confirmed = set(map(casefold_label, complete_classes.split(",")))
    labels = [label for label in classes if not confirmed & {"*", casefold_label(label)}]
    members = [entries[image.id] for image in images]
    pending_counts = Counter(key for entry in members for key in entry.draft_classes)
    for label in labels:
        if not drafts and (count := pending_counts[casefold_label(label)]):
            raise AmbiguousLabelsError(
                f"{source.root}: class {label!r} has only unchecked drafts in "
                f"{format_count(count, 'labelled image')}, which would teach the model that it is "
                "background. Correct them or accept them with `esslocal prelabel --accept`, train "
                "on them with --set data.drafts=true, or exclude the class with --classes"
            )

    indices_by_class = defaultdict(list)
    for index, (image, entry) in enumerate(zip(images, members, strict=True)):
        for key in {
            *map(casefold_label, image.labels),
            *entry.reviewed_classes,
            *entry.draft_classes,
        }:
            indices_by_class[key].append(index)
    if not labels or len(indices_by_class) < 2:
        return
    distribution = _ClassDistribution(images, members, units, indices_by_class)
    for criterion in _list_criteria(source, members):
        for label in (
            label for label in labels if distribution.is_added(casefold_label(label), criterion)
        ):
            indices = indices_by_class[casefold_label(label)]
            raise AmbiguousLabelsError(
                f"{source.root}: class {label!r} is labelled in only {len(indices)} of "
                f"{len(images)} images, all {criterion.description} (such as "
                f"{images[indices[0]].id}), so the others may never have been labelled for it, "
                "and would teach the model that it is background. If they hold no unlabelled "
                f"{label!r}, pass --set {_format_override(complete_classes, label)}. Otherwise "
                "label it there, which `esslocal prelabel` and `esslocal find --drafts` draft with "
                f"--add-class {shlex.quote(label)}, or exclude it with --classes"
            )


def _format_override(complete_classes: str, label: str) -> str:
    """Return the shell word that adds `label` to the setting `data.complete_classes`."""
    value = ",".join(filter(None, [complete_classes, label]))
    literal = value if value.isalpha() else json.dumps(value, ensure_ascii=False)
    return shlex.quote(f"data.complete_classes={literal}")


def _list_criteria(source: Source, members: Sequence[Entry]) -> Iterator[_Criterion]:
    def compute_ranks(keys: Sequence[object]) -> Array:
        return np.unique(np.array(keys), return_inverse=True)[1]

    def get_modification_time(entry: Entry) -> int:
        with suppress(OSError):
            return (source.root / (entry.file or entry.image or "")).stat().st_mtime_ns
        return 0

    positions = {entry.path_stem: index for index, entry in enumerate(source.entries)}
    padded = [
        re.sub(r"\d+", lambda match: match[0].zfill(20), entry.path_stem) for entry in members
    ]
    batches = [
        f"{entry.file if entry.listed_name else ''} {get_directory(entry.path_stem)} "
        f"{re.split(r'[\d\W_]', get_basename(entry.path_stem))[0]}"
        for entry in members
    ]
    directories = [
        str(entry.file) if entry.listed_name else get_directory(entry.path_stem)
        for entry in members
    ]
    yield _Criterion("in one directory or annotation file", compute_ranks(directories), False)
    yield _Criterion("with one file name prefix", compute_ranks(batches), False)
    yield _Criterion("among the last by name", compute_ranks(padded), True)
    if all(entry.listed_name for entry in members):
        ranks = compute_ranks([positions[entry.path_stem] for entry in members])
        yield _Criterion("among the last listed", ranks, True)
    else:
        ranks = compute_ranks([*map(get_modification_time, members)])
        yield _Criterion("among the most recently labelled", ranks, True)


def ignore_draft_classes(
    images: Sequence[Annotation], entries: Mapping[str, Entry]
) -> list[Annotation]:
    """Return the test `images` with a whole-image crowd region for each of their draft classes.

    A detection in a crowd region of its class is neither a true nor a false positive.
    """
    names = get_canonical_labels(label for image in images for label in image.labels)

    def add_regions(image: Annotation) -> Annotation:
        labels = [names[key] for key in sorted(entries[image.id].draft_classes & {*names})]
        if not labels:
            return image
        size = (
            image.size
            or (image.image and try_read_image_size(image.image))
            or (limits.MAX_COORDINATE,) * 2
        )
        flags = np.ones(len(labels), bool)
        return replace(
            image,
            labels=(*image.labels, *labels),
            boxes=np.vstack([image.boxes, *[(0, 0, *size)] * len(labels)]),
            difficult=np.append(image.difficult, flags),
            crowd=np.append(image.crowd, flags),
        )

    return [add_regions(image) if entries[image.id].draft_classes else image for image in images]


class _ClassDistribution:
    """The distribution of each class over the images."""

    def __init__(
        self,
        images: Sequence[Annotation],
        members: Sequence[Entry],
        units: Mapping[str, str],
        indices_by_class: Mapping[str, Sequence[int]],
    ) -> None:
        self._members = members
        self._units = np.unique([units[image.id] for image in images], return_inverse=True)[1]
        self._indices = {key: np.array(indices) for key, indices in indices_by_class.items()}

    def is_added(self, key: str, criterion: _Criterion) -> bool:
        """Return whether the class with folded name `key` is confined to a batch of new images."""
        if (indices := self._indices.get(key)) is None:
            return False
        in_batch = _select_batch(criterion, indices)
        if in_batch.mean() > _MAX_BATCH_FRACTION or not self._is_confined(indices, in_batch):
            return False
        older = {name: rows for name, rows in self._indices.items() if not in_batch[rows].all()}
        if not older:
            return False
        if not any(np.isin(rows, indices).any() for rows in older.values()):
            is_named = all(_is_named_after(self._members[index], key) for index in indices)
            if is_named or in_batch.mean() > _MAX_SEPARATE_BATCH_FRACTION:
                return False
        # Where the older classes have blocks of their own too, the dataset is sorted by class.
        clustered = [_is_clustered(criterion.ranks, rows, ~in_batch) for rows in older.values()]
        return 2 * sum(clustered) < len(clustered)

    def _is_confined(self, indices: Array, in_batch: Array) -> bool:
        """Return whether as many random images as `indices` would rarely all be `in_batch`.

        This is a hypergeometric test on units, with a Bonferroni correction over the classes.
        """
        count, inside, total = (
            len(np.unique(self._units[selection])) for selection in (indices, in_batch, slice(None))
        )
        log_probability = sum(math.log((inside - step) / (total - step)) for step in range(count))
        return log_probability < math.log(_SIGNIFICANCE_LEVEL / len(self._indices))


def _select_batch(criterion: _Criterion, indices: Array) -> Array:
    """Return a mask of the one batch, or of the last images, that include all of `indices`."""
    first, last = criterion.ranks[indices].min(), criterion.ranks[indices].max()
    if criterion.is_ordered:
        return np.asarray(criterion.ranks >= first)
    return np.asarray((criterion.ranks == first) | (first != last))


def _is_clustered(ranks: Array, indices: Array, population: Array) -> bool:
    """Return whether `indices` cluster in `ranks` within the mask `population` (Kuiper's test)."""
    has_class = np.isin(np.arange(len(ranks)), indices)
    inside, outside = ranks[population & has_class], ranks[population & ~has_class]
    if not len(outside):
        return False
    first, second = (
        np.bincount(rows, minlength=len(ranks)) / len(rows) for rows in (inside, outside)
    )
    statistic = np.ptp(np.cumsum(first - second))
    effective_count = len(inside) * len(outside) / (len(inside) + len(outside))
    return bool(statistic >= max(_MIN_KUIPER_STATISTIC, _KUIPER_CRITICAL / effective_count**0.5))


def _is_named_after(entry: Entry, key: str) -> bool:
    return re.sub(r"[\W_]", "", key) in re.sub(r"[\W_]", "", casefold_label(entry.path_stem))
