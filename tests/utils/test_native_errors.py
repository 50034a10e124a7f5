"""Allocation failures in native libraries give one line, also from worker processes."""

from functools import partial
from unittest.mock import Mock

import pytest

from esslocal.pipeline.workers import Workers
from esslocal.utils.native_errors import describe_out_of_memory
from tests.commands import run_cli


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (MemoryError(), "out of memory"),
        (RuntimeError("DefaultCPUAllocator: not enough memory: you tried"), "out of memory"),
        (RuntimeError("std::bad_alloc"), "out of memory"),
        (Exception("Failed to allocate memory for requested buffer of size 9"), "out of memory"),
        (RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB"), "out of GPU memory"),
        (RuntimeError("CUDA error: out of memory\nCUDA kernel errors"), "out of GPU memory"),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling"), "out of GPU memory"),
        (RuntimeError("MPS backend out of memory (MPS allocated: 8 GB)"), "out of GPU memory"),
    ],
)
def test_a_command_reports_an_allocation_failure_in_one_line(
    monkeypatch, tmp_path, error, expected
):
    monkeypatch.setattr("esslocal.cli.check.check.callback", Mock(side_effect=error))
    (line,) = run_cli("check", tmp_path, status=1).output.splitlines()
    assert line.startswith(f"Error: {expected}; ")


def test_other_errors_are_not_hidden(monkeypatch, tmp_path):
    error = RuntimeError("shape mismatch")
    monkeypatch.setattr("esslocal.cli.check.check.callback", Mock(side_effect=error))
    with pytest.raises(RuntimeError, match="shape mismatch"):
        run_cli("check", tmp_path)


def test_a_pytorch_allocation_failure_in_a_worker_is_recognized():
    torch = pytest.importorskip("torch", reason="needs the deep extra")
    with pytest.raises(RuntimeError) as raised:
        Workers(2).run_tasks("allocating", [partial(torch.empty, 2**58)] * 2)
    assert describe_out_of_memory(raised.value).startswith("out of memory; ")
