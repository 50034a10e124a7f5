"""The settings of the `weak` family."""

from typing import Annotated

from msgspec import Meta, field

from esslocal.settings import Config, Fraction, Score, Section, Step


class Backbone(Section, frozen=True):
    model: str = "facebook/dinov2-with-registers-small"
    """A DINOv2 transformer: its name on the Hugging Face Hub, or its directory."""
    revision: str = ""
    """The Hub commit to download. The default backbone has a pinned one."""
    digest: str = ""
    """The SHA-256 that the weights file must have, if not empty."""
    patch_count: Annotated[int, Meta(ge=16, le=4096)] = field(default=432, name="patches")
    """The number of patches to which each image is resized. More resolve smaller objects."""


class Features(Section, frozen=True):
    dino: Backbone = Backbone()


class Training(Section, frozen=True):
    steps: Annotated[int, Meta(ge=0, le=10**4)] = 0
    """The number of optimizer steps in each round. 0 derives it from the number of images."""


class Ranker(Section, frozen=True):
    min_score: Score = 0.2
    """The default score threshold."""
    nms_iou_threshold: Fraction = field(default=0.35, name="suppress")
    """The IoU below which the boxes that two patches predict count as different objects."""


class Settings(Config, frozen=True, kw_only=True):
    """A frozen vision transformer with a per-patch head, trained from image-level labels."""

    features: Features = Features()
    training: Annotated[Training, Step.TRAIN] = Training()
    ranker: Annotated[Ranker, Step.SEARCH] = Ranker()
