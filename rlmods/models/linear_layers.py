"""Replacements for the `forward` of float32 linear layers on a CPU, and for slow activation functions."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import count
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from rlmods.kernels import matmul as kernels
from rlmods.models.patches import Forwards

if TYPE_CHECKING:
    from peft.tuners.lora import Linear as LoraLinear
    from torch.autograd.graph import Node

type _LinearLayer = nn.Linear | Conv1D

GradientBufferGetter = Callable[[Tensor], Tensor | None]
"""Called during backward with a weight. Returns its `grad` if that may be added to in place, and None if not."""
_CALLS_BEFORE_PACKING = 3  # Packing costs as much as ten decode steps, which a very short completion never recovers.


def get_no_gradient_buffer(weight: Tensor) -> None:
    return None


def build_training_forwards(
    model: nn.Module, dtype: torch.dtype, checkpointed: bool, get_gradient_buffer: GradientBufferGetter
) -> Forwards:
    """Return replacements that use the faster matmul kernel, save fewer activations, and add to `grad` in place."""

    def forward(layer: _LinearLayer, inputs: Tensor) -> Tensor:
        multiplication = None if checkpointed else _find_multiplication(inputs)
        get_weight_grad = partial(_get_weight_grad, layer, get_gradient_buffer)
        return _Linear.apply(inputs, _get_weight(layer), layer.bias, multiplication, get_weight_grad)

    forwards: Forwards = {layer: partial(forward, layer) for layer in _find_large_layers(model, dtype)}
    return forwards | _fuse_activations(model)


def build_sampling_forwards(model: nn.Module, dtype: torch.dtype) -> Forwards:
    """Return replacements that hold packed weights with any LoRA adapter merged in. An update makes them stale."""
    layers = _find_large_layers(model, dtype)
    layers = layers if layers and kernels.has_onednn() else []
    adapters: dict[_LinearLayer, LoraLinear] = {
        module.base_layer: module for module in model.modules() if _is_plain_lora(module)
    }

    @cache  # On first use, since some layers, such as an image encoder's, never run.
    def pack_layer(layer: _LinearLayer) -> Callable[[Tensor], Tensor]:
        weight = layer.weight.detach()
        if adapter := adapters.get(layer):
            weight = weight + adapter.get_delta_weight(adapter.active_adapters[0]).detach()
        bias = None if layer.bias is None else layer.bias.detach()
        return partial(kernels.onednn_linear, weight=kernels.pack_weight(_get_weight(layer, weight)), bias=bias)

    def forward(layer: _LinearLayer, call_counter: Iterator[int], inputs: Tensor) -> Tensor:
        if next(call_counter) < _CALLS_BEFORE_PACKING and layer not in adapters:
            return kernels.matmul(inputs, _get_weight(layer), layer.bias)
        return pack_layer(layer)(inputs)

    forwards: Forwards = {adapters.get(layer, layer): partial(forward, layer, count()) for layer in layers}
    return forwards | _fuse_activations(model)


def _fuse_activations(model: nn.Module) -> Forwards:
    """Replace the GELU of GPT-2 and T5, which is written as eight operators that each save a tensor."""
    return {module: _gelu_tanh for module in model.modules() if type(module) is NewGELUActivation}


def _gelu_tanh(inputs: Tensor) -> Tensor:
    return nn.functional.gelu(inputs, approximate="tanh")


def _is_plain_lora(module: LoraLinear) -> bool:
    """Return whether `module` has one adapter that only adds its low-rank matrix to the weight, unlike DoRA."""
    if (type(module).__module__, type(module).__name__) != ("peft.tuners.lora.layer", "Linear"):
        return False
    name, *other_names = module.active_adapters or [None]
    is_special = module.lora_variant or module.merged or module.disable_adapters or any(module.lora_bias.values())
    return name in module.lora_A and not (other_names or is_special)


class _Linear(torch.autograd.Function):
    """A linear layer that recomputes its input in the backward pass if it is an elementwise multiplication.

    That is the case after RMSNorm and SwiGLU. Autograd saves both factors anyway, so this avoids about a quarter of a
    transformer's activations.
    """

    @staticmethod
    def forward(
        ctx: Any,
        inputs: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        multiplication: Node | None,
        get_weight_grad: Callable[[], Tensor | None],
    ) -> Tensor:
        ctx.multiplication = multiplication
        ctx.get_weight_grad = get_weight_grad
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] and not multiplication else None, weight)
        return kernels.matmul(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        (output_grad,) = grads
        needs_input_grad, needs_weight_grad, needs_bias_grad = ctx.needs_input_grad[:3]
        flat_grad = output_grad.flatten(0, -2)
        weight_grad = None
        if needs_weight_grad:
            if ctx.multiplication:
                # Private API: reads the factors that autograd saved. It can go when torch has a public way to read a
                # node's saved tensors, or when these layers are compiled on a CPU too.
                inputs = ctx.multiplication._saved_self * ctx.multiplication._saved_other
            inputs = inputs.flatten(0, -2)
            if (buffer := ctx.get_weight_grad()) is None:
                weight_grad = kernels.matmul(flat_grad.T, inputs.T)
            else:
                kernels.add_matmul_(buffer, flat_grad.T, inputs.T)
        input_grad = kernels.matmul(output_grad, weight.T) if needs_input_grad else None
        bias_grad = flat_grad.sum(0) if needs_bias_grad else None
        return input_grad, weight_grad, bias_grad, None, None


def _find_multiplication(tensor: Tensor) -> Node | None:
    """Return the autograd node of `tensor` if it is a multiplication that saved both factors."""
    node = tensor.grad_fn
    # The node's name is not a stable API. If torch changes it, inputs are saved as usual. It goes with `_saved_self`.
    has_both_factors = node and node.name() == "MulBackward0" and all(edge for edge, _ in node.next_functions)
    return node if has_both_factors else None


def _find_large_layers(model: nn.Module, dtype: torch.dtype) -> list[_LinearLayer]:
    """Return the large float32 CPU layers. Subclasses and already patched layers may compute something else."""
    if dtype != torch.float32:
        return []
    layers: list[_LinearLayer] = [layer for layer in model.modules() if type(layer) in (nn.Linear, Conv1D)]
    return [layer for layer in layers if "forward" not in vars(layer) and _is_large_float32(layer.weight)]


def _is_large_float32(weight: Tensor) -> bool:
    return weight.dtype == torch.float32 and kernels.is_large_cpu_weight(weight)


def _get_weight_grad(layer: _LinearLayer, get_gradient_buffer: GradientBufferGetter) -> Tensor | None:
    buffer = get_gradient_buffer(layer.weight)
    return None if buffer is None else _get_weight(layer, buffer)


def _get_weight(layer: _LinearLayer, matrix: Tensor | None = None) -> Tensor:
    """Return the layer's weight, or a matrix of its shape, as [outputs, inputs]."""
    matrix = layer.weight if matrix is None else matrix
    return matrix.T if type(layer) is Conv1D else matrix
