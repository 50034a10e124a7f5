"""Device selection, on simulated GPUs."""

from unittest.mock import Mock

import pytest

from esslocal.backbones import devices
from esslocal.utils.errors import InputError
from tests.backbones.gpus import OLD_DRIVER_ERROR, UNSUPPORTED_ARCHITECTURE_ERROR, simulate_gpus

torch = pytest.importorskip("torch", reason="needs the deep extra")


@pytest.mark.parametrize(
    ("cuda_errors", "has_mps", "expected"),
    [
        ([], False, "cpu"),
        ([None], False, "cuda"),
        ([UNSUPPORTED_ARCHITECTURE_ERROR, None], False, "cuda:1"),
        ([], True, "mps"),
    ],
)
def test_auto_selects_the_first_usable_gpu(monkeypatch, cuda_errors, has_mps, expected):
    simulate_gpus(monkeypatch, *cuda_errors, has_mps=has_mps)
    monkeypatch.setattr(devices, "log", log := Mock())
    assert devices.resolve_device("auto") == devices.resolve_device(expected)
    assert str(devices.resolve_device(expected)) == expected
    log.warning.assert_not_called()


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        (OLD_DRIVER_ERROR, r"is too old \(found version 11040\)\); install a PyTorch"),
        (UNSUPPORTED_ARCHITECTURE_ERROR, r"on the device\); install a PyTorch"),
        ("CUDA error: out of memory", "stop other programs"),
    ],
)
def test_an_unusable_gpu_is_skipped_or_reported(monkeypatch, recwarn, message, expected):
    simulate_gpus(monkeypatch, message)
    monkeypatch.setattr(devices, "log", log := Mock())
    assert [devices.resolve_device("auto").type for _ in range(2)] == ["cpu", "cpu"]
    log.warning.assert_called_once()
    for name in ("cuda", "cuda:0"):
        with pytest.raises(InputError, match=f"'{name}'.*{expected}.*--device cpu$"):
            devices.resolve_device(name)
    assert not recwarn


@pytest.mark.skipif(torch.accelerator.is_available(), reason="needs a machine without a GPU")
def test_a_counted_gpu_that_cannot_be_initialized_is_reported(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.raises(InputError, match="cannot use device 'cuda'"):
        devices.resolve_device("cuda")


def test_an_absent_mps_device_is_reported(monkeypatch):
    simulate_gpus(monkeypatch, None)
    with pytest.raises(InputError, match="no device 'mps' here; choose auto, cpu, cuda, cuda:0"):
        devices.resolve_device("mps")


def test_mps_uses_float32_whatever_the_cpu_supports(monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    assert devices.has_bfloat16(torch.device("cpu"))
    assert not devices.has_bfloat16(torch.device("mps"))


def test_seeding_is_undone_on_exit():
    device, state = torch.device("cpu"), torch.get_rng_state()
    with devices.preserve_generators(device):
        devices.seed_generators(device, 3)
        assert torch.initial_seed() == 3
    assert torch.equal(torch.get_rng_state(), state)
