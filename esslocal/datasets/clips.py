"""Finds the images that are frames of one video clip, from their file names and their pixels."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import batched, pairwise

import numpy as np

from esslocal.boxes import Annotation
from esslocal.datasets.duplicates import ROBOFLOW_NAME
from esslocal.datasets.thumbnails import THUMBNAIL_SIDE, compute_block_means, find_neighbours
from esslocal.utils.types import Array

DOMINANT_FRACTION = 0.6
"""A clip with more than this fraction of the images cannot stay whole in one split."""

_NUMBERED_NAME = re.compile(r"(.*?)(\d{1,18})(\D*)")
_VIDEO_WORD = re.compile(r"(?i)(?<![a-z])(frame|clip|vid(eo)?|seq|mp4|avi|mov|mkv)(?![a-z])")
_MAX_SHIFT = 8
"""The largest camera motion between frames, in thumbnail pixels."""
_MIN_CORRELATION = 0.5
"""Between frames that are adjacent by name. Unrelated images give about 0.15."""
_MIN_UNORDERED_CORRELATION = 0.7
"""Between nearest neighbours, among which chance matches are stronger."""
_MAX_BASELINE_CORRELATION = 0.33
"""With distant images, above which the scene is a backdrop that the whole dataset shares."""
_MAX_CHANGE_RATIO = 0.4
"""The change between adjacent frames of a fixed camera, relative to that between distant ones."""
_MIN_BURST_LENGTH = 4
"""The fewest linked frames that count as a clip inside a sequence of unrelated images."""
_MIN_CLIP_LENGTH = 3
"""The fewest frames that count as a clip without evidence from their names."""
_MIN_UNORDERED_FRACTION = 0.02
"""Such clips must hold this fraction of the images: any large collection repeats a scene."""
_MAX_UNCUT_LENGTH = 100
"""A longer sequence is divided at its cuts, unless it is named as a video."""
_REFERENCE_COUNT = 7
_BATCH_SIZE = 1024


def find_clips(images: Sequence[Annotation], thumbnails: Array) -> list[list[str]]:
    """Return the ids of each clip's frames, in order.

    `images` are readable and hold no duplicates; `thumbnails` is `load_thumbnails(images)`.
    """
    if len(images) < _MIN_CLIP_LENGTH:
        return []
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components, reverse_cuthill_mckee

    comparison, sequences = _FrameComparison(images, thumbnails), _group_by_name(images)
    named_links = list(_link_sequences(sequences, comparison))
    neighbours = np.array(find_neighbours(compute_block_means(thumbnails), 3), int).reshape(-1, 2)
    links = [*named_links, *neighbours[comparison.is_same_scene(*neighbours.T)].tolist()]
    if not links:
        return []
    first, second = np.transpose(links)
    graph = coo_array((np.ones(len(links)), (first, second)), (len(images),) * 2).tocsr()
    components = connected_components(graph, directed=False)[1].tolist()

    # Frames with no numbered names are ordered along the graph, which keeps neighbours close.
    named = {index for link in named_links for index in link}
    name_ranks = {index: rank for rank, index in enumerate(np.concatenate([*sequences.values()]))}
    frames = defaultdict(list)
    for index in reverse_cuthill_mckee(graph).tolist():
        frames[components[index]].append(index)
    clips, unordered_clips = [], []
    for indices in frames.values():
        if 2 * len(named.intersection(indices)) > len(indices):
            clips.append(sorted(indices, key=name_ranks.__getitem__))
        elif len(indices) >= _MIN_CLIP_LENGTH:
            unordered_clips.append(indices)
    if sum(map(len, unordered_clips)) >= _MIN_UNORDERED_FRACTION * len(images):
        clips += unordered_clips
    return [[images[index].id for index in clip] for clip in clips]


def _group_by_name(images: Sequence[Annotation]) -> dict[tuple[str, str], list[int]]:
    """Group image indices by directory and by name without its last number, in numeric order."""
    sequences = defaultdict(list)
    for index, image in enumerate(images):
        directory, stem = (image.image.parent, image.image.stem) if image.image else ("", "")
        stem = match[1] if (match := ROBOFLOW_NAME.match(stem)) else stem
        match = _NUMBERED_NAME.fullmatch(stem)
        pattern, number = (f"{match[1]}#{match[3]}", int(match[2])) if match else (stem, 0)
        sequences[str(directory), pattern].append((number, index))
    return {key: [index for _, index in sorted(sequences[key])] for key in sorted(sequences)}


def _link_sequences(
    sequences: dict[tuple[str, str], list[int]], comparison: _FrameComparison
) -> Iterator[tuple[int, int]]:
    """Yield the pairs of images that are adjacent by name and belong to one clip."""
    image_count = sum(map(len, sequences.values()))
    sequences = {key: indices for key, indices in sequences.items() if len(indices) > 1}
    video_keys = {key for key in sequences if _has_video_name(*key)}
    for key, indices in sequences.items():
        first, second = np.array(indices[:-1]), np.array(indices[1:])
        is_linked = comparison.is_continuous(first, second, has_video_name=key in video_keys)
        is_video = is_linked.mean() >= 0.5
        is_named_clip = key in video_keys and len(video_keys) > 1
        has_cuts = len(indices) > _MAX_UNCUT_LENGTH and not is_linked.all()
        is_dominant = len(indices) > DOMINANT_FRACTION * image_count
        if (is_named_clip or (is_video and not has_cuts)) and not is_dominant:
            yield from pairwise(indices)
            continue
        # One numbering may run through several clips, or through images and a few bursts.
        for shot in np.split(np.array(indices), np.flatnonzero(~is_linked) + 1):
            if is_video or len(shot) >= _MIN_BURST_LENGTH:
                yield from pairwise(shot.tolist())


def _has_video_name(directory: str, pattern: str) -> bool:
    return bool(_VIDEO_WORD.search(f"{re.split(r'[/\\]', directory)[-1]}/{pattern}"))


class _FrameComparison:
    """Compares pairs of images, given as index arrays, with each other and with distant images.

    The distant images are the baseline: independent images on one backdrop all look alike,
    but adjacent ones no more so than any others.
    """

    def __init__(self, images: Sequence[Annotation], thumbnails: Array) -> None:
        self._thumbnails = thumbnails
        self._mean_boxes = np.array(
            [image.boxes.sum(axis=0) / max(len(image.boxes), 1) for image in images]
        )
        fractions = np.arange(1, _REFERENCE_COUNT + 1) / (_REFERENCE_COUNT + 1)
        self._offsets = np.unique(np.maximum(fractions * len(images), 1).astype(int))

    def is_same_scene(self, first: Array, second: Array) -> Array:
        """Return a mask of the pairs that show one scene, which distant images do not show."""
        is_same = self._correlate(first, second) >= _MIN_UNORDERED_CORRELATION
        is_same[is_same] = self._has_distinct_scene(first[is_same])
        return is_same

    def is_continuous(self, first: Array, second: Array, has_video_name: bool) -> Array:
        """Return a mask of the pairs that look like adjacent frames."""
        is_same = self._correlate(first, second) >= _MIN_CORRELATION
        if not has_video_name:
            first_kept, second_kept = first[is_same], second[is_same]
            is_steady = self._has_small_change(self._mean_boxes, first_kept, second_kept)
            is_same[is_same] = is_steady | self._has_distinct_scene(first_kept)
        return np.asarray(is_same | self._has_small_change(self._thumbnails, first, second))

    def _list_references(self, indices: Array) -> list[Array]:
        return [(indices + offset) % len(self._thumbnails) for offset in self._offsets]

    def _has_distinct_scene(self, indices: Array) -> Array:
        distinct, inverse = np.unique(indices, return_inverse=True)
        correlations = [self._correlate(distinct, rows) for rows in self._list_references(distinct)]
        baselines = np.quantile(correlations, 0.25, axis=0)
        return np.asarray(baselines[inverse] < _MAX_BASELINE_CORRELATION)

    def _has_small_change(self, values: Array, first: Array, second: Array) -> Array:
        def compute_distances(others: Array) -> Array:
            differences = np.subtract(values[first], values[others], dtype=np.float32)
            return np.asarray(np.linalg.vector_norm(differences, axis=(*range(1, values.ndim),)))

        baseline = np.median([*map(compute_distances, self._list_references(first))], axis=0)
        return np.asarray(compute_distances(second) < _MAX_CHANGE_RATIO * baseline)

    def _correlate(self, first: Array, second: Array) -> Array:
        """Return each pair's peak normalized cross-correlation of fine detail, over all shifts."""
        from scipy.fft import irfft2

        shifts = np.arange(-_MAX_SHIFT, _MAX_SHIFT + 1)
        overlap_fractions = 1 - abs(shifts) / THUMBNAIL_SIDE
        peaks = np.zeros(len(first))
        for batch in map(list, batched(range(len(first)), _BATCH_SIZE, strict=False)):
            spectra = [_compute_spectra(self._thumbnails[side[batch]]) for side in (first, second)]
            surfaces = irfft2(spectra[0] * spectra[1].conj())[:, shifts[:, None], shifts]
            peaks[batch] = (surfaces / np.sqrt(np.outer(overlap_fractions, overlap_fractions))).max(
                axis=(1, 2)
            )
        return peaks


def _compute_spectra(thumbnails: Array) -> Array:
    """Return the zero-padded spectra of high-pass filtered thumbnails of unit norm."""
    from scipy.fft import rfft2
    from scipy.ndimage import gaussian_filter

    detail = thumbnails - gaussian_filter(thumbnails.astype(np.float32), (0, 2, 2))
    detail = np.sign(detail) * np.sqrt(abs(detail))  # One strong edge must not dominate.
    detail /= np.maximum(np.linalg.vector_norm(detail, axis=(1, 2), keepdims=True), 1)
    return np.asarray(rfft2(detail, (THUMBNAIL_SIDE + _MAX_SHIFT,) * 2))
