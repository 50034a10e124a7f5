"""The `neural` family: a convolutional network, an optional transformer and two detection heads.

`recipe` derives hyperparameters from the data, and `training` fits the `network` with `losses`
and `optimizer`, on crops from `sampling` or, with a transformer, from `replay`. It starts from
`pretrained_heads`, or from a trained model through `warm_start`.
`preprocessing` and `end_to_end` extend the network from an image to its detections. `detector` runs
them through `torch_engine` or, after `export`, through `onnx_engine`.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, ClassVar

import msgspec

from esslocal.backbones.pretrained import PretrainedFiles, locate_pretrained, require_deep_extra
from esslocal.detectors.interface import Detector, Family, Run, WarmStart
from esslocal.detectors.neural.metadata import ModelMetadata, ResizeConfig
from esslocal.detectors.neural.settings import Pretrained, Settings
from esslocal.detectors.neural.stored_names import ONNX_OUTPUT_NAMES
from esslocal.samples import Sample, Stored
from esslocal.settings import Step, Table, as_table, list_setting_patterns
from esslocal.utils.errors import log
from esslocal.utils.types import Arrays

if TYPE_CHECKING:
    from esslocal.detectors.neural.detector import Engine
    from esslocal.detectors.neural.recipe import Recipe
    from esslocal.detectors.neural.training import PretrainedWeights
    from esslocal.detectors.neural.warm_start import InitialModel
    from esslocal.formats.model_onnx import OnnxSession

_CACHE_OVERSAMPLING = 1.3
"""Cached images are this much larger than the working size, so that zoomed crops stay sharp."""


class Neural(Family[Settings]):
    """Training needs pixels for augmentation, so `extract` caches images and not features."""

    settings = Settings
    version = 2
    supports_warm_start = True
    stages: ClassVar[Mapping[str, Sequence[str]]] = {
        "extract": (*list_setting_patterns(Settings, Step.EXTRACT), "the training annotations")
    }

    def unlearned(self, settings: Settings) -> Sequence[str]:
        return ("ranker.min_score",)

    def extract(self, samples: Sequence[Sample], settings: Settings, run: Run) -> None:
        require_deep_extra()
        from esslocal.detectors.neural.recipe import choose_resize_config

        _cache_images(samples, choose_resize_config(samples, settings), run)

    def fit(self, samples: Sequence[Sample], settings: Settings, run: Run) -> Detector:
        require_deep_extra()
        from esslocal.backbones import convnet, dinov2
        from esslocal.detectors.neural.pretrained_heads import locate_weights
        from esslocal.detectors.neural.recipe import choose_recipe
        from esslocal.detectors.neural.training import PretrainedWeights

        recipe, features = choose_recipe(samples, settings), settings.features
        log.info("train: chose %s", recipe)
        transformer_files, dino = _locate_and_pin(features.dino)
        convnet_files, convnet_settings = _locate_and_pin(features.convnet)
        features = msgspec.structs.replace(features, dino=dino, convnet=convnet_settings)
        settings = msgspec.structs.replace(settings, features=features)
        files = PretrainedWeights(transformer_files, convnet_files, locate_weights(settings))
        metadata, arrays = _train_network(samples, recipe, settings, files, run)
        vit_config = transformer_files and dinov2.read_config(transformer_files, dino.max_layers)
        header = {
            "learned": metadata,
            "transformer": vit_config,
            "convnet": convnet_files and convnet.read_config(convnet_files),
        }
        return self.load(settings, run.classes, as_table(header), arrays, run.device)

    def describe_incompatibility(self, settings: Settings, detector: Detector) -> str | None:
        from esslocal.detectors.neural.warm_start import describe_incompatibility

        return describe_incompatibility(settings, detector)

    def fine_tune(
        self, samples: Sequence[Sample], settings: Settings, run: Run, warm_start: WarmStart
    ) -> Detector:
        from esslocal.detectors.neural.recipe import adapt_resize_config, choose_recipe
        from esslocal.detectors.neural.warm_start import InitialModel

        initial = InitialModel(warm_start, run.classes)
        settings = msgspec.structs.replace(settings, features=initial.features)
        resize_config = adapt_resize_config(initial.metadata.resize_config, samples, settings)
        recipe = choose_recipe(samples, settings, resize_config, initial.step_fraction)
        log.info("train: chose %s", recipe)
        metadata, arrays = _train_network(samples, recipe, settings, initial, run)
        header = {"learned": as_table(metadata)} | initial.backbone_configs
        return self.load(settings, run.classes, header, arrays, run.device)

    def load(
        self, settings: Settings, classes: list[str], header: Table, arrays: Arrays, device: str
    ) -> Detector:
        require_deep_extra()
        from esslocal.detectors.neural.torch_engine import TorchEngine, load_network

        metadata, ranker = _read_metadata(header, len(classes)), settings.ranker
        network = load_network(header, arrays, metadata, len(classes), ranker.passes)
        engine = TorchEngine(network, metadata, ranker, device)
        return _create_detector(settings, classes, metadata, engine)

    def load_graph(
        self, settings: Settings, classes: list[str], header: Table, graph: OnnxSession
    ) -> Detector:
        from esslocal.detectors.neural.onnx_engine import OnnxEngine

        metadata = _read_metadata(header, len(classes))
        if graph.header["format"] > 2:
            engine = OnnxEngine(graph, ONNX_OUTPUT_NAMES, len(classes))
        else:
            from esslocal.detectors.neural.format_2.onnx_engine import Format2OnnxEngine

            parameters = metadata.calibration_parameters, settings.ranker.nms_iou_threshold
            engine = Format2OnnxEngine(graph, len(classes), *parameters)
        return _create_detector(settings, classes, metadata, engine)


def _create_detector(
    settings: Settings, classes: list[str], metadata: ModelMetadata, engine: Engine
) -> Detector:
    from esslocal.detectors.neural.detector import NeuralDetector
    from esslocal.detectors.neural.format_2.resizing import ResizingEngine

    is_format_2 = metadata.head_config is None
    return NeuralDetector(
        settings, classes, metadata, ResizingEngine(engine) if is_format_2 else engine
    )


def _train_network(
    samples: Sequence[Sample],
    recipe: Recipe,
    settings: Settings,
    initial_weights: PretrainedWeights | InitialModel,
    run: Run,
) -> tuple[ModelMetadata, Arrays]:
    """Train through the cache, and calibrate the scores on the validation split."""
    from esslocal.detectors import calibration
    from esslocal.detectors.neural import validation
    from esslocal.detectors.neural.training import MATCHES_ARRAY_NAME, Trainer
    from esslocal.detectors.neural.warm_start import InitialModel

    initial = initial_weights if isinstance(initial_weights, InitialModel) else None
    image_loaders = _cache_images(samples, recipe.resize_config, run)
    trainer = Trainer(samples, image_loaders, recipe, settings, initial_weights, run)
    ranker = msgspec.structs.replace(settings.ranker, min_score=None)
    cache_key = recipe, settings.features, settings.training.learning_rate_scale, ranker
    arrays = dict(run.fit("network", trainer.fit, (*cache_key, *initial_weights.cache_key))())

    labels, scores, true_positive = arrays.pop(MATCHES_ARRAY_NAME).T
    labels, class_count = labels.astype(int), len(run.classes)
    prior = initial.get_calibration_prior() if initial else None
    parameters = calibration.fit_parameters(labels, scores, true_positive, class_count, prior)
    probabilities = calibration.calibrate_scores(parameters, labels, scores)
    tiles = trainer.load_tiles(trainer.validation_indices)
    gt_count = int(validation.count_objects(tiles, class_count).sum())
    threshold = validation.choose_score_threshold(probabilities, true_positive, gt_count)
    if initial:
        threshold = initial.blend_threshold(threshold if true_positive.any() else None)
    metadata = ModelMetadata(
        recipe.resize_config, parameters.tolist(), threshold, recipe.head_config
    )
    return metadata, arrays


def _read_metadata(header: Table, class_count: int) -> ModelMetadata:
    metadata = msgspec.convert(header["learned"], ModelMetadata)
    if (count := len(metadata.calibration_parameters)) != class_count + 2:
        raise ValueError(f"expected {class_count + 2} calibration parameters; got {count}")
    return metadata


def _locate_and_pin[Backbone: Pretrained](
    backbone: Backbone,
) -> tuple[PretrainedFiles | None, Backbone]:
    """Return a backbone's files, and its settings with the revision and digest of those files."""
    if not backbone.model:
        return None, backbone
    files = locate_pretrained(backbone.model, backbone.revision, backbone.digest)
    return files, msgspec.structs.replace(backbone, revision=files.revision, digest=files.digest)


def _cache_images(samples: Sequence[Sample], config: ResizeConfig, run: Run) -> list[Stored]:
    """Cache each image as the array `pixels`, no larger than training needs it."""
    scaling = (config.long_side, 0.0) if config.long_side else (0, config.scale_factor)
    return run.per_image("pixels", samples, partial(_decode_images, *scaling), scaling)


def _decode_images(
    long_side: int, scale_factor: float, samples: Sequence[Sample]
) -> Iterator[Arrays]:
    for sample in samples:
        max_side = _CACHE_OVERSAMPLING * (long_side or scale_factor * max(sample.size))
        yield {"pixels": sample.pixels(max(round(max_side), 1))}
