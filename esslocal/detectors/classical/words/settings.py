"""The settings of the `words` family."""

from typing import Annotated, Literal

from msgspec import Meta, field

from esslocal.detectors.classical import settings
from esslocal.settings import Count, Fraction, Length, Positive, Section, Step, Weight


class Localizer(settings.Localizer, frozen=True):
    learner: Literal["svm", "logistic", "naive-bayes", "boosting", "structured"] = "svm"
    """The algorithm that learns the word weights. `dense` selects the `pooled` family."""
    C: Positive = 1000.0
    """The inverse regularization strength of `svm`, `logistic` and `structured`."""
    scaling: Literal["l1", "l2", "none"] = "l1"
    """The norm by which training histograms are normalized."""
    fold_bias: bool = True
    """Whether, with `l1` scaling, the classifier's bias is added to each point's weight."""
    offset: Annotated[float, Meta(ge=-100, le=100)] = 0.0
    """The multiple of their standard deviation that is added to the weights of single words.
    Higher gives larger boxes."""
    rounds: Length = 200
    """The number of boosting rounds, each of which adds one mined pattern."""


class Structured(Section, frozen=True):
    restriction: Literal["linear", "chi2"] = "linear"
    """The restriction kernel, which compares the contents of boxes. `chi2` uses 32 landmark boxes,
    and replaces the pyramid's first level."""
    levels: Annotated[int, Meta(ge=1, le=4)] = 1
    """The number of levels in the linear kernel's spatial pyramid."""
    area_exponent: Annotated[float, Meta(ge=0, le=1)] = field(default=0.0, name="power")
    """Word counts are divided by the box's area to this power. Higher favours small boxes."""
    deduplication_grid: Annotated[int, Meta(ge=0, le=32)] = field(default=0, name="thinning")
    """Each word is counted at most once per cell of a grid with this many cells along the long
    side; 0 counts every occurrence."""
    prior: bool = False
    """Whether a prior on the box's shape and position is learned jointly with the word weights."""
    beta: Literal["absent", "fixed", "learned"] = "absent"
    """How the kernel weights β are set. `absent` omits the context kernels, and learns the weights
    of the others."""
    kernel_weights: tuple[Positive, Positive, Positive] = field(
        default=(1.0, 1.0, 9.0), name="weights"
    )
    """The β of the restriction, local context and global context kernels: constant with `fixed`,
    and initial with `learned`."""
    theta: Weight = 2**-0.5
    """The relative width θ of the local context ring around a box."""
    strip_width: Weight = field(default=0.0, name="sides")
    """The width of four more local context regions, one on each side, as a fraction of the box's
    size; 0 omits them."""
    positive_weight: Positive = field(default=1.0, name="emphasis")
    """The factor on `localizer.C` for images that contain the class."""
    grid_size: Annotated[int, Meta(ge=2, le=256)] = field(default=20, name="lattice")
    """The number of search grid cells along the long side during training."""
    max_search_steps: Count = field(default=100_000, name="steps")
    """The step budget of each search during training, with `chi2` or a `structured.lattice` over
    32."""
    max_epochs: Length = field(default=10, name="passes")
    """The maximum number of passes over the training images."""
    tolerance: Fraction = 0.05
    """The relative duality gap at which training stops."""

    @property
    def has_context(self) -> bool:
        """Whether the local and global context kernels are used."""
        return self.beta != "absent"

    def is_plain_sum(self) -> bool:
        """Return whether these settings make a box's quality a plain sum of word weights."""
        is_linear = self.restriction == "linear" and self.levels == 1
        return is_linear and not (self.has_context or self.area_exponent or self.prior)


class Ranker(settings.Ranker, frozen=True):
    by: Literal["image", "box", "network"] = "image"
    """The source of a box's score: an SVM on the whole image (`image`), the search (`box`) or the
    refiner (`network`)."""
    C: Positive = 1000.0
    """The inverse regularization strength of the whole-image SVM."""


class WordsConfig(settings.ClassicalConfig, frozen=True, kw_only=True):
    localizer: Annotated[Localizer, Step.TRAIN] = Localizer()
    structured: Annotated[Structured, Step.TRAIN] = Structured()
    ranker: Annotated[Ranker, Step.SEARCH] = Ranker()

    def __post_init__(self) -> None:
        for name, feature in self.features.items():
            if feature.encoding != "words":
                raise ValueError(
                    f"localizer.learner = {self.localizer.learner} counts words, so "
                    f"features.{name}.encoding must be words; got {feature.encoding}"
                )
        if self.localizer.learner != "structured" and not self.structured.is_plain_sum():
            raise ValueError(
                "context, pyramids and the χ² kernel are for the structured learner only; with "
                f"localizer.learner = {self.localizer.learner}, set structured.beta = absent, "
                "levels = 1, power = 0, prior = false and restriction = linear"
            )
        if self.structured.restriction == "chi2" and not 0 < self.search.grid_size <= 32:
            raise ValueError(
                "the χ² restriction kernel is slow on a fine grid; set search.lattice from 2 to "
                f"32 (got {self.search.grid_size})"
            )
        super().__post_init__()

    def is_plain_sum(self) -> bool:
        is_boosted = self.localizer.learner == "boosting"
        return super().is_plain_sum() and self.structured.is_plain_sum() and not is_boosted
