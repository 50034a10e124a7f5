"""The settings of a feature type: a descriptor, where it is sampled, and how it is encoded."""

from typing import Annotated, Literal

from msgspec import Meta

from esslocal.settings import Count, Few, Length, Section, Step

DESCRIPTOR_LENGTHS = {"surf": 64, "gradients": 128, "colour": 96, "texture": 59, "orientations": 31}
"""The length of each descriptor. That of a backbone depends on the model."""


class FeatureConfig(Section, frozen=True):
    """One `[features.NAME]` table."""

    descriptor: Literal["surf", "gradients", "colour", "texture", "orientations", "backbone"]
    """The local descriptor. `gradients` is similar to RootSIFT, `texture` is local binary patterns
    (LBP), and `orientations` is HOG."""
    sampling: Literal["keypoints", "grid", "random"] = "grid"
    """Where patches are sampled. `keypoints` uses the SURF detector."""
    clip: Annotated[float, Meta(ge=0, lt=0.5)] = 0.005
    """The quantile that contrast stretching clips from each end of each RGB channel."""
    threshold: Annotated[float, Meta(ge=0, le=1e12)] = 100.0
    """The minimum detector response of a keypoint."""
    step: Annotated[int, Meta(ge=2, le=256)] = 8
    """The stride of the smallest patches, in pixels."""
    sizes: Annotated[tuple[Length, ...], Meta(min_length=1, max_length=8)] = (16, 32, 64)
    """The side lengths of the patches, in pixels."""
    model: str = "facebook/dinov2-small"
    """The backbone's name on the Hugging Face Hub, or its local directory."""
    revision: str = ""
    """The backbone's commit on the Hub. Training records the commit that it used."""
    digest: str = ""
    """The required SHA-256 of the backbone's weights file. Training records it."""
    store: bool = True
    """Whether descriptors are cached on disk. If false, they are recomputed when needed."""
    encoding: Annotated[Literal["words", "residuals", "vectors"], Step.CODEBOOK] = "words"
    """How a descriptor is encoded: as its nearest visual word (`words`), as its difference from
    that word (`residuals`, or VLAD), or by projection alone (`vectors`)."""
    words: Annotated[int, Meta(ge=2, le=2**14), Step.CODEBOOK] = 300
    """The number of visual words, which are k-means centres."""
    per_class: Annotated[bool, Step.CODEBOOK] = False
    """Whether each class has a separate codebook. The codebooks are concatenated."""
    sample: Annotated[Count, Step.CODEBOOK] = 30_000
    """The number of descriptors to which each codebook is fitted."""
    dimensions: Annotated[int, Meta(ge=0, le=4096), Step.CODEBOOK] = 0
    """The number of principal components to keep; 0 keeps all."""
    cells: Annotated[Few, Step.REFINE] = 3
    """The number of cells per side of the grid in which the refiner pools a box."""

    def __post_init__(self) -> None:
        if self.is_gridded and self.sampling != "grid":
            raise ValueError(
                f"descriptor = {self.descriptor} needs sampling = grid; got {self.sampling}"
            )
        if self.encoding == "vectors" and not self.is_gridded:
            raise ValueError(
                "encoding = vectors needs descriptor = orientations or backbone; "
                f"got {self.descriptor}"
            )
        if self.encoding != "words" and self.per_class:
            raise ValueError(f"per_class = true needs encoding = words; got {self.encoding}")

    @property
    def is_gridded(self) -> bool:
        """Whether the descriptors form a single regular grid over the image."""
        return self.descriptor in ("orientations", "backbone")

    def compute_grid_steps(self) -> list[float]:
        """Return the stride in pixels for each patch size. It grows as the root of the size."""
        return [self.step * (size / min(self.sizes)) ** 0.5 for size in self.sizes]

    def count_grid_points(self, side: int) -> float:
        """Count the sampled points in a square image of `side` pixels.

        Returns 0 for keypoints and backbones, whose few points need no limit.
        """
        if self.sampling == "keypoints" or self.descriptor == "backbone":
            return 0
        steps = [self.step] if self.is_gridded else self.compute_grid_steps()
        return sum((side / step) ** 2 for step in steps)

    def compute_pooled_length(self, word_count: int, descriptor_length: int) -> int:
        """Return the length of the feature vector that is pooled from one rectangle."""
        length = min(self.dimensions or descriptor_length, descriptor_length)
        lengths = {"words": word_count, "residuals": word_count * length, "vectors": length}
        return lengths[self.encoding]
