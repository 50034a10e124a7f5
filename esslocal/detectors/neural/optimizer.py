"""The optimizer: Muon for the heads' hidden weight matrices, and AdamW for all other parameters."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from esslocal.backbones.convnet import TimmConvNet
from esslocal.detectors.neural.heads import OutputConv
from esslocal.detectors.neural.network import Network

_TRANSFORMER_LEARNING_RATE = 2e-4
"""The last block's learning rate. Higher values lose more of the pretrained features."""
_LAYER_DECAY = 0.85
"""Each block's learning rate as a fraction of the next block's."""
_CONVNET_LEARNING_RATE = 6e-4
"""For a pretrained convolutional network. Higher values lose more of its features."""
_MUON_LEARNING_RATE = 3e-3
_HEAD_ADAMW_LEARNING_RATE = 2e-3
_WARMUP_FRACTION = 0.08
"""The fraction of training over which the learning rates rise linearly from 0."""
_DECAY_FRACTION = 0.7
"""The final fraction of training over which they fall linearly to 1% of their peak."""
_MAX_GRAD_NORM = 5.0


class Muon(torch.optim.Optimizer):
    """Muon (Jordan et al., 2024): Nesterov momentum, with each matrix's update orthogonalized.

    All singular directions then learn at one rate, so randomly initialized heads need far fewer
    steps. `torch.optim.Muon` cannot be used: it rejects 4-D convolution weights, and it always
    computes in bfloat16, which is slow on CPUs that emulate it.
    """

    def __init__(self, parameters: Iterable[nn.Parameter], learning_rate: float) -> None:
        super().__init__(parameters, {"lr": learning_rate})

    def step(self, dtype: torch.dtype) -> None:
        """Update the parameters from their gradients, orthogonalizing in `dtype`."""
        (group,) = self.param_groups
        with torch.no_grad():
            for parameter in group["params"]:
                state, gradient = self.state[parameter], parameter.grad
                if not state:
                    state["momentum"] = torch.zeros_like(parameter)
                update = gradient.lerp(state["momentum"].lerp_(gradient, 0.1), 0.9).flatten(1)
                # This factor matches the RMS of an AdamW update.
                step_size = group["lr"] * 0.2 * max(update.shape) ** 0.5
                update = orthogonalize_matrix(update.to(dtype))
                parameter.sub_(update.view(parameter.shape), alpha=step_size)


def orthogonalize_matrix(matrix: Tensor) -> Tensor:
    """Bring the singular values of `matrix` close to 1 by five Newton–Schulz iterations."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalize_matrix(matrix.T).T.contiguous()
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(5):
        gram = matrix @ matrix.T
        polynomial = torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        matrix = torch.addmm(matrix, polynomial, matrix, beta=3.4445)
    return matrix


class _EagerAdamW(torch.optim.AdamW):
    """AdamW without the check for graph capture, which initializes a GPU even for CPU tensors."""

    def _accelerator_graph_capture_health_check(self) -> None:
        pass


class NetworkOptimizer:
    """Trains the heads of `network`, and fine-tunes its backbones.

    Of the transformer, only the attention of the last `tuned_layers` blocks is trained.
    """

    def __init__(self, network: Network, tuned_layers: int) -> None:
        self.network = network
        blocks = list(network.transformer.blocks) if network.transformer else []
        groups = [
            {
                "params": [*block.get_tunable_layers().requires_grad_().parameters()],
                "lr": _TRANSFORMER_LEARNING_RATE * _LAYER_DECAY**depth,
            }
            for depth, block in enumerate(blocks[::-1][:tuned_layers])
        ]
        if isinstance(network.convnet, TimmConvNet):
            tuned = [tensor for tensor in network.convnet.parameters() if tensor.requires_grad]
            groups.append({"params": tuned, "lr": _CONVNET_LEARNING_RATE})
        heads = nn.ModuleList(network.list_heads())
        matrices = [layer.weight for layer in heads.modules() if _has_hidden_matrix(layer)]
        self._muon_parameters = set(matrices)
        others = [tensor for tensor in heads.parameters() if tensor not in self._muon_parameters]
        groups.append({"params": others, "lr": _HEAD_ADAMW_LEARNING_RATE, "weight_decay": 0.05})
        self._adamw = _EagerAdamW(groups, betas=(0.9, 0.98), weight_decay=0, fused=True)
        self._muon = Muon(matrices, _MUON_LEARNING_RATE)
        self._groups = [*self._adamw.param_groups, *self._muon.param_groups]
        self._peak_learning_rates = [group["lr"] for group in self._groups]
        self._parameters = {
            name: tensor for name, tensor in network.named_parameters() if tensor.requires_grad
        }

    def step(self, loss: Tensor, progress: float, learning_rate_scale: float) -> bool:
        """Take one step on `loss` at the fraction `progress` of the schedule.

        Returns False, without updating the weights, if the gradient is not finite.
        """
        parameters = list(self._parameters.values())
        for parameter in parameters:
            parameter.grad = None
        loss.backward()
        if not nn.utils.clip_grad_norm_(parameters, _MAX_GRAD_NORM).isfinite():
            return False
        schedule = min(progress / _WARMUP_FRACTION, 1, (1 - progress) / _DECAY_FRACTION + 0.01)
        for group, learning_rate in zip(self._groups, self._peak_learning_rates, strict=True):
            group["lr"] = learning_rate * (learning_rate_scale * schedule)
        self._adamw.step()
        self._muon.step(self.network.dtype)
        return True

    def state_dict(self) -> dict[str, Tensor]:
        """Return the state of both optimizers, under the keys `PARAMETER_NAME.FIELD`."""
        return {
            f"{name}.{field}": tensor
            for name, parameter in self._parameters.items()
            for field, tensor in self._get_state(parameter).items()
        }

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Restore the result of `state_dict`."""
        for key, tensor in state.items():
            name, _, field = key.rpartition(".")
            parameter = self._parameters[name]
            # Fused AdamW needs each moment in the memory format of its parameter.
            buffer = torch.empty_like(parameter) if tensor.ndim else parameter.new_empty(())
            self._get_state(parameter)[field] = buffer.copy_(tensor)

    def _get_state(self, parameter: nn.Parameter) -> dict[str, Tensor]:
        optimizer = self._muon if parameter in self._muon_parameters else self._adamw
        state: dict[str, Tensor] = optimizer.state[parameter]
        return state


def _has_hidden_matrix(layer: nn.Module) -> bool:
    is_hidden = isinstance(layer, nn.Conv2d | nn.Linear) and not isinstance(layer, OutputConv)
    return is_hidden and min(layer.weight.flatten(1).shape) >= 32
