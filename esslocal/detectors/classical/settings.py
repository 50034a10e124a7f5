"""The settings that the `words` and `pooled` families share."""

from collections.abc import Sequence
from typing import Annotated, Literal, Self

from msgspec import Meta, field

from esslocal import settings
from esslocal.features.settings import FeatureConfig
from esslocal.samples import Sample
from esslocal.settings import (
    Count,
    Few,
    Fraction,
    Length,
    Positive,
    Score,
    Section,
    Step,
    Table,
    Weight,
    build_cache_key,
)

MAX_POINTS_PER_IMAGE = 2**19
"""The limit on the points of one feature type, which bounds memory."""
GEOMETRY_FEATURE_COUNT = 7
"""The refiner's inputs that describe a box's shape and position."""


class Data(settings.Data, frozen=True):
    max_side: Annotated[int, Meta(ge=32, le=4096)] = field(default=640, name="longest")
    """The working size: larger images are downscaled to this long side, in pixels. Detections are
    returned in the original pixels."""
    enlarge: bool = False
    """Whether smaller images are upscaled to `data.longest`."""
    horizontal_flip: Annotated[bool | Literal["auto"], Step.EXTRACT] = field(
        default=False, name="mirror"
    )
    """Whether to augment the training images with horizontal flips. `auto` does, unless a class
    is flip-sensitive."""


class Localizer(Section, frozen=True):
    max_images: Count = 3000
    """The maximum number of training images per class. Up to half are reserved for images that
    contain the class."""
    prior: Weight = 0.0
    """The weight of the prior on a box's shape and position, relative to the median best score."""


class Search(Section, frozen=True):
    method: Annotated[Literal["rows", "ess", "scan"], Step.SEARCH] = "rows"
    """The search algorithm for a plain sum of scores. All find the same boxes."""
    grid_size: Annotated[int, Meta(ge=0, le=256)] = field(default=0, name="lattice")
    """The number of search grid cells along the image's long side; 0 searches the pixel grid."""
    box_count: Annotated[int, Meta(ge=1, le=100), Step.SEARCH] = field(default=1, name="boxes")
    """The number of boxes per class and score map. Each box's evidence is removed before the next
    search."""


class Ranker(Section, frozen=True):
    by: str = "network"
    min_score: Score | None = None
    """The default score threshold of `localize --model`. If unset, every detection is kept."""
    margin: Annotated[Weight, Step.REFINE] = 0.25
    """The width of the refiner's context strips, as a fraction of the box's size."""
    passes: Annotated[Few, Step.REFINE] = 2
    """The number of iterations of box refinement."""
    ensemble_size: Annotated[Few, Step.REFINE] = field(default=2, name="members")
    """The number of networks in the refiner's ensemble, whose outputs are averaged."""
    nms_iou_threshold: Annotated[Fraction, Step.REFINE] = field(default=0.4, name="suppress")
    """The IoU threshold of per-class non-maximum suppression (NMS) of the refined boxes."""


class MlpConfig(Section, frozen=True):
    hidden_sizes: Annotated[tuple[Length, ...], Meta(max_length=4)] = field(
        default=(256,), name="hidden"
    )
    """The sizes of the hidden layers."""
    steps: Count = 2000
    """The maximum number of optimizer steps per training round. A step uses 8 images."""
    epochs: Count = 100
    """The maximum number of epochs per training round."""
    learning_rate: Positive = field(default=0.05, name="rate")
    """AdamW's learning rate, which each layer divides by the square root of its input size."""
    weight_decay: Weight = field(default=0.05, name="decay")
    """AdamW's weight decay."""
    dropout: Fraction = 0.1
    """The dropout probability of the hidden units."""


class ClassicalConfig(settings.Config, frozen=True, kw_only=True):
    """The base class of both families' settings."""

    data: Data = Data()
    features: Annotated[
        dict[Annotated[str, Meta(pattern=r"^[\w-]{1,40}\Z")], FeatureConfig],
        Meta(min_length=1, max_length=8),
    ]
    localizer: Annotated[Localizer, Step.TRAIN] = Localizer()
    search: Annotated[Search, Step.TRAIN] = Search()
    ranker: Annotated[Ranker, Step.SEARCH] = Ranker()
    refiner: Annotated[MlpConfig, Step.REFINE] = MlpConfig()

    def __post_init__(self) -> None:
        for name, feature in self.features.items():
            if feature.count_grid_points(self.data.max_side) > MAX_POINTS_PER_IMAGE:
                raise ValueError(
                    f"features.{name} would have over {MAX_POINTS_PER_IMAGE:,} points per image "
                    f"with step = {feature.step} and data.longest = {self.data.max_side}; "
                    "raise its step"
                )
        if self.search.method != "rows" and not self.is_plain_sum():
            raise ValueError(
                f"search.method = {self.search.method} applies only to a plain sum; set it to rows"
            )

    @property
    def has_refiner(self) -> bool:
        """Whether the refiner scores and regresses the boxes."""
        return self.ranker.by == "network"

    def is_plain_sum(self) -> bool:
        """Return whether a box's quality is only the sum of the scores inside it."""
        return not self.localizer.prior

    def list_inference_settings(self) -> list[str]:
        """List the keys on which no learned parameter depends."""
        keys = ["search.method", "ranker.min_score"]
        return keys if self.has_refiner else [*keys, "search.boxes"]

    def build_training_key(self, step: Step) -> Table:
        """Return the cache key of the parameters that are learned in `step`."""
        return build_cache_key(self, step, self.list_inference_settings())

    def adapt_to_object_size(self, samples: Sequence[Sample]) -> Self:
        """Resolve the settings that depend on the size of the training objects."""
        return self

    def count_mlp_inputs(self, pooled_lengths: Sequence[int]) -> dict[str, int]:
        """Return the input size of each MLP by name, given each feature type's pooled length."""
        strip_count = 4 if self.ranker.margin else 0
        input_size = GEOMETRY_FEATURE_COUNT + sum(
            (feature.cells**2 + strip_count) * length
            for feature, length in zip(self.features.values(), pooled_lengths, strict=True)
        )
        return {"refiner": input_size} if self.has_refiner else {}
