"""The training loop: checkpoints, divergence, bfloat16 and the optimizer."""

import shutil

import numpy as np
import pytest

import esslocal
from esslocal.backbones.devices import has_bfloat16
from tests.backbones.gpus import forbid_gpu_initialization
from tests.backbones.timm_files import save_timm_network
from tests.commands import parse_metrics, run_pipeline

torch = pytest.importorskip("torch", reason="needs the deep extra")

from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402
from torch.utils._pytree import tree_leaves  # noqa: E402

from esslocal.detectors.neural import losses, optimizer, training  # noqa: E402

SHORT_TRAINING = "training.steps=8", "data.longest=64"


@pytest.fixture
def unverified_training(monkeypatch):
    """Write a checkpoint after every step, and accept a network that detects nothing."""
    monkeypatch.setattr(training.Trainer, "_can_detect_objects", lambda *_: True)
    monkeypatch.setattr(training, "_CHECKPOINT_INTERVAL_SECONDS", 0)


def patch_loss(monkeypatch, call_indices, transform):
    """Apply `transform` to the loss of the calls in `call_indices`. Returns a log of all calls."""
    calls, original = [], losses.compute_loss

    def compute_loss(*arguments):
        calls.append(len(calls))
        loss = original(*arguments)
        return transform(loss) if calls[-1] in call_indices else loss

    monkeypatch.setattr(losses, "compute_loss", compute_loss)
    return calls


def raise_interruption(_):
    raise esslocal.InputError("interrupted")


@pytest.mark.usefixtures("unverified_training")
@pytest.mark.parametrize("patch_count", [4, 4096])
def test_an_interrupted_run_resumes_to_the_same_model(drawn, tmp_path, monkeypatch, patch_count):
    settings = *SHORT_TRAINING, f"features.dino.patches={patch_count}"
    run_pipeline(drawn, tmp_path / "a", *settings, config="deep")
    calls = patch_loss(monkeypatch, [6], raise_interruption)
    run_pipeline(drawn, tmp_path / "b", *settings, config="deep", status=1)
    result = run_pipeline(drawn, tmp_path / "b", *settings, config="deep")
    assert "resuming at step 6" in result.stderr
    assert len(calls) == 9
    assert (tmp_path / "a/model.npz").read_bytes() == (tmp_path / "b/model.npz").read_bytes()


@pytest.mark.usefixtures("unverified_training")
def test_a_timm_network_is_fine_tuned_above_stride_4_and_stored(drawn, tmp_path):
    directory = tmp_path / "timm"
    original = save_timm_network(directory, "test_efficientnet")
    overrides = *SHORT_TRAINING, "training.steps=2", f"features.convnet.model='{directory}'"
    overrides += ("features.dino.model=''",)
    run_pipeline(drawn, tmp_path / "work", *overrides, config="fast")
    shutil.rmtree(directory)
    model = esslocal.load_model(tmp_path / "work/model.npz")
    assert model.detector.engine.network.transformer is None
    stages = model.detector.engine.network.convnet.stages
    assert torch.equal(stages.bn1.running_mean, original.bn1.running_mean)
    assert torch.equal(stages.conv_stem.weight, original.conv_stem.weight.half().float())
    assert not torch.equal(stages.blocks[-1][0].bn1.bias, original.blocks[-1][0].bn1.bias)
    assert len(model.config.features.convnet.digest) == 64


@pytest.mark.usefixtures("unverified_training")
@pytest.mark.parametrize(("nan_calls", "status"), [([2], 0), (range(2, 99), 1)])
def test_divergence_is_recovered_from_or_reported(drawn, tmp_path, monkeypatch, nan_calls, status):
    patch_loss(monkeypatch, nan_calls, lambda loss: loss * np.nan)
    stderr = run_pipeline(drawn, tmp_path, *SHORT_TRAINING, config="deep", status=status).stderr
    assert "half the learning rate" in stderr
    assert ("diverged" in stderr) == bool(status) == (not (tmp_path / "model.npz").exists())


@pytest.mark.skipif(not has_bfloat16(torch.device("cpu")), reason="emulated bfloat16 takes minutes")
def test_training_converges_in_bfloat16(drawn, tmp_path):
    result = run_pipeline(drawn, tmp_path, "training.steps=40", config="deep")
    assert parse_metrics(result)["mean"]["ap"] > 0.6
    assert "half the learning rate" not in result.stderr


@pytest.mark.usefixtures("unverified_training")
def test_the_bfloat16_loss_is_close_to_the_float32_loss(drawn, tmp_path, monkeypatch):
    values = []
    patch_loss(monkeypatch, range(99), lambda loss: values.append(loss.item()) or loss)
    for is_supported in (False, True):
        monkeypatch.setattr(
            torch.cpu, "_is_avx512_bf16_supported", lambda value=is_supported: value
        )
        work_directory = tmp_path / str(is_supported)
        run_pipeline(drawn, work_directory, *SHORT_TRAINING, "training.steps=1", config="deep")
    float32_loss, bfloat16_loss = values
    assert bfloat16_loss != float32_loss
    assert bfloat16_loss == pytest.approx(float32_loss, rel=0.1)


def test_a_network_that_detects_nothing_is_not_saved(drawn, tmp_path, monkeypatch):
    patch_loss(monkeypatch, range(99), lambda loss: 0 * loss)
    result = run_pipeline(drawn, tmp_path, *SHORT_TRAINING, config="deep", status=1)
    assert "detects none" in result.stderr
    assert not (tmp_path / "model.npz").exists()


@pytest.mark.parametrize("shape", [(8, 30), (30, 8)])
def test_orthogonalization_keeps_singular_vectors_and_equalizes_singular_values(shape):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    singular_values = left.T @ optimizer.orthogonalize_matrix(matrix) @ right.T
    assert torch.allclose(singular_values, torch.eye(8), atol=0.35)


@pytest.mark.usefixtures("unverified_training")
def test_training_on_the_cpu_does_not_initialize_a_gpu(drawn, tmp_path):
    with forbid_gpu_initialization():
        run_pipeline(drawn, tmp_path, *SHORT_TRAINING, config="deep", extra=["--device", "cpu"])
    assert (tmp_path / "model.npz").is_file()


class DtypeRecorder(TorchDispatchMode):
    """Records the dtypes of the tensors that PyTorch's operators take and return."""

    def __init__(self):
        super().__init__()
        self.dtypes = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        self.dtypes |= {leaf.dtype for leaf in tree_leaves([args, result]) if torch.is_tensor(leaf)}
        return result


@pytest.mark.usefixtures("unverified_training")
def test_no_tensor_is_float64_which_mps_lacks(drawn, tmp_path):
    with DtypeRecorder() as recorder:
        run_pipeline(drawn, tmp_path, *SHORT_TRAINING, config="deep")
    assert torch.float32 in recorder.dtypes
    assert torch.float64 not in recorder.dtypes
