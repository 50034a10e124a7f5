"""The heads' initial weights: the packaged files, and which layers they initialize."""

import pytest

from esslocal.config import load_config

torch = pytest.importorskip("torch", reason="needs the deep extra")

from esslocal.backbones import convnet, dinov2  # noqa: E402
from esslocal.detectors.neural import pretrained_heads  # noqa: E402
from esslocal.detectors.neural.metadata import ResizeConfig  # noqa: E402
from esslocal.detectors.neural.network import Network  # noqa: E402
from esslocal.detectors.neural.recipe import HEAD_CONFIGS  # noqa: E402

DIGEST_SETTINGS = [
    "features.dino.digest=ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1",
    "features.convnet.digest=7a7102ec18f62bbfb555b6fe829bbb5af749516b84174926c29ffdfdfc03aec4",
]
"""The SHA-256 of the default backbones' weights, as the Hugging Face Hub shows it."""


def build_network(config_name, class_count=3):
    """Build a network whose backbones have the dimensions of a config's, and random weights."""
    resize_config = ResizeConfig(448, 1.0, 448, 50.0, 2048, 64, patch_fraction=1.0)
    if config_name == "deep":
        transformer = dinov2.VisionTransformer(dinov2.ViTConfig(384, 1, 6, 14, 518))
        parts = transformer, convnet.PixelStem(), HEAD_CONFIGS["wide"]
    else:
        normalization = convnet._Normalization((0, 0, 0), (1, 1, 1))
        timm_config = convnet.TimmConfig("mobilenetv4_conv_small", normalization)
        parts = None, convnet.TimmConvNet(timm_config), HEAD_CONFIGS["slim"]
    return Network(*parts, resize_config, class_count, passes=1)


@pytest.mark.parametrize("config_name", ["deep", "fast"])
def test_packaged_weights_initialize_every_class_agnostic_convolution(config_name):
    network = build_network(config_name)
    layers = [layer for layer in network.modules() if isinstance(layer, torch.nn.Conv2d)]
    initial_weights = {layer: layer.weight.clone() for layer in layers}
    path = pretrained_heads.locate_weights(load_config(config_name, DIGEST_SETTINGS))
    pretrained_heads.load_weights(network, path)
    changed = {layer for layer in layers if not layer.weight.equal(initial_weights[layer])}
    head_layers = {layer for head in network.list_heads() for layer in head.modules()}
    assert changed == head_layers.intersection(layers).difference(network.list_class_layers())


@pytest.mark.parametrize(
    "setting",
    [
        "training.pretrained=false",
        "features.dino.digest=other",
        "features.dino.layers=8",
        "ranker.head=slim",
    ],
)
def test_other_inputs_or_heads_have_no_pretrained_weights(setting):
    assert pretrained_heads.locate_weights(load_config("deep", [*DIGEST_SETTINGS, setting])) is None


def test_saved_weights_load_into_a_network_with_other_classes(tmp_path, monkeypatch):
    monkeypatch.setattr(pretrained_heads, "_WEIGHTS_DIRECTORY", tmp_path)
    source, target = build_network("deep", 1), build_network("deep", 5)
    path = pretrained_heads.save_weights(source, load_config("deep", DIGEST_SETTINGS))
    pretrained_heads.load_weights(target, path)
    expected = source.roi_head.roi_embedding[0].weight.half().float()
    assert target.roi_head.roi_embedding[0].weight.equal(expected)
