"""Locating and verifying pretrained weights. Importing this module does not import torch."""

import functools
import hashlib
import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from esslocal.utils.errors import InputError
from esslocal.utils.native_errors import describe_out_of_memory

PINNED_REVISIONS = {
    "facebook/dinov2-small": "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "facebook/dinov2-base": "f9e44c814b77203eaa57a6bdbbd535f21ede1415",
    "facebook/dinov2-with-registers-small": "0d9846e56b43a21fa46d7f3f5070f0506a5795a9",
    "timm/mobilenetv4_conv_small.e2400_r224_in1k": "331fb803779522b685cf942e15f914fb6741c1eb",
}
"""The default Hugging Face Hub commit of each backbone, which keeps the configs reproducible."""
PATCH_SIZE = 16
"""The side of one patch of `dinov2.VisionTransformer`, in input pixels."""
IMAGENET_MEAN = 123.675, 116.28, 103.53
"""The RGB mean, on the scale 0–255, with which DINOv2's training images were normalized."""
IMAGENET_STD = 58.395, 57.12, 57.375
MISSING_EXTRA_MESSAGE = (
    'pretrained features need the deep extra: run pip install ".[deep]" in the checkout. Without '
    "a GPU, avoid downloading CUDA by first running "
    "pip install torch --index-url https://download.pytorch.org/whl/cpu"
)
_MAX_TIMEOUT_SECONDS = 10**6
"""A much longer timeout, which the environment may set, overflows the socket's poll call."""
_FILE_NAMES = "config.json", "model.safetensors"


class PretrainedFiles(NamedTuple):
    """The local files of a pretrained network."""

    config: Path
    weights: Path
    revision: str
    """The commit on the Hugging Face Hub; empty for a local directory."""
    digest: str
    """The SHA-256 of the weights file, as shown on the Hub."""

    @contextmanager
    def expect_network(self, description: str) -> Iterator[None]:
        """Report an error in parsing or loading these files as their not being `description`."""
        from safetensors import SafetensorError

        try:
            yield
        except (AssertionError, KeyError, RuntimeError, SafetensorError, ValueError) as error:
            if describe_out_of_memory(error):
                raise
            raise InputError(f"{self.weights.parent}: not {description}") from None


def has_deep_extra() -> bool:
    """Return whether the packages that load and train a pretrained network are installed."""
    return all(map(importlib.util.find_spec, ("torch", "timm", "safetensors")))


def require_deep_extra() -> None:
    """Raise an `InputError` with installation instructions if the `deep` extra is missing."""
    if not has_deep_extra():
        raise InputError(MISSING_EXTRA_MESSAGE)


@functools.cache
def locate_pretrained(name: str, revision: str = "", digest: str = "") -> PretrainedFiles:
    """Return the files of a pretrained network, downloading them on first use.

    `name` is a local directory or a Hugging Face Hub repository, and `revision` is a Hub commit.
    Raises an `InputError` if the files are unavailable, or if `digest` is given and is not the
    SHA-256 of the weights file.
    """
    directory = Path(name)
    try:
        if not directory.is_dir():
            from huggingface_hub import constants, hf_hub_download

            constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_SECONDS)
            revision = revision or PINNED_REVISIONS.get(name, "")
            for file_name in _FILE_NAMES:
                directory = Path(hf_hub_download(name, file_name, revision=revision or None)).parent
                revision = directory.name
        config_path, weights_path = (directory.absolute() / file_name for file_name in _FILE_NAMES)
        config_path.stat()
        with weights_path.open("rb") as stream:
            actual_digest = hashlib.file_digest(stream, "sha256").hexdigest()
    except ImportError:
        raise InputError(MISSING_EXTRA_MESSAGE) from None
    except Exception:  # The Hub client's exception types vary with its version.
        command = f"hf download {name}" + f" --revision {revision}" * bool(revision)
        raise InputError(
            f"cannot load the weights {name!r}: run `{command}` with network access, or "
            f"give a directory that contains {' and '.join(_FILE_NAMES)}"
        ) from None
    if digest not in ("", actual_digest):
        raise make_digest_error(name, actual_digest, digest)
    return PretrainedFiles(config_path, weights_path, revision, actual_digest)


def make_digest_error(name: str, actual_digest: str, expected_digest: str) -> InputError:
    """Return the error for weights that differ from those that a model was trained with."""
    return InputError(
        f"the weights {name!r} have digest {actual_digest[:12]}, but this model needs "
        f"{expected_digest[:12]}; fetch the weights that it was trained with, or train it again"
    )
