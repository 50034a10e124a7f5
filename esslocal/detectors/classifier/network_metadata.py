"""Loads a timm or Hugging Face classifier by name, and reads a network's labels and input size."""

import functools
import json
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from esslocal.backbones.devices import resolve_device
from esslocal.backbones.pretrained import (
    IMAGENET_MEAN,
    IMAGENET_STD,
    MISSING_EXTRA_MESSAGE,
    PretrainedFiles,
)
from esslocal.detectors.classifier.class_selection import make_default_labels
from esslocal.utils.errors import InputError, log
from esslocal.utils.native_errors import summarize_error

_LIBRARY_PREFIXES = "timm.", "torchvision.models.", "transformers."
_DEFAULT_MEAN = tuple(value / 255 for value in IMAGENET_MEAN)
_DEFAULT_STD = tuple(value / 255 for value in IMAGENET_STD)


class NetworkMetadata(NamedTuple):
    """What a network's library records about it."""

    mean: tuple[float, ...] = _DEFAULT_MEAN
    """Per channel, for pixels from 0 to 1."""
    std: tuple[float, ...] = _DEFAULT_STD
    training_size: int | None = 224
    """The side of the training images, in pixels."""
    labels: tuple[str, ...] = ()
    is_multi_label: bool = False
    has_fixed_size: bool = False
    """Whether the architecture depends on `training_size`, so that no other size may be tried."""


@functools.lru_cache(maxsize=1)
def load_network(name: str, files: PretrainedFiles, device: str) -> tuple[Any, NetworkMetadata]:
    """Load the classifier `name` from its `files`, without running any code from its repository."""
    target_device, directory = resolve_device(device), files.config.parent
    try:
        if "architecture" in json.loads(files.config.read_bytes()):
            import timm

            network = timm.create_model(f"local-dir:{directory}", pretrained=True)
        else:
            import transformers

            transformers.logging.disable_progress_bar()
            network, loading_info = transformers.AutoModelForImageClassification.from_pretrained(
                directory,
                dtype=torch.float32,
                output_loading_info=True,
                trust_remote_code=False,
                use_safetensors=True,
            )
            if missing_keys := loading_info["missing_keys"]:
                raise ValueError(f"it has no weights for {min(missing_keys)}")
    except ImportError:
        raise InputError(MISSING_EXTRA_MESSAGE) from None
    except Exception as error:  # The libraries' errors for a wrong file share no other base class.
        raise InputError(
            f"{name!r} is not a timm or Hugging Face image classifier ({summarize_error(error)}); "
            "try timm/resnet18.a1_in1k"
        ) from None
    return network.to(target_device).eval(), read_metadata(network, name, files.revision)


def read_metadata(network: torch.nn.Module, name: str = "", revision: str = "") -> NetworkMetadata:
    """Read the metadata of `network`, or of the library's network that it wraps.

    `name` and `revision` locate a Hugging Face preprocessor config. A network with no layer from
    a known library takes pixels from 0 to 1, at any size.
    """
    modules = list(network.modules())
    for module in modules:
        if config := getattr(module, "pretrained_cfg", None):
            return _read_timm_config(config)
        if hasattr(getattr(module, "config", None), "id2label"):
            return _read_huggingface_config(module.config, name, revision)
    module_names = (base.__module__ for module in modules for base in type(module).__mro__)
    if any(module_name.startswith(_LIBRARY_PREFIXES) for module_name in module_names):
        return NetworkMetadata()
    return NetworkMetadata((0.0,), (1.0,), None)


def get_output_labels(metadata: NetworkMetadata, output_count: int) -> tuple[list[str], bool]:
    """Return a label per output, and whether they are the network's own.

    The default is timm's: a network with as many outputs as an ImageNet subset has its labels.
    """
    if len(metadata.labels) == output_count:
        return list(metadata.labels), True
    if output_count >= 1000:
        with suppress(ImportError):
            from timm.data import ImageNetInfo, infer_imagenet_subset

            if subset := infer_imagenet_subset({"num_classes": output_count}):
                return list(ImageNetInfo(subset).label_descriptions()), False
    return make_default_labels(output_count), False


def _read_timm_config(config: dict[str, Any]) -> NetworkMetadata:
    defaults, descriptions = NetworkMetadata(), config.get("label_descriptions")
    labels = [str(label) for label in config.get("label_names") or ()]
    if isinstance(descriptions, dict):
        labels = [f"{label}, {descriptions.get(label, label)}" for label in labels]
    return NetworkMetadata(
        tuple(config.get("mean") or defaults.mean),
        tuple(config.get("std") or defaults.std),
        (config.get("input_size") or [defaults.training_size])[-1],
        tuple(labels),
        has_fixed_size=bool(config.get("fixed_input_size")),
    )


def _read_huggingface_config(config: Any, name: str, revision: str) -> NetworkMetadata:
    from transformers import ImageProcessingMixin

    defaults, processor = NetworkMetadata(), {}
    if name := name or config.name_or_path:
        try:
            processor, _ = ImageProcessingMixin.get_image_processor_dict(
                name, revision=revision or None
            )
        except OSError:  # A fine-tuned model is often saved without its preprocessor.
            log.warning(
                "%s: cannot read preprocessor_config.json; mean and std default to ImageNet's", name
            )
    if not processor.get("do_normalize", True):
        processor |= {"image_mean": [0.0], "image_std": [1.0]}
    size = processor.get("size") or getattr(config, "image_size", None)
    size = next(iter(size.values())) if isinstance(size, dict) else size
    labels = tuple(str(label) for _, label in sorted(config.id2label.items()))
    return NetworkMetadata(
        tuple(processor.get("image_mean") or defaults.mean),
        tuple(processor.get("image_std") or defaults.std),
        size if isinstance(size, int) else defaults.training_size,
        () if labels[:1] == ("LABEL_0",) else labels,
        config.problem_type == "multi_label_classification",
        hasattr(config, "image_size"),
    )
