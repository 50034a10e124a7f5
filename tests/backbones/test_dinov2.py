"""The vision transformer, against Hugging Face's implementation of DINOv2."""

import shutil

import pytest

import esslocal
from esslocal.backbones.pretrained import IMAGENET_MEAN, IMAGENET_STD, locate_pretrained
from tests.commands import BACKBONE_PATH

torch = pytest.importorskip("torch", reason="needs the deep extra")

from esslocal.backbones import dinov2  # noqa: E402


@pytest.mark.parametrize("register_count", [0, 2])
def test_features_match_the_reference(tmp_path, register_count):
    transformers = pytest.importorskip("transformers", reason="needs the deep extra")
    variant = "Dinov2WithRegisters" if register_count else "Dinov2"
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 3, "image_size": 42}
    config = getattr(transformers, f"{variant}Config")(
        **sizes, patch_size=14, num_register_tokens=register_count, initializer_range=0.3
    )
    torch.manual_seed(0)
    reference = getattr(transformers, f"{variant}Model")(config).eval()
    reference.save_pretrained(tmp_path)
    images = torch.randint(256, (2, 48, 48, 3), dtype=torch.uint8)
    features = dinov2.load_pretrained(locate_pretrained(str(tmp_path)), 12)(images)
    pixels = (images - torch.tensor(IMAGENET_MEAN)) / torch.tensor(IMAGENET_STD)
    pixels = torch.nn.functional.interpolate(pixels.permute(0, 3, 1, 2), 42, mode="bilinear")
    expected = reference(pixels).last_hidden_state[:, -9:]
    assert torch.allclose(features[:, -16:].flatten(2).mT, expected, atol=1e-3)


def test_an_invalid_weights_file_is_rejected(tmp_path):
    shutil.copy(BACKBONE_PATH / "config.json", tmp_path)
    (tmp_path / "model.safetensors").write_text("not weights")
    with pytest.raises(esslocal.InputError, match="not a complete DINOv2"):
        dinov2.load_pretrained(locate_pretrained(str(tmp_path)), 12)
