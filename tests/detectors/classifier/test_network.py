import json

import numpy as np
import pytest
from PIL import Image

import esslocal
from esslocal.utils.errors import InputError
from tests.commands import parse_metrics, run_cli
from tests.search.naive import all_boxes

torch = pytest.importorskip("torch")
timm = pytest.importorskip("timm")
nn = torch.nn

TEST_IMAGE = np.kron(
    np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8), np.ones((32, 32, 1), np.uint8)
)
TINY_RESNET = {"channels": (8, 8, 16, 16), "layers": (1, 1, 1, 1), "num_classes": 3}


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def build_timm_resnet():
    network = timm.create_model("resnet18", **TINY_RESNET)
    return network, network.forward_features, network.forward_head


def build_torchvision_densenet():
    """DenseNet applies its last ReLU and its pooling as functions, which module hooks miss."""
    network = pytest.importorskip("torchvision").models.DenseNet(4, (1,) * 4, 8, num_classes=3)
    return (
        network,
        lambda pixels: network.features(pixels).relu(),
        lambda features: network.classifier(features.mean((2, 3))),
    )


def build_huggingface_resnet():
    transformers = pytest.importorskip("transformers")
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 8, 16, 16], depths=[1] * 4, num_labels=3
    )
    network = transformers.ResNetForImageClassification(config)
    return (
        network,
        lambda pixels: network.resnet(pixels).last_hidden_state,
        lambda features: network.classifier(network.resnet.pooler(features)),
    )


def build_timm_swin():
    """Swin has its channels last, and accepts only square images of its training size."""
    network = timm.create_model(
        "swin_tiny_patch4_window7_224", embed_dim=6, depths=(1,) * 4, num_heads=(1,) * 4
    )
    network.reset_classifier(3)
    return (
        network,
        lambda pixels: network.forward_features(pixels).permute(0, 3, 1, 2),
        lambda features: network.forward_head(features.permute(0, 2, 3, 1)),
    )


@pytest.mark.parametrize(
    "build_network",
    [build_timm_resnet, build_torchvision_densenet, build_huggingface_resnet, build_timm_swin],
)
@pytest.mark.parametrize(("offset", "multi_label"), [(0, True), (0.4, False)])
def test_the_box_maximizes_the_head_over_all_subwindows(build_network, offset, multi_label):
    """Run the network's own head on its feature map with zeros outside each subwindow."""
    network, compute_features, compute_logits = build_network()
    model = esslocal.from_classifier(network, offset=offset, multi_label=multi_label)
    detections = model.localize(TEST_IMAGE, -np.inf)
    assert network.training
    pixels = torch.from_numpy(model.detector.preprocessing.prepare_pixels(TEST_IMAGE))
    network.eval()
    with torch.no_grad():
        features = compute_features(pixels.permute(2, 0, 1)[None])
        rows, columns = features.shape[2:]
        windows = all_boxes(columns, rows)
        masks = torch.zeros(len(windows), 1, rows, columns)
        for mask, (left, top, right, bottom) in zip(masks, windows, strict=True):
            mask[:, top:bottom, left:right] = 1
        logits = (compute_logits(features * masks) - compute_logits(0 * features)).numpy()
    if not multi_label:
        logits -= logits.mean(1, keepdims=True)
    areas = masks.sum((1, 2, 3)).numpy()
    qualities = logits - offset * np.outer(areas, logits[areas == 1].max(0).clip(0))
    assert len(detections)
    for class_index, label in enumerate(model.classes):
        boxes = detections.boxes[detections.labels == label]
        assert bool(len(boxes)) == (qualities[:, class_index].max() > 0)
        if len(boxes):
            window = tuple(
                np.rint(boxes[0] * [columns / 256, rows / 192, columns / 256, rows / 192])
            )
            assert qualities[windows.index(window), class_index] == pytest.approx(
                qualities[:, class_index].max(), rel=1e-4
            )


def build_sequential(*head):
    return nn.Sequential(nn.Conv2d(3, 4, 16, 16), nn.ReLU(), *head)


GLOBAL_POOLING = nn.AdaptiveAvgPool2d(1)


@pytest.mark.parametrize(
    "head",
    [
        (GLOBAL_POOLING, nn.Flatten(), nn.Dropout(), nn.Linear(4, 2), nn.Softmax(1)),
        (GLOBAL_POOLING, nn.Conv2d(4, 2, 1)),
        (nn.Conv2d(4, 2, 1), GLOBAL_POOLING, nn.Flatten()),
        (nn.Flatten(2), nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(4, 2)),
    ],
)
def test_equivalent_heads_score_the_best_box_with_the_class_probability(head):
    network = build_sequential(*head).eval()
    detections = esslocal.from_classifier(network, ["a", "b"]).localize(TEST_IMAGE)
    output = network(torch.from_numpy(TEST_IMAGE).permute(2, 0, 1)[None] / 255).flatten()
    probabilities = output if isinstance(head[-1], nn.Softmax) else output.softmax(0)
    best = next(iter(detections))
    assert best.score == pytest.approx(probabilities["ab".index(best.label)].item(), rel=1e-4)


@pytest.mark.parametrize(
    ("head", "reason"),
    [
        (
            (GLOBAL_POOLING, nn.Flatten(), nn.LayerNorm(4), nn.Linear(4, 2)),
            "applies layer_norm between",
        ),
        ((nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(4, 2)), "no global average pooling"),
        ((nn.AdaptiveAvgPool2d(3), nn.Flatten(), nn.Linear(36, 2)), "no global average pooling"),
        ((GLOBAL_POOLING, nn.Flatten(), nn.Linear(4, 2), nn.Tanh()), "output is not that of"),
        ((nn.Flatten(), nn.Linear(5, 2)), "fails on an input of shape"),
    ],
)
def test_another_head_is_refused_with_the_reason(head, reason):
    with pytest.raises(InputError, match=reason):
        esslocal.from_classifier(build_sequential(*head))


def test_a_network_in_a_directory_is_saved_by_reference_and_runs_from_the_command(tmp_path):
    network = build_timm_resnet()[0]
    pytest.importorskip("safetensors.torch").save_model(network, tmp_path / "model.safetensors")
    config = {"architecture": "resnet18", "model_args": TINY_RESNET, "pretrained_cfg": {}}
    labels = {"num_classes": 3, "label_names": ["tabby, tabby cat", "pug", "ox"]}
    (tmp_path / "config.json").write_text(json.dumps(config | labels))
    Image.fromarray(TEST_IMAGE).save(image_path := tmp_path / "image.png")

    model = esslocal.from_classifier(tmp_path, ["Tabby cat", "ox"])
    expected = list(model.localize(TEST_IMAGE))
    assert expected
    model.save(tmp_path / "model.npz")
    assert list(esslocal.load_model(tmp_path / "model.npz").localize(TEST_IMAGE)) == expected
    command = "localize", "--classifier", tmp_path, image_path, "--format=json", "--jobs=1"
    rows = parse_metrics(run_cli(*command, "--classes", "Tabby cat,ox"))
    assert [(row["class"], tuple(row["box"])) for row in rows] == [
        (detection.label, detection.box) for detection in expected
    ]
    assert "'tabby cat'" in run_cli(*command, "--classes", "cat", status=1).stderr
    with pytest.raises(InputError, match="stores no code"):
        esslocal.from_classifier(network).save(tmp_path / "module.npz")
