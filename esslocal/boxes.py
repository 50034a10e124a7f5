"""The data structures that packages exchange: detections, annotations and shapes.

Boxes follow the convention in `esslocal.box_ops`.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, overload

import numpy as np
from numpy.typing import ArrayLike

from esslocal.utils.arguments import import_optional, make_argument_error, parse_names
from esslocal.utils.errors import InputError
from esslocal.utils.indexing import parse_index
from esslocal.utils.types import Array, Size

if TYPE_CHECKING:
    from PIL import Image

    from esslocal.images.origin import ImageOrigin

SHAPE_KINDS = ("circle", "ellipse", "rotated", "mask")
SHAPE_COLUMNS = ("shape", "centre_x", "centre_y", "width", "height", "angle")
"""The columns that describe a shape in a CSV file."""

_COLUMN_NAMES = ("labels", "scores", "boxes", "images", "shapes")
_FRAME_FILL_VALUES = {"frames": -1, "times": np.nan}
"""The optional columns of `Detections`, and their values for a still image."""

_CIRCLE_ANGLES = np.linspace(0, 2 * np.pi, 48, endpoint=False)
_CIRCLE_CONTOUR = np.column_stack([np.cos(_CIRCLE_ANGLES), np.sin(_CIRCLE_ANGLES)]) / 2
_SQUARE_CONTOUR = np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)]) / 2


@dataclass(frozen=True)
class Shape:
    """A shape that fills a box of `size` (width, height), rotated about its `centre` (x, y)."""

    kind: str
    """One of `SHAPE_KINDS`."""
    centre: tuple[float, float]
    size: tuple[float, float]
    angle: float = 0.0
    """Degrees clockwise, from −45 to 45."""
    contour: Array | None = field(default=None, compare=False, repr=False)
    """For a mask, its (k, 2) boundary, with coordinates normalized to [−0.5, 0.5]."""

    def outline(self) -> Array:
        """Return the boundary as (k, 2) polygon vertices (x, y); k is 4 for a rotated box."""
        default_contour = _SQUARE_CONTOUR if self.kind == "rotated" else _CIRCLE_CONTOUR
        contour = default_contour if self.contour is None else self.contour
        return np.asarray(contour * self.size @ make_rotation_matrix(self.angle).T + self.centre)

    def scale_by(self, factor: float) -> Shape:
        """Return the shape with its centre and size multiplied by `factor`."""
        (x, y), (width, height) = np.multiply([self.centre, self.size], factor).tolist()
        return replace(self, centre=(x, y), size=(width, height))

    def as_json(self) -> dict[str, object]:
        """Return the shape's JSON keys, which depend on its kind."""
        radii = [side / 2 for side in self.size]
        parameters_by_kind: dict[str, dict[str, object]] = {
            "circle": {"radius": radii[0]},
            "ellipse": {"radii": radii, "angle": self.angle},
            "rotated": {"size": self.size, "angle": self.angle},
            "mask": {"size": self.size},
        }
        return {"shape": self.kind, "centre": self.centre} | parameters_by_kind[self.kind]

    def as_row(self) -> list[object]:
        """Return a value for each of `SHAPE_COLUMNS`."""
        return [self.kind, *self.centre, *self.size, self.angle]


def make_rotation_matrix(degrees: float) -> Array:
    """Return the 2 × 2 matrix that rotates (x, y) clockwise in image coordinates (y down)."""
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    return np.array([[cos, -sin], [sin, cos]])


class Detection(NamedTuple):
    """One detected object."""

    label: str
    score: float
    box: tuple[float, float, float, float]
    image: str = ""


