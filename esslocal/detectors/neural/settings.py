"""The neural family's settings. Most are limits within which `recipe.py` chooses from the data."""

from typing import Annotated, Literal

from msgspec import Meta, field

from esslocal import settings
from esslocal.settings import Config, Fraction, Positive, Score, Section, Step

CellCount = Annotated[float, Meta(ge=0.5, le=64)]
AutoBool = bool | Literal["auto"]


class Data(settings.Data, frozen=True):
    max_side: Annotated[int, Meta(ge=0, le=2**15)] = field(default=0, name="longest")
    """The long side, in pixels, to which every image is resized. 0 derives it from the boxes."""
    horizontal_flip: Annotated[AutoBool, Step.TRAIN] = field(default="auto", name="mirror")
    """Whether to augment with horizontal flips. `auto` does unless a class is flip-sensitive."""
    rotate_90: Annotated[AutoBool, Step.TRAIN] = field(default="auto", name="turn")
    """Whether to augment with 90° rotations. `auto` does if no class has a fixed orientation."""


class Pretrained(Section, frozen=True):
    model: str
    revision: str = ""
    """The Hub commit to download. The backbones of the named configs default to a pinned one."""
    digest: str = ""
    """The SHA-256 that the weights file must have, if not empty."""


class Transformer(Pretrained, frozen=True):
    model: str = "facebook/dinov2-small"
    """A DINOv2 transformer: its name on the Hugging Face Hub, or its directory. If empty, the
    convolutional network is the only backbone."""
    max_layers: Annotated[int, Meta(ge=1, le=64)] = field(default=12, name="layers")
    """The maximum number of transformer layers. Fewer are faster, but classify less accurately."""
    tuned_layers: Annotated[int, Meta(ge=0, le=64)] | Literal["auto"] = field(
        default="auto", name="tuned"
    )
    """How many of the last layers are fine-tuned. `auto` is 8, or 0 if object sizes vary widely."""
    patch_count: Annotated[int, Meta(ge=4, le=10**5)] = field(default=960, name="patches")
    """About how many patches the transformer encodes per image, which limits the working scale.
    Fewer are faster. An image that is crowded, or over a megapixel at that scale, gets more."""


class ConvNet(Pretrained, frozen=True):
    model: str = ""
    """A convolutional network of timm: its name on the Hugging Face Hub, or its directory. If
    empty, five convolutions are trained with the heads."""


class Features(Section, frozen=True):
    dino: Transformer = Transformer()
    convnet: ConvNet = ConvNet()


class Scale(Section, frozen=True):
    image_cells: CellCount = field(default=28.0, name="image")
    """An image's long side in cells of 16 working pixels, unless its objects need another scale."""
    min_object_cells: CellCount = field(default=2.5, name="smallest")
    """Images are enlarged until the median object is at least this many cells across."""
    max_object_cells: CellCount = field(default=7.0, name="largest")
    """Images are scaled so that the median object is at most this many cells across."""


class Training(Section, frozen=True):
    steps: Annotated[int, Meta(ge=0, le=10**7)] = 0
    """The number of optimizer steps. 0 derives it from the number of images."""
    step_multiplier: Annotated[float, Meta(gt=0, le=1000)] = field(default=1.0, name="effort")
    """Multiplies the derived number of steps."""
    replays: Annotated[int, Meta(ge=0, le=64)] = 3
    """How many more times training uses each patch that the transformer has encoded."""
    mosaic_probability: Annotated[float, Meta(ge=0, le=1)] = field(default=0.0, name="mosaic")
    """The fraction of training crops that are mosaics of four images."""
    uses_pretrained_heads: bool = field(default=True, name="pretrained")
    """Whether the heads start from pretrained weights. These exist for the backbones and heads of
    `deep` and `fast`; others start from random weights."""
    learning_rate_scale: Positive = field(default=1.0, name="rate")
    """Multiplies every learning rate."""


class Ranker(Section, frozen=True):
    min_score: Score | None = None
    """The default score threshold. If unset, it is the one with the best validation F1."""
    nms_iou_threshold: Fraction = field(default=0.5, name="suppress")
    """The IoU threshold of per-class non-maximum suppression (NMS)."""
    head: Literal["wide", "slim"] = "wide"
    """The size of the heads. `slim` ones take a third of the time."""
    passes: Annotated[int, Meta(ge=1, le=8)] = 3
    """The number of RoI head passes per box. More correct worse proposals, but take longer."""


class Settings(Config, frozen=True, kw_only=True):
    """A convolutional network and an optional transformer, under a dense head and an RoI head."""

    data: Data = Data()
    features: Annotated[Features, Step.TRAIN] = Features()
    scale: Scale = Scale()
    training: Annotated[Training, Step.TRAIN] = Training()
    ranker: Annotated[Ranker, Step.TRAIN] = Ranker()

    def __post_init__(self) -> None:
        if not (self.features.dino.model or self.features.convnet.model):
            raise ValueError("features.dino.model and features.convnet.model cannot both be empty")
        minimum, maximum = self.scale.min_object_cells, self.scale.max_object_cells
        if minimum > maximum:
            raise ValueError(
                f"scale.smallest must be at most scale.largest; got {minimum:g} and {maximum:g}"
            )
