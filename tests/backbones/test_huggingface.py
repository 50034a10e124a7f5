import hashlib
import json
import sys
from pathlib import Path

import numpy as np
import pytest

import esslocal
from esslocal.backbones import devices, huggingface, pretrained
from tests.backbones.gpus import simulate_gpus
from tests.commands import BACKBONE_PATH, parse_metrics, run_cli, run_pipeline


@pytest.fixture
def backbone_devices(monkeypatch):
    """The device of each call for a backbone, on a simulated machine with one GPU.

    The backbone itself always runs on the CPU.
    """
    pytest.importorskip("transformers", reason="needs the deep extra")
    requested_devices, load_backbone = [], huggingface.load_backbone

    def record_device(name, revision, digest, device):
        requested_devices.append(device)
        return load_backbone(name, revision, digest, "cpu")

    simulate_gpus(monkeypatch, None)
    monkeypatch.setattr(huggingface, "load_backbone", record_device)
    return requested_devices


@pytest.mark.parametrize(("device", "store"), [("cpu", "true"), ("cuda:0", "false")])
def test_deep_pooled_uses_the_requested_device(drawn, tmp_path, backbone_devices, device, store):
    def assert_device_was_used():
        assert set(backbone_devices) == {device}
        backbone_devices.clear()

    settings = [f"features.dino.model='{BACKBONE_PATH}'", f"features.dino.store={store}"]
    settings += ["features.dino.dimensions=8", "data.longest=77", "data.mirror=false"]
    run_pipeline(drawn, tmp_path, *settings, config="deep-pooled", extra=["--device", device])
    assert_device_was_used()
    model_path, image_path = tmp_path / "model.npz", drawn / "JPEGImages/000000.jpg"
    run_cli("localize", "--model", model_path, image_path, "--device", device, "--jobs", 1)
    assert_device_was_used()
    model = esslocal.load_model(model_path, device)
    model.localize(image_path)
    model.evidence(image_path, "board")
    assert_device_was_used()
    with pytest.raises(esslocal.InputError, match="no device 'cuda:1'"):
        esslocal.load_model(model_path, "cuda:1")


def test_backbone_stays_on_the_cpu_when_a_gpu_exists(monkeypatch):
    pytest.importorskip("transformers", reason="needs the deep extra")
    simulate_gpus(monkeypatch, None)
    assert devices.resolve_device("auto").type == "cuda"
    backbone = huggingface.Backbone(str(BACKBONE_PATH), "", "", "cpu")
    assert backbone.network.device.type == "cpu"
    assert backbone.encode_image(np.zeros((14, 21, 3), np.uint8)).shape == (2, 3, 16)
    with pytest.raises(esslocal.InputError, match="no device 'cuda:1'"):
        huggingface.Backbone(str(BACKBONE_PATH), "", "", "cuda:1")


def test_without_the_extra_the_message_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(esslocal.InputError, match=r"pip install.*\[deep\]"):
        huggingface.Backbone("facebook/dinov2-small", "", "")


def test_missing_weights_are_reported(tmp_path):
    pytest.importorskip("transformers", reason="needs the deep extra")
    with pytest.raises(esslocal.InputError, match="hf download"):
        huggingface.load_backbone(str(tmp_path), "", "")


def test_weights_with_missing_layers_are_rejected(tmp_path):
    transformers = pytest.importorskip("transformers", reason="needs the deep extra")
    config = transformers.Dinov2Config(hidden_size=8, num_attention_heads=2, num_hidden_layers=1)
    transformers.Dinov2Model(config).save_pretrained(tmp_path)
    assert huggingface.Backbone(str(tmp_path), "", "").patch_size == config.patch_size
    settings = json.loads((tmp_path / "config.json").read_text())
    overrides = {"num_hidden_layers": 2, "out_features": None, "out_indices": None}
    (tmp_path / "config.json").write_text(json.dumps(settings | overrides))
    with pytest.raises(esslocal.InputError, match="not a complete"):
        huggingface.Backbone(str(tmp_path), "", "")


def test_deep_pooled_with_the_real_weights(drawn, tmp_path):
    pytest.importorskip("transformers", reason="needs the deep extra")
    assert parse_metrics(run_pipeline(drawn, tmp_path, config="deep-pooled"))["mean"]["ap"] > 0.7
    feature_config = esslocal.load_model(tmp_path / "model.npz").config.features["dino"]
    assert feature_config.digest.startswith("ae1e99fcefd534ed")  # The digest shown on the Hub.
    assert feature_config.revision == pretrained.PINNED_REVISIONS[feature_config.model]
    with pytest.raises(esslocal.InputError, match="this model needs 0123"):
        huggingface.load_backbone(feature_config.model, feature_config.revision, "0123")


def test_a_format_1_digest_is_accepted_under_either_naming_of_the_tensors():
    pytest.importorskip("transformers", reason="needs the deep extra")
    from safetensors.numpy import load_file

    directory = Path(__file__).parents[1] / "stored/format-1/backbone"
    tensors = sorted(load_file(directory / "model.safetensors").items())
    original_digest = hashlib.sha256(
        b"".join(tensor.tobytes() for _, tensor in tensors)
    ).hexdigest()
    renamed_digest = (
        esslocal.load_model(directory.with_name("deep.npz")).config.features["dino"].digest
    )
    assert original_digest != renamed_digest
    for digest in (original_digest, renamed_digest):
        assert huggingface.load_backbone(str(directory), "", digest).patch_size == 7
