"""PyTorch device selection and seeding. Importing this module does not import torch."""

import functools
import warnings
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from esslocal.utils.errors import InputError, log
from esslocal.utils.native_errors import describe_out_of_memory, summarize_error

if TYPE_CHECKING:
    import torch


def resolve_device(name: str) -> torch.device:
    """Convert `auto`, `cpu`, `cuda`, `cuda:N` or `mps` to a device that can run a kernel.

    `auto` is the first usable GPU, or else the CPU. Raises an `InputError` if `name` is a GPU that
    is absent or unusable. `cpu` queries no GPU.
    """
    import torch

    # Autograd counts the GPUs even for a CPU graph, and warns if their driver is too old.
    warnings.filterwarnings("ignore", "CUDA initialization", UserWarning)
    if name == "cpu":
        return torch.device(name)
    gpu_names = _list_gpu_names()
    if name == "auto":
        return torch.device(_select_device_name(gpu_names))
    if name not in gpu_names:
        choices = ", ".join(["cpu", *gpu_names])
        raise InputError(f"PyTorch has no device {name!r} here; choose auto, {choices}")
    if problem := _diagnose_gpu(name):
        raise InputError(f"{problem}, or choose --device cpu")
    return torch.device(name)


def _list_gpu_names() -> tuple[str, ...]:
    """List the GPUs that are present. CUDA's count, from NVML, includes unusable ones."""
    import torch

    cuda_names = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    mps_names = ["mps"] if torch.backends.mps.is_available() else []
    return *["cuda"] * bool(cuda_names), *cuda_names, *mps_names


@functools.cache
def _select_device_name(gpu_names: tuple[str, ...]) -> str:
    """Return the first usable of `gpu_names`, or `cpu` with one warning per process."""
    problems = []
    for name in gpu_names:
        if not (problem := _diagnose_gpu(name)):
            return name
        problems.append(problem)
    if problems:
        log.warning("using the CPU: %s", problems[0])
    return "cpu"


def _diagnose_gpu(name: str) -> str | None:
    """Return why the GPU `name` is unusable and what to do, or None if it is usable.

    `torch.cuda.is_available()` is true for an architecture that PyTorch has no kernels for.
    """
    try:
        with warnings.catch_warnings(action="ignore"):  # They repeat the error in many lines.
            _run_test_kernels(name)
    except Exception as error:  # PyTorch's initialization errors share no other base class.
        advice = "install a PyTorch build that matches the GPU and its driver"
        if describe_out_of_memory(error):
            advice = "stop other programs on the GPU"
        return f"PyTorch cannot use device {name!r} ({summarize_error(error)}); {advice}"
    return None


def _run_test_kernels(name: str) -> None:
    """Run PyTorch's own kernels and a BLAS kernel on the device `name`, and wait for them."""
    import torch

    matrix = torch.ones(2, 2, device=name)
    (matrix @ matrix).sum().item()


def has_bfloat16(device: torch.device) -> bool:
    """Return whether `device` supports bfloat16 natively.

    Emulated bfloat16 is three times slower than float32. PyTorch cannot tell whether an Apple GPU
    emulates it, so `mps` uses float32.
    """
    import torch

    if device.type == "cuda":
        with torch.cuda.device(device):
            return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return device.type == "cpu" and bool(torch.cpu._is_avx512_bf16_supported())


def preserve_generators(device: torch.device) -> AbstractContextManager[None]:
    """Return a context that restores the random generators of the CPU and of `device` on exit."""
    import torch

    gpus = [] if device.type == "cpu" else [device]
    context: AbstractContextManager[None] = torch.random.fork_rng(gpus, device_type=device.type)
    return context


def seed_generators(device: torch.device, seed: int) -> None:
    """Seed the generators of the CPU and of `device`. `torch.manual_seed` would seed every GPU."""
    import torch

    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(seed)
    elif device.type == "mps":
        torch.mps.manual_seed(seed)
