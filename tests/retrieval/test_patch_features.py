"""The feature values that `find` indexes, against the Hugging Face implementation of DINOv2."""

import numpy as np
import pytest

from esslocal.backbones.patch_encoder import PatchEncoder
from esslocal.retrieval import patch_features
from esslocal.samples import Sample

torch = pytest.importorskip("torch", reason="needs the deep extra")
transformers = pytest.importorskip("transformers", reason="needs the deep extra")

IMAGENET_MEAN = torch.tensor([0.485, 0.456, 0.406])
IMAGENET_STD = torch.tensor([0.229, 0.224, 0.225])
GRID_SIDE = 21
"""Patches along each side of a small square image."""


@pytest.fixture
def reference_model(tmp_path):
    """A random DINOv2, saved in `tmp_path`, whose position embedding needs no interpolation."""
    config = transformers.Dinov2Config(
        hidden_size=16,
        num_attention_heads=2,
        num_hidden_layers=2,
        patch_size=14,
        image_size=14 * GRID_SIDE,
        initializer_range=0.1,
    )
    torch.manual_seed(0)
    model = transformers.Dinov2Model(config).eval()
    model.save_pretrained(tmp_path)
    return model


def test_image_features_match_the_reference(reference_model, tmp_path, monkeypatch):
    monkeypatch.setattr("esslocal.backbones.patch_encoder.has_bfloat16", lambda _: False)
    side = patch_features.PATCH_SIZE * GRID_SIDE
    rgb = np.random.default_rng(0).integers(0, 256, (side, side, 3), np.uint8)
    features = patch_features.PatchExtractor(str(tmp_path), "cpu").extract_image(
        Sample.from_image(rgb)
    )

    pixels = ((torch.tensor(rgb) / 255 - IMAGENET_MEAN) / IMAGENET_STD).permute(2, 0, 1)[None]
    pixels = torch.nn.functional.interpolate(pixels, 14 * GRID_SIDE, mode="bilinear")
    with torch.inference_mode():
        expected = reference_model(pixels).last_hidden_state[0, 1:]
    np.testing.assert_allclose(features, expected.reshape(GRID_SIDE, GRID_SIDE, -1), atol=1e-3)


def test_normalized_pixels_are_rejected(reference_model, tmp_path):
    with pytest.raises(TypeError, match=r"must have dtype torch\.uint8"):
        PatchEncoder(str(tmp_path), "cpu").encode_image(np.zeros((16, 16, 3), np.float32))
