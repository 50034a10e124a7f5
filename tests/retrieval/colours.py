"""A fast stand-in for the backbone that needs no torch: a patch's features are its mean colour."""

import numpy as np
from PIL import Image

from esslocal.backbones.pretrained import PATCH_SIZE
from esslocal.retrieval.patch_features import PatchExtractor


class ColourEncoder:
    def encode_image(self, rgb):
        image = Image.fromarray(np.ascontiguousarray(rgb))
        means = np.asarray(image.reduce(PATCH_SIZE), np.float32) / 255
        return np.dstack([means, means.std(2)])


class ColourExtractor(PatchExtractor):
    indexed_count = 0

    def __init__(self, name, device):
        self.digest, self._encoder = name, ColourEncoder()

    def extract_image(self, sample, zoom=1):
        ColourExtractor.indexed_count += bool(sample.digest)
        return super().extract_image(sample, zoom)
