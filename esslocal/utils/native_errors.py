"""One-line messages for the exceptions of native libraries, such as PyTorch and ONNX Runtime."""

import re

_GPU_FAILURE_PATTERN = re.compile(
    r"(CUDA|HIP|MPS backend)( error:| failure \d+:)? out of memory"
    r"|(CU|HIP)[A-Z]+_STATUS_\w*(?<!HOST_)ALLOC(ATION)?_FAILED"
    r"|^Invalid buffer size: "  # A tensor exceeds the maximum size of a Metal buffer.
)
_HOST_FAILURE_PATTERN = re.compile(
    r"DefaultCPUAllocator: |HOST_ALLOCATION_FAILED|Cannot allocate memory"  # PyTorch
    r"|Failed to allocate (memory|\d+ bytes)"  # ONNX Runtime and OpenCV
    r"|std::bad_alloc|bad allocation"  # The C++ runtimes
)


def describe_out_of_memory(error: BaseException) -> str | None:
    """Return a one-line message if `error` is a failed allocation, and None otherwise.

    The exception's text is matched because PyTorch raises a plain `RuntimeError` for the CPU and
    for MPS. The text also survives the transfer from a worker process.
    """
    if _GPU_FAILURE_PATTERN.search(str(error)):
        return (
            "out of GPU memory; stop other programs on the GPU, or try fewer --jobs or --device cpu"
        )
    if isinstance(error, MemoryError) or _HOST_FAILURE_PATTERN.search(str(error)):
        return "out of memory; try fewer --jobs or a smaller input"
    return None


def summarize_error(error: BaseException) -> str:
    """Return the first sentence of the message of `error`, or its type's name if it has none."""
    return re.split(r"\n|\. ", str(error).strip())[0].rstrip(". ") or type(error).__name__
