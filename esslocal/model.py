"""`Model`: the public interface to a trained detector, and its serialization."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from esslocal.boxes import Annotation, Detections
from esslocal.config import from_table
from esslocal.detectors.interface import Detector, Evidence
from esslocal.detectors.registry import find_family
from esslocal.formats.model_npz import make_damaged_model_error, read_archive, write_archive
from esslocal.images.origin import ImageOrigin
from esslocal.images.sources import parse_image
from esslocal.images.value_range import FORMAT_1_DECODING, Decoding
from esslocal.inference.batches import detect_samples
from esslocal.inference.streams import detect_stream
from esslocal.inference.thresholds import (
    ClassNames,
    MinScore,
    apply_thresholds,
    resolve_thresholds,
)
from esslocal.samples import ImageSource, Sample
from esslocal.settings import Config, Table, as_table
from esslocal.utils.arguments import (
    StrPath,
    check_count,
    check_device,
    make_argument_error,
    parse_path,
)
from esslocal.utils.errors import InputError
from esslocal.utils.types import Arrays

if TYPE_CHECKING:
    from esslocal.formats.model_onnx import OnnxSession

LINEAGE_ARRAY_NAME = "lineage"


@dataclass(frozen=True, repr=False)
class Model:
    """A trained detector of any family, with its image decoding rule and its provenance."""

    detector: Detector
    decoding: Decoding = field(default_factory=Decoding)
    about: dict[str, Any] = field(default_factory=dict)
    """The training data's fingerprint and category ids, and the library versions used."""
    lineage: bytes = b""
    """The encoded record of the images that the weights have seen; see `pipeline.lineage`."""

    @property
    def classes(self) -> list[str]:
        """The names of the classes that the model detects."""
        return self.detector.classes

    @property
    def config(self) -> Config:
        """The settings that the model was trained with."""
        return self.detector.config

    def localize(
        self, image: ImageSource, min_score: MinScore = None, classes: ClassNames = None
    ) -> Detections:
        """Detect the objects in an image.

        Parameters
        ----------
        image
            A path, a Pillow image, or an array of shape (height, width) or (height, width, 3 or 4).
            Channels are in RGB order, so reverse those of an OpenCV array.
        min_score
            The score threshold, or a dictionary of them by class, with `*` for all other classes.
            The default is the model's; `-math.inf` keeps every detection.
        classes
            The classes to return; all by default.

        Returns
        -------
        The detections by descending score, in the original image's pixels.
        """
        thresholds, source = self.resolve_thresholds(min_score, classes), parse_image(image)
        samples = [Sample.from_image(source, self.decoding)]
        ((sample, detections),) = detect_samples(self.detector, samples)
        if isinstance(source, Path):
            origin = ImageOrigin(sample.size, source.absolute(), decoding=self.decoding)
        else:
            origin = ImageOrigin.from_preview(source, self.decoding)
        detections = replace(detections, origin=origin, classes=self.classes)
        return apply_thresholds(detections, thresholds)

    def localize_each(
        self,
        images: StrPath | Iterable[ImageSource | Annotation],
        min_score: MinScore = None,
        classes: ClassNames = None,
        every: int = 1,
    ) -> Iterator[Detections]:
        """Yield the result of `localize` for each image or video frame, lazily and in batches.

        Parameters
        ----------
        images
            The path of a video, a stack or a directory; a dataset; or an iterable of images. An
            unreadable file in a directory is logged and skipped.
        min_score, classes
            As for `localize`.
        every
            The interval between the frames that are read from a video or a stack.
        """
        thresholds = self.resolve_thresholds(min_score, classes)
        check_count("every", every)
        return (
            apply_thresholds(replace(detections, classes=self.classes), thresholds)
            for detections in detect_stream(self.detector, self.decoding, images, every)
        )

    def resolve_thresholds(
        self, min_score: MinScore = None, classes: ClassNames = None
    ) -> dict[str, float]:
        """Return each class's threshold for these arguments of `localize`; infinity if excluded."""
        return resolve_thresholds(self.classes, self.detector.min_score, min_score, classes)

    def filter_by_score(self, detections: Detections, min_score: MinScore = None) -> Detections:
        """Keep the detections that reach `min_score`, which is as for `localize`."""
        return apply_thresholds(detections, self.resolve_thresholds(min_score))

    def evidence(self, image: ImageSource, label: str) -> Evidence:
        """Compute how much each point of `image` contributes to the score of the class `label`.

        Returns
        -------
        The (n,) arrays `x` and `y`, in the original image's pixels, and `weights`.
        """
        sample = Sample.from_image(parse_image(image), self.decoding)
        return self.detector.compute_sample_evidence(sample, [self._get_class_index(label)])[0]

    def with_shapes(
        self, image: ImageSource, found: Detections, shape: str | ArrayLike
    ) -> Detections:
        """Fit a shape to each detection.

        Parameters
        ----------
        image
            As for `localize`.
        found
            The detections that `localize` returned for `image`.
        shape
            `circle`, `ellipse` or `rotated`; or a 2-D mask, which is scaled to each object.

        Returns
        -------
        The same rows, each with an `esslocal.Shape` in the column `shapes`.
        """
        from esslocal.inference.shape_fitting import ShapeFitter

        if not isinstance(found, Detections):
            raise make_argument_error("found", "the Detections that localize returned", found)
        fitter, labels = ShapeFitter(shape), sorted(set(found.labels))
        if not labels:
            return found
        sample = Sample.from_image(parse_image(image), self.decoding).decode_image(None)
        class_indices = [self._get_class_index(label) for label in labels]
        evidence = self.detector.compute_sample_evidence(sample, class_indices)
        return fitter(sample.pixels(), found, dict(zip(labels, evidence, strict=True)))

    def with_config(self, config: Config) -> Model:
        """Return the same weights under `config`, which may differ only in inference settings."""
        family = find_family(config.family)
        detector = family.load(config, self.classes, *self.detector.state(), "cpu")
        return replace(self, detector=detector)

    def get_header(self) -> Table:
        """Return the JSON header of the model's file: everything but the weights."""
        return self._serialize_model()[0]

    def save(self, path: StrPath) -> None:
        """Write the model to `path` in the `model.npz` format, atomically."""
        path = parse_path("path", path)
        if path.is_dir() or path.suffix.lower() == ".onnx":
            raise make_argument_error("path", "the name of an .npz file", str(path))
        try:
            write_archive(path, *self._serialize_model())
        except (FileExistsError, NotADirectoryError, PermissionError) as error:
            raise InputError(f"{path}: cannot be written ({error.strerror or error})") from None

    def __repr__(self) -> str:
        return f"Model(family={self.config.family!r}, classes={self.classes!r})"

    def _serialize_model(self) -> tuple[Table, Arrays]:
        state, arrays = self.detector.state()
        header = _Header(as_table(self.config), self.classes, self.about, self.decoding, state)
        if self.lineage:
            arrays = arrays | {LINEAGE_ARRAY_NAME: np.frombuffer(self.lineage, np.uint8)}
        # With `min_score` in the header, `evaluate` need not load the detector.
        return dict(as_table(header), min_score=self.detector.min_score), arrays

    def _get_class_index(self, label: str) -> int:
        if label not in self.classes:
            accepted = ", ".join(self.classes)
            raise InputError(f"the model has no class {label!r}; label must be one of {accepted}")
        return self.classes.index(label)


