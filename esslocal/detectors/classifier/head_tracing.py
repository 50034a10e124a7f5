"""Finds the feature map and the linear head of any PyTorch classifier, by tracing its operations.

A network that ends in global average pooling and a linear layer has the logits
W · mean(F) + b = mean(W · F) + b, so each logit is a sum over the class activation map W · F.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from esslocal.utils.arrays import to_numpy
from esslocal.utils.errors import InputError
from esslocal.utils.types import Array

_POOLING_OPERATIONS = {"mean", "avg_pool2d", "adaptive_avg_pool1d", "adaptive_avg_pool2d"}
_SHAPE_OPERATIONS = {
    *("__get__", "__getitem__", "contiguous", "dim", "dropout", "flatten", "permute"),
    *("reshape", "size", "squeeze", "transpose", "view"),
}
"""Operations that an error message does not list as the cause of a mismatch."""


class UnsupportedNetworkError(InputError):
    """A network's logits are not a sum over its feature map."""

    def __init__(self, reason: str) -> None:
        super().__init__(
            f"cannot localize with this network: {reason}. It must end in global average pooling "
            "and one linear layer, as a ResNet does; otherwise give from_classifier a function "
            "that returns score maps"
        )


class HeadTrace(NamedTuple):
    """The input, weights and output of a network's head for one image."""

    features: Array
    """(rows, columns, channels): the input of the global average pooling."""
    weights: Array
    """(outputs, channels): those of the linear layer."""
    logits: Array
    """(outputs,)"""
    ends_in_sigmoid: bool


class _LinearCall(NamedTuple):
    """One call of a linear layer or a convolution."""

    input: torch.Tensor
    weight: torch.Tensor | None
    logits: torch.Tensor
    pooling: tuple[torch.Tensor, torch.Tensor] | None
    """The input and output of the last average pooling before the call."""
    operations: list[str]
    """The names of the operations since that pooling."""


class _OperationRecorder(TorchFunctionMode):  # type: ignore[misc]
    """Records the last linear layer, the last pooling before it, and the operations in between."""

    def __init__(self) -> None:
        super().__init__()
        self.pooling: tuple[torch.Tensor, torch.Tensor] | None = None
        self.operations_since_pooling: list[str] = []
        self.head: _LinearCall | None = None

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        output, name = function(*args, **(kwargs or {})), getattr(function, "__name__", "")
        if name in _POOLING_OPERATIONS | {"linear", "conv2d"}:
            arguments = dict(zip(("input", "weight"), args, strict=False)) | (kwargs or {})
            if name in _POOLING_OPERATIONS:
                self.pooling, self.operations_since_pooling = (arguments["input"], output), []
                return output
            # A vector is copied, in case an in-place operation follows.
            logits = output.clone() if output.numel() in output.shape else output
            operations = list(self.operations_since_pooling)
            self.head = _LinearCall(
                arguments["input"], arguments["weight"], logits, self.pooling, operations
            )
        if name not in _SHAPE_OPERATIONS:
            self.operations_since_pooling.append(name)
        return output


def trace_head(network: torch.nn.Module, pixels: Array) -> HeadTrace:
    """Run `network` on normalized (height, width, channels) `pixels`, and verify its structure.

    Raises `UnsupportedNetworkError` unless the output is a linear layer on the mean of a feature
    map, optionally followed by a softmax, a log-softmax or a sigmoid.
    """
    parameter = next(network.parameters(), torch.zeros(()))
    batch = torch.from_numpy(pixels).permute(2, 0, 1)[None].contiguous().to(parameter)
    with _use_eval_mode(network), torch.no_grad(), _OperationRecorder() as recorder:
        output = network(batch)
    output = _get_first_output(output)
    head = recorder.head
    if recorder.pooling and _is_output(recorder.pooling[1].flatten(), output):
        # As in SqueezeNet, the pooled map has a channel per class, so the head is the identity.
        pooled = recorder.pooling[1].flatten()
        head = _LinearCall(pooled, None, pooled, recorder.pooling, [])
    if not head:
        raise UnsupportedNetworkError("it calls no linear layer, or is compiled by TorchScript")
    cells, logits = _get_pooled_cells(head), head.logits.flatten()
    if not _is_output(logits, output):
        raise UnsupportedNetworkError("its output is not that of its last linear layer")
    if cells.ndim == 2:
        cells = cells.unflatten(0, _infer_grid_shape(len(cells), *pixels.shape[:2]))
    weights = torch.eye(len(logits)) if head.weight is None else head.weight.flatten(1)
    ends_in_sigmoid = _is_close(logits.sigmoid(), output)
    return HeadTrace(to_numpy(cells), to_numpy(weights), to_numpy(logits), ends_in_sigmoid)


def _get_pooled_cells(head: _LinearCall) -> torch.Tensor:
    """Return the feature map or tokens, channels last, whose mean is the input of `head`."""
    features, pooled = head.pooling or (head.input, head.input)
    is_global = features.ndim in (3, 4) and pooled.numel() in features.shape[1:]
    if not (head.pooling and is_global):
        raise UnsupportedNetworkError("no global average pooling precedes its last linear layer")
    if not head.logits.isfinite().all():
        raise InputError("the network's logits are not finite; check its weights, mean and std")
    for channel_axis in (1, -1):
        cells = features.movedim(channel_axis, -1)[0]
        if _is_close(cells.flatten(0, -2).mean(0), head.input):
            return cells
    operations = ", ".join(list(dict.fromkeys(head.operations))[:5]) or "another operation"
    raise UnsupportedNetworkError(
        f"it applies {operations} between its pooling and its last linear layer"
    )


@contextmanager
def _use_eval_mode(network: torch.nn.Module) -> Iterator[None]:
    """Switch off dropout and batch statistics, and restore each module's mode on exit."""
    modes = [(module, module.training) for module in network.modules()]
    network.eval()
    try:
        yield
    finally:
        for module, mode in modes:
            module.training = mode


def _get_first_output(output: Any) -> Any:
    if isinstance(output, Mapping):
        return output.get("logits", next(iter(output.values())))
    return output[0] if isinstance(output, tuple | list) else output


def _is_output(logits: torch.Tensor, output: Any) -> bool:
    variants = logits, logits.softmax(0), logits.log_softmax(0), logits.sigmoid()
    return any(_is_close(variant, output) for variant in variants)


def _is_close(expected: torch.Tensor, actual: Any) -> bool:
    """Return whether `actual` has the values of the vector `expected`, up to rounding."""
    if not (isinstance(actual, torch.Tensor) and actual.numel() == expected.numel()):
        return False
    tolerance = max(1e-4, 4 * torch.finfo(expected.dtype).eps)
    return bool((actual.flatten() - expected).abs().max() <= tolerance * expected.abs().max())


def _infer_grid_shape(token_count: int, height: int, width: int) -> tuple[int, int]:
    """Return the rows and columns of `token_count` square patches that tile the image."""
    rows = max(1, round(math.sqrt(token_count * height / width)))
    if token_count % rows or abs(token_count / rows - rows * width / height) >= 1:
        raise UnsupportedNetworkError(f"its {token_count} pooled tokens do not form a grid")
    return rows, token_count // rows
