"""The record in a model file of the images that its weights have seen, in any round of training."""

import hashlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec
import numpy as np
from PIL import Image

from esslocal.formats.annotations.class_names import casefold_label
from esslocal.formats.model_npz import make_damaged_model_error
from esslocal.pipeline.shards import compute_key
from esslocal.samples import Sample
from esslocal.utils.errors import format_count, log
from esslocal.utils.files import compute_file_digest
from esslocal.utils.types import Array

_HASH_LENGTH = 10
_THUMBNAIL_SIDE = 128
_GRID_SIDE = 4
_MAX_BLOCK_DIFFERENCE = 3.0
"""Between the block means of an image and its resized or re-encoded copy, in grey levels."""
_MAX_MEAN_DIFFERENCE = 0.1
"""The same limit on average, as a fraction of the block means' standard deviation."""
_MAX_BOX_DIFFERENCE = 0.005
"""Between their mean boxes, as a fraction of the image's sides."""


class Signature(msgspec.Struct, array_like=True):
    """Identifies a resized or re-encoded copy of an image, without revealing its content."""

    block_means: tuple[float, ...]
    """The mean grey levels on a grid of `_GRID_SIDE` squared cells."""
    name_hash: str
    """The hash of the file's stem; empty for an array."""
    mean_box: tuple[float, float, float, float] | None
    """Normalized. None if the image has no box."""

    def __post_init__(self) -> None:
        if (count := len(self.block_means)) != _GRID_SIDE**2:
            raise ValueError(f"expected {_GRID_SIDE**2} block means; got {count}")

    @classmethod
    def from_sample(cls, sample: Sample) -> Signature:
        """Compute the signature of `sample`, which decodes its image."""
        grey = Image.fromarray(sample.pixels(_THUMBNAIL_SIDE)).convert("F")
        blocks = np.asarray(grey.resize((_GRID_SIDE, _GRID_SIDE), Image.Resampling.BILINEAR), float)
        name_hash = _hash_values(sample.source.stem) if isinstance(sample.source, Path) else ""
        mean_box = None
        if len(sample.boxes):
            mean_box = tuple((sample.boxes.mean(0) / (sample.size * 2)).round(4).tolist())
        return cls(tuple(blocks.ravel().round(1).tolist()), name_hash, mean_box)

    def is_duplicate_of(self, other: Signature) -> bool:
        """Return whether the pixels match, and either the name or the boxes do too.

        The block means alone would match all frames of a fixed camera.
        """
        difference = abs(np.subtract(self.block_means, other.block_means)).mean()
        if difference >= _MAX_MEAN_DIFFERENCE * np.std(self.block_means):
            return False
        if self.name_hash and self.name_hash == other.name_hash:
            return True
        if self.mean_box is None or other.mean_box is None:
            return False
        return bool(abs(np.subtract(self.mean_box, other.mean_box)).max() <= _MAX_BOX_DIFFERENCE)


class Lineage(msgspec.Struct):
    """The decoded `Model.lineage`. Both fields are keyed by `Sample.digest`."""

    images: dict[str, Signature | None]
    """The training images of the model and of every model whose weights it started from. Only a
    family with `supports_warm_start` has signatures."""
    label_hashes: dict[str, list[str]]
    """The result of `hash_labels` for the model's own training images, in such a family."""

    @classmethod
    def from_bytes(cls, content: bytes, model_name: Path | str) -> Lineage | None:
        """Decode `Model.lineage`. Returns None if it is empty, as in a model of format 1 or 2."""
        try:
            return msgspec.json.decode(content, type=cls) if content else None
        except msgspec.DecodeError, UnicodeDecodeError:
            raise make_damaged_model_error(model_name) from None

    def to_bytes(self) -> bytes:
        """Encode the value of `Model.lineage`."""
        return msgspec.json.encode(self, order="deterministic")

    def find_seen(self, samples: Sequence[Sample], train_samples: Sequence[Sample]) -> Array:
        """Return a mask of the `samples` that the weights have seen, as files or as copies.

        Copies of `train_samples` are left to the dataset, which compares the images themselves.
        """
        is_seen = np.array([sample.digest in self.images for sample in samples], bool)
        train_digests = {sample.digest for sample in train_samples}
        signatures = [
            signature
            for digest, signature in self.images.items()
            if signature and digest not in train_digests
        ]
        if signatures:
            from scipy.spatial import KDTree

            tree = KDTree([signature.block_means for signature in signatures])
            for index in np.flatnonzero(~is_seen).tolist():
                query = Signature.from_sample(samples[index])
                neighbours = tree.query_ball_point(query.block_means, _MAX_BLOCK_DIFFERENCE, np.inf)
                is_seen[index] = any(query.is_duplicate_of(signatures[i]) for i in neighbours)
        return is_seen


def compute_image_digest(image: Path | Array) -> str:
    """Compute the `Sample.digest` of an image file or array."""
    if isinstance(image, Path):
        return compute_file_digest(image)
    return hashlib.sha256(f"{image.dtype}{image.shape}".encode() + image.tobytes()).hexdigest()[:24]


def warn_of_training_images(
    encoded_lineage: bytes, images: Iterable[tuple[str, Path | Array | None]]
) -> None:
    """Warn if a model was trained on any of the (id, image) `images` that it is scored on."""
    if not (lineage := Lineage.from_bytes(encoded_lineage, "model")):
        return
    seen_ids = []
    for image_id, image in images:
        with suppress(OSError):  # Inference reports an unreadable file.
            if image is not None and compute_image_digest(image) in lineage.images:
                seen_ids.append(image_id)
    if seen_ids:
        log.warning(
            "the model was trained on %s, such as %s, so the metrics are too high",
            format_count(len(seen_ids), "scored image"),
            seen_ids[0],
        )


def build_lineage(
    samples: Sequence[Sample], classes: Sequence[str], parent: Lineage | None
) -> Lineage:
    """Build the lineage of a model that is trained on `samples`, from the weights of `parent`."""
    images = dict(parent.images) if parent else {}
    for sample in samples:
        images[sample.digest] = Signature.from_sample(sample)
    return Lineage(images, hash_labels(samples, classes))


def hash_labels(samples: Sequence[Sample], classes: Sequence[str]) -> dict[str, list[str]]:
    """Hash each box with its class and flag, in whole pixels. Returns hashes by image digest."""
    class_keys, hashes = [*map(casefold_label, classes)], dict[str, set[str]]()
    for sample in samples:
        keys = [class_keys[index] for index in sample.labels.tolist()] + [""] * len(sample.ignored)
        flags = sample.difficult.tolist() + [False] * len(sample.ignored)
        boxes = np.rint(np.vstack([sample.boxes, sample.ignored])).astype(int).tolist()
        box_hashes = map(_hash_values, keys, flags, boxes, strict=True)
        hashes.setdefault(sample.digest, set()).update(box_hashes)
    return {digest: sorted(values) for digest, values in hashes.items()}


def _hash_values(*values: object) -> str:
    return compute_key(ascii(values))[:_HASH_LENGTH]
