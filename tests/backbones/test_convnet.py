"""Convolutional backbones and their layers, against timm and PyTorch."""

import json

import pytest

from esslocal import InputError
from esslocal.backbones.pretrained import locate_pretrained
from tests.backbones.timm_files import save_timm_network
from tests.commands import BACKBONE_PATH

torch = pytest.importorskip("torch", reason="needs the deep extra")

from esslocal.backbones import convnet, layers  # noqa: E402


@pytest.mark.parametrize("architecture", ["test_efficientnet", "test_resnet", "test_convnext"])
def test_the_maps_equal_those_of_timm(architecture, tmp_path):
    original = save_timm_network(tmp_path / "network", architecture)
    backbone = convnet.load_pretrained(locate_pretrained(str(tmp_path / "network"))).eval()
    images = torch.randint(256, (2, 64, 96, 3), dtype=torch.uint8)
    pixels = (images / 255 - torch.tensor([0.5, 0.4, 0.3])) / torch.tensor([0.2, 0.25, 0.5])
    expected = original.forward_intermediates(pixels.movedim(3, 1), intermediates_only=True)[-4:]
    maps = backbone(images)
    assert [feature_map.shape[1] for feature_map in maps] == backbone.channels
    assert [feature_map.requires_grad for feature_map in maps] == [False, True, True, True]
    for actual_map, expected_map in zip(maps, expected, strict=True):
        assert torch.allclose(actual_map, expected_map, atol=1e-4)


def test_other_networks_are_rejected(tmp_path):
    save_timm_network(transformer := tmp_path / "transformer", "test_vit")
    save_timm_network(remote := tmp_path / "remote", "test_resnet")
    config = json.loads((remote / "config.json").read_text())
    (remote / "config.json").write_text(json.dumps(config | {"architecture": "local-dir:x"}))
    for directory in transformer, remote, BACKBONE_PATH:
        with pytest.raises(InputError, match="not a complete convolutional timm network"):
            convnet.load_pretrained(locate_pretrained(str(directory)))


@pytest.mark.parametrize(("in_channels", "kernel_size"), [(16, 1), (13, 1), (13, 3)])
def test_the_faster_convolutions_equal_a_plain_one(in_channels, kernel_size):
    conv = layers.build_conv_block(in_channels, 5, kernel_size)[0]
    features = torch.randn(2, in_channels, 4, 6, generator=torch.Generator().manual_seed(0))
    expected = torch.conv2d(features, conv.weight, padding=kernel_size // 2)
    assert type(conv) is not torch.nn.Conv2d
    assert torch.allclose(conv(features), expected, atol=1e-5)
