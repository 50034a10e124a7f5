"""The `weak` family: weakly supervised detection, trained from image-level labels alone.

`seeds` locates each class roughly in frozen DINOv2 features. `training` turns that into
pseudo-boxes (`targets`), on which it fits the per-patch `head`. `instances` groups the head's
predictions into objects and searches for their boxes, in `detector` and `torch_detector`.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, ClassVar

from msgspec.structs import replace

from esslocal.backbones.pretrained import locate_pretrained, require_deep_extra
from esslocal.detectors.interface import Detector, Family, Run
from esslocal.detectors.weak.settings import Backbone, Settings
from esslocal.samples import Sample, Stored
from esslocal.settings import Step, Table, list_setting_patterns
from esslocal.utils.types import Array, Arrays

if TYPE_CHECKING:
    from esslocal.backbones.dinov2 import VisionTransformer
    from esslocal.formats.model_onnx import OnnxSession


class Weak(Family[Settings]):
    """`extract` caches the backbone's features, and `fit` reads only those and the image labels."""

    settings = Settings
    uses_boxes = False
    stages: ClassVar[Mapping[str, Sequence[str]]] = {
        "extract": list_setting_patterns(Settings, Step.EXTRACT)
    }

    def unlearned(self, settings: Settings) -> Sequence[str]:
        return ("ranker.*",)

    def extract(self, samples: Sequence[Sample], settings: Settings, run: Run) -> None:
        _extract_features(samples, settings.features.dino, run)

    def fit(self, samples: Sequence[Sample], settings: Settings, run: Run) -> Detector:
        backbone, dino, loaders = _extract_features(samples, settings.features.dino, run)
        from esslocal.detectors.weak.seeds import LabelledImage
        from esslocal.detectors.weak.torch_detector import build_state
        from esslocal.detectors.weak.training import choose_step_count, train_head

        images = [
            LabelledImage(
                partial(_load_features, load), sample.image_labels, sample.difficult_image_labels
            )
            for sample, load in zip(samples, loaders, strict=True)
        ]
        step_count = settings.training.steps or choose_step_count(len(images))
        cache_key = dino.digest, dino.patch_count, step_count
        head_arrays = run.fit("head", partial(train_head, images, step_count, run), cache_key)()
        settings = replace(settings, features=replace(settings.features, dino=dino))
        return self.load(settings, run.classes, *build_state(backbone, head_arrays), run.device)

    def load(
        self, settings: Settings, classes: list[str], header: Table, arrays: Arrays, device: str
    ) -> Detector:
        require_deep_extra()
        from esslocal.detectors.weak.torch_detector import TorchDetector

        return TorchDetector(settings, classes, header, arrays, device)

    def load_graph(
        self, settings: Settings, classes: list[str], header: Table, graph: OnnxSession
    ) -> Detector:
        from esslocal.detectors.weak.detector import OnnxDetector

        return OnnxDetector(settings, classes, graph)


def _extract_features(
    samples: Sequence[Sample], dino: Backbone, run: Run
) -> tuple[VisionTransformer, Backbone, list[Stored]]:
    """Return the backbone, `dino` with its revision and digest, and each sample's features."""
    require_deep_extra()
    from esslocal.backbones.devices import resolve_device
    from esslocal.backbones.dinov2 import load_pretrained
    from esslocal.detectors.weak.torch_detector import cache_features

    files = locate_pretrained(dino.model, dino.revision, dino.digest)
    backbone = load_pretrained(files).to(resolve_device(run.device)).eval()
    dino = replace(dino, revision=files.revision, digest=files.digest)
    return backbone, dino, cache_features(backbone, dino, samples, run)


def _load_features(load: Stored) -> Array:
    return load()["features"].astype("float32")
