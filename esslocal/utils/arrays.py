"""Conversion of array-likes and PyTorch tensors to NumPy, without importing PyTorch."""

import sys
from typing import Any

import numpy as np

from esslocal.utils.types import Array


def to_numpy(values: Any) -> Array:
    """Convert `values` like `numpy.asanyarray`, but also accept tensors and sequences of them.

    A tensor may be on any device, be sparse, or require gradients. A floating-point dtype that
    NumPy lacks, such as bfloat16, becomes float32.
    """
    if isinstance(values, np.ndarray):
        return values
    torch = sys.modules.get("torch")
    if torch and isinstance(values, torch.Tensor):
        tensor = values.detach().to_dense()
        if tensor.is_floating_point() and tensor.element_size() < 4:
            tensor = tensor.float()
        return np.asarray(tensor.numpy(force=True))
    try:
        array: Array = np.asanyarray(values)
    except TypeError, RuntimeError:  # NumPy cannot convert a tensor in the sequence.
        if not (torch and isinstance(values, list | tuple)):
            raise
        return np.asarray([to_numpy(item) for item in values])
    return array