@dataclass(frozen=True, repr=False)
class Detections:
    """A table of n detected objects, stored by column. Iterating yields a `Detection` per row.

    An integer index gives a `Detection`. A slice, a boolean mask or a list of indices gives rows.
    """

    labels: Array
    """(n,) class names."""
    scores: Array
    boxes: Array
    """(n, 4) boxes, in pixels."""
    images: Array
    """(n,) image ids."""
    shapes: Array = field(default_factory=lambda: np.zeros(0, object))
    """Each row's `esslocal.Shape`, or None if no shape was fitted."""
    frames: Array | None = None
    """(n,) 0-based frame indices, with -1 for a still image. None if no row is from a video."""
    times: Array | None = None
    """(n,) times of those frames in seconds, with NaN for a still image."""
    origin: ImageOrigin | None = None
    """The `path`, `frame`, `time` and `size` of the one image that a model was run on."""
    classes: Sequence[str] = ()
    """The classes that were searched for, if known. `to_supervision` numbers them."""

    def __post_init__(self) -> None:
        if not len(self.shapes):
            object.__setattr__(self, "shapes", np.full(len(self.scores), None))

    @classmethod
    def of(
        cls, labels: ArrayLike, scores: ArrayLike, boxes: ArrayLike, images: ArrayLike = ""
    ) -> Detections:
        """Build from array-likes. A single label or image id is broadcast to every row."""
        try:
            scores = np.asarray(scores, np.float64)
            return cls(
                np.broadcast_to(np.asarray(labels, object), scores.shape),
                scores,
                np.asarray(boxes, np.float64).reshape(len(scores), 4),
                np.broadcast_to(np.asarray(images, object), scores.shape),
            )
        except (TypeError, ValueError) as error:
            raise InputError(
                f"Detections.of needs n scores, (n, 4) boxes, and n or 1 labels and images: {error}"
            ) from None

    @classmethod
    def concatenate(cls, tables: Iterable[Detections]) -> Detections:
        """Concatenate the rows of `tables`, which may be empty."""
        parts = [cls.of([], [], [])]
        for table in tables if isinstance(tables, Iterable) else [tables]:
            if not isinstance(table, Detections):
                raise make_argument_error("tables", "an iterable of Detections", table)
            parts.append(table)
        fill_values = _FRAME_FILL_VALUES if any(part.frames is not None for part in parts) else {}
        columns: dict[str, Any] = {
            name: np.concatenate([getattr(part, name) for part in parts]) for name in _COLUMN_NAMES
        }
        for name, fill_value in fill_values.items():
            columns[name] = np.concatenate(
                [part._get_columns().get(name, np.full(len(part), fill_value)) for part in parts]
            )
        class_lists = {tuple(part.classes) for part in parts[1:]}
        return cls(**columns, classes=class_lists.pop() if len(class_lists) == 1 else ())

    def select(self, rows: Array | slice) -> Detections:
        """Return the rows that a mask, an index array or a slice selects."""
        columns = {name: column[rows] for name, column in self._get_columns().items()}
        return Detections(**columns, origin=self.origin, classes=self.classes)

    def _get_columns(self) -> dict[str, Array]:
        names = _COLUMN_NAMES if self.frames is None else (*_COLUMN_NAMES, *_FRAME_FILL_VALUES)
        return {name: getattr(self, name) for name in names}

    def with_image_id(self, image_id: str) -> Detections:
        """Return the same rows, with `image_id` as the image of each."""
        return replace(self, images=np.full(len(self), image_id, object))

    def scale_by(self, factor: float) -> Detections:
        """Return the same rows, with the coordinates of boxes and shapes multiplied by `factor`."""
        shapes = np.array([shape and shape.scale_by(factor) for shape in self.shapes], object)
        return replace(self, boxes=self.boxes * factor, shapes=shapes)

    def group_by_image(self) -> dict[str, Detections]:
        """Group the rows by image id. An image with no detections has no key."""
        rows_by_image = defaultdict(list)
        for row, image_id in enumerate(self.images):
            rows_by_image[image_id].append(row)
        return {image_id: self.select(np.array(rows)) for image_id, rows in rows_by_image.items()}

    def to_dict(self) -> dict[str, Array]:
        """Return a table as (n,) arrays by column name, with the columns of the CSV format."""
        images = self.images
        if self.origin and self.origin.path and not any(images):
            images = np.full(len(self), str(self.origin.path), object)
        table = {"image": images, "class": self.labels, "score": self.scores}
        table |= zip(("left", "top", "right", "bottom"), self.boxes.T, strict=True)
        if any(self.shapes):
            rows = [
                shape.as_row() if shape else [None, *[np.nan] * (len(SHAPE_COLUMNS) - 1)]
                for shape in self.shapes
            ]
            table |= zip(SHAPE_COLUMNS, map(np.array, zip(*rows, strict=True)), strict=True)
        if self.frames is not None and self.times is not None:
            table |= {"frame": self.frames, "time": self.times}
        return {name: column.copy() for name, column in table.items()}

    def to_pandas(self) -> Any:
        """Return `to_dict()` as a `pandas.DataFrame`."""
        return import_optional("pandas", "to_pandas").DataFrame(self.to_dict())

    def to_supervision(self, classes: Sequence[str] | None = None) -> Any:
        """Return the rows as a `supervision.Detections`, with the labels as `class_name`.

        A class id is an index into `classes`. The default is the model's classes, so that ids are
        the same in every image, or else the sorted labels of these rows.
        """
        supervision = import_optional("supervision", "to_supervision")
        default_classes = self.classes or sorted(set(self.labels))
        names = default_classes if classes is None else parse_names("classes", classes)
        class_ids = {name: index for index, name in enumerate(names)}
        if missing_labels := set(self.labels) - class_ids.keys():
            raise InputError(f"classes must include every label, but lacks {min(missing_labels)!r}")
        return supervision.Detections(
            xyxy=self.boxes.astype(float),
            confidence=self.scores.astype(float),
            class_id=np.array([class_ids[label] for label in self.labels], int),
            data={"class_name": self.labels.astype(str)},
        )

    def plot(self, image: object = None) -> Image.Image:
        """Draw the detections, and return a Pillow image, which a notebook displays.

        Parameters
        ----------
        image
            A path or an RGB array; or an item of a dataset, whose objects are drawn in blue. The
            default is the image that the model was run on. Rows from several image files give a
            contact sheet, on which each has its index.
        """
        from esslocal.report import notebook

        return notebook.plot_detections(self, image)

    def _repr_html_(self) -> str:
        from esslocal.report import notebook

        return notebook.format_html(self)

    def __repr__(self) -> str:
        from esslocal.report import notebook

        return notebook.format_text(self)

    @overload
    def __getitem__(self, index: int | np.integer) -> Detection: ...
    @overload
    def __getitem__(self, index: slice | Array | Sequence[int]) -> Detections: ...
    def __getitem__(self, index: object) -> Detection | Detections:
        rows = parse_index(index, len(self))
        if isinstance(rows, int):
            return next(iter(self.select(slice(rows, rows + 1))))
        return self.select(rows)

    def __len__(self) -> int:
        return len(self.scores)

    def __iter__(self) -> Iterator[Detection]:
        for label, score, box, image_id in zip(
            self.labels, self.scores.tolist(), self.boxes.tolist(), self.images, strict=True
        ):
            left, top, right, bottom = (int(edge) if edge.is_integer() else edge for edge in box)
            yield Detection(label, score, (left, top, right, bottom), image_id)


