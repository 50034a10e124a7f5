"""Simulated GPUs, for tests on a machine that has none."""

import functools
import warnings
from contextlib import contextmanager
from unittest.mock import Mock

import pytest

from esslocal.backbones import devices

OLD_DRIVER_ERROR = (
    "The NVIDIA driver on your system is too old (found version 11040). Please update your driver."
)
UNSUPPORTED_ARCHITECTURE_ERROR = (
    "CUDA error: no kernel image is available for execution on the device\nSearch for the error."
)


def simulate_gpus(monkeypatch, *cuda_errors, has_mps=False):
    """Simulate a CUDA GPU for each of `cuda_errors`: the message of its failure, or None."""
    torch = pytest.importorskip("torch", reason="needs the deep extra")

    def run_test_kernels(name):
        device = torch.device(name)
        if device.type == "cuda" and (message := cuda_errors[device.index or 0]):
            warnings.warn("Found GPU0 with an unsupported compute capability", stacklevel=1)
            raise RuntimeError(message)

    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(cuda_errors))
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: has_mps)
    monkeypatch.setattr(devices, "_run_test_kernels", run_test_kernels)
    select_device_name = functools.cache(devices._select_device_name.__wrapped__)
    monkeypatch.setattr(devices, "_select_device_name", select_device_name)


@contextmanager
def forbid_gpu_initialization():
    """Simulate a GPU that PyTorch reports as available, and fail if the block initializes it."""
    torch = pytest.importorskip("torch", reason="needs the deep extra")
    initialize_gpu = Mock(side_effect=RuntimeError(UNSUPPORTED_ARCHITECTURE_ERROR))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "device_count", lambda: 1)
        patch.setattr(torch.cuda, "is_available", lambda: True)
        patch.setattr(torch.cuda, "_lazy_init", initialize_gpu)
        patch.setattr(torch.accelerator, "current_stream", initialize_gpu)
        yield
    initialize_gpu.assert_not_called()