class _Header(msgspec.Struct):
    """A model file's header. Format 1 lacks `decoding`, `detector` and the config's family."""

    config: Table
    classes: list[str]
    about: dict[str, Any]
    decoding: Decoding = FORMAT_1_DECODING
    detector: Table = {}


def load_model(path: StrPath, device: str = "auto") -> Model:
    """Read a `model.npz` or an exported `.onnx` file. Loading executes no code from the file.

    `device` is `auto`, `cpu`, `cuda`, `cuda:N` or `mps`, for families that can use a GPU.
    """
    path = parse_path("path", path)
    check_device(device)
    if path.suffix.lower() == ".onnx":
        from esslocal.formats.model_onnx import OnnxSession

        return load_exported_model(OnnxSession(path, device))
    header, arrays = read_archive(path)
    lineage = arrays.pop(LINEAGE_ARRAY_NAME, np.empty(0)).tobytes()
    model = _build_model(path, header, lambda family, *args: family.load(*args, arrays, device))
    return replace(model, lineage=lineage)


def load_exported_model(graph: OnnxSession) -> Model:
    """Load the model from an opened ONNX file."""
    return _build_model(
        graph.path, graph.header, lambda family, *args: family.load_graph(*args, graph)
    )


def _build_model(path: Path, raw_header: Table, load_detector: Callable[..., Detector]) -> Model:
    """Validate the header of the file `path`, and build its model.

    `load_detector` takes the family, the config, the classes and the detector's header.
    """
    try:
        header = msgspec.convert(raw_header, _Header)
        msgspec.convert(header.about.get("category_ids", {}), dict[str, int])
        config = from_table(header.config, source=str(path))
        family = find_family(config.family)
        detector = load_detector(family, config, header.classes, header.detector)
    except InputError:
        raise
    except KeyError, IndexError, TypeError, ValueError:
        raise make_damaged_model_error(path) from None
    return Model(detector, header.decoding, header.about)
