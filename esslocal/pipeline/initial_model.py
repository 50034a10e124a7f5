"""A trained model whose weights a run starts from."""

from pathlib import Path
from typing import NamedTuple

from esslocal.detectors.registry import find_family
from esslocal.model import Model, load_model
from esslocal.pipeline.lineage import Lineage
from esslocal.settings import Config
from esslocal.utils.errors import InputError
from esslocal.utils.files import compute_file_digest


class InitialModelFile(NamedTuple):
    """A model that suits a run's settings, with its decoded lineage and its file's digest."""

    model: Model
    lineage: Lineage
    digest: str


def load_initial_model(path: Path, config: Config, name: str) -> InitialModelFile:
    """Load the model at `path` to train it further under `config`.

    If that is impossible, raises an `InputError` that calls the model `name`.
    """
    family = find_family(config.family)
    if not family.supports_warm_start:
        reason: str | None = f"the {config.family} family cannot start from trained weights"
    elif path.suffix.lower() == ".onnx":
        reason = "it is an ONNX export; use the model.npz that it was exported from"
    elif (model := load_model(path, "cpu")).config.family != config.family:
        reason = f"it is of the {model.config.family} family, and this run of {config.family}"
    elif not (lineage := Lineage.from_bytes(model.lineage, name)):
        reason = "it is from an earlier release, which recorded no training images"
    elif not (reason := family.describe_incompatibility(config, model.detector)):
        return InitialModelFile(model, lineage, compute_file_digest(path))
    raise InputError(f"{name} cannot be the initial model: {reason}")