@dataclass(frozen=True)
class Annotation:
    """The ground truth of one image."""

    id: str
    labels: tuple[str, ...]
    boxes: Array
    """(n, 4) boxes with sorted corners. They may extend beyond the image."""
    difficult: Array
    """A mask of the objects that a detector may miss, and that are not used for training."""
    image: Path | None = None
    """The image file, if there is one."""
    size: Size | None = None
    """The image's (width, height) according to the annotation file, if that states it."""
    crowd: Array = field(default_factory=lambda: np.zeros(0, bool))
    """A mask of the difficult boxes that are crowds: regions of unannotated objects of their class.

    A detection with at least half its area inside a crowd is ignored. The default is no crowds.
    """
    areas: Array = field(default_factory=lambda: np.zeros(0))
    """The areas in pixels that the file states for the first `len(areas)` objects, or NaN."""
    image_labels: tuple[str, ...] | None = None
    """The classes in an image that has no box annotation. None if the boxes are annotated."""
    difficult_image_labels: tuple[str, ...] = ()
    """The classes of such an image with only difficult instances: neither present nor absent."""

    def __post_init__(self) -> None:
        if len(self.crowd) != len(self.labels) and not self.crowd.any():
            object.__setattr__(self, "crowd", np.zeros(len(self.labels), bool))

    @classmethod
    def create_empty(cls, id: str, image: Path | None, size: Size | None = None) -> Annotation:
        """Create the annotation of an image with no objects."""
        return cls(id, (), np.empty((0, 4)), np.empty(0, bool), image, size)

    def plot(self) -> Image.Image:
        """Draw the objects on the image, and return a Pillow image, which a notebook displays."""
        from esslocal.report import notebook

        return notebook.plot_annotation(self)

    def select(self, mask: Array) -> Annotation:
        """Return the annotation with only the objects for which `mask` is true."""
        labels = tuple(label for label, keep in zip(self.labels, mask, strict=True) if keep)
        boxes, difficult, crowd = self.boxes[mask], self.difficult[mask], self.crowd[mask]
        areas = self.areas[mask[: len(self.areas)]]
        return replace(
            self, labels=labels, boxes=boxes, difficult=difficult, crowd=crowd, areas=areas
        )
