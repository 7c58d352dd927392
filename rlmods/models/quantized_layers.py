"""Linear layers with frozen, quantized weights. To peft and transformers they are ordinary linear layers."""

import warnings
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from transformers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from rlmods.kernels.device_memory import trim_host_heap
from rlmods.kernels.quantized_matmul import (
    QUANTIZATION_METHODS,
    QuantizedMatrix,
    dequantize_matrix,
    quantize_matrix,
    quantized_linear,
)
from rlmods.models.lora_exclusions import find_unused_encoders
from rlmods.models.quantized_experts import LoadedWeights, dequantize_experts, quantize_experts
from rlmods.models.quantized_weights import QuantizedWeight
from rlmods.models.types import TransformersModel
from rlmods.utils.errors import InputError, check_choice

_ROUTER_NAMES = {"gate", "router", "shared_expert_gate"}  # A rounding error there selects another expert.


class QuantizedLayer(QuantizedWeight):
    """A linear layer with a quantized weight."""

    bias: nn.Parameter | None

    @property
    def weight(self) -> Tensor:
        """A dequantized copy, for code that reads the weight instead of calling the layer."""
        matrix = dequantize_matrix(self.matrix, self.weight_dtype)
        return matrix.T if isinstance(self, Conv1D) else matrix

    def forward(self, inputs: Tensor) -> Tensor:
        output = quantized_linear(self.cast_inputs(inputs), self.quantized_weight, self.scales, *self.layout)
        return output if self.bias is None else output + self.bias.to(output.dtype)


class QuantizedLinear(QuantizedLayer, nn.Linear):  # type: ignore[misc, override]
    """A quantized `nn.Linear`."""


class QuantizedConv1D(QuantizedLayer, Conv1D):
    """A quantized `Conv1D`, GPT-2's linear layer, whose `weight` is [inputs, outputs]."""


def find_quantized_layers(module: nn.Module) -> list[QuantizedWeight]:
    """Return the quantized linear layers and projections of experts."""
    return [layer for layer in module.modules() if isinstance(layer, QuantizedWeight)]


def is_quantized(module: nn.Module) -> bool:
    return bool(find_quantized_layers(module))


def find_quantizable_layers(model: TransformersModel) -> Iterator[nn.Linear | Conv1D]:
    """Yield the dense linear layers of the transformer layers, except adapters, routers and unused encoders."""
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    excluded_prefixes = tuple(f"{name}." for name in find_unused_encoders(model))
    # Private API: it can go when transformers has a public accessor for the modules that its quantizers skip.
    excluded_names = {*_ROUTER_NAMES, *(model._keep_in_fp32_modules or ())}
    blocks = [block for block in model.modules() if isinstance(block, GradientCheckpointingLayer)]
    block_modules = {module for block in blocks for module in block.modules()}
    for name, layer in model.named_modules():
        is_excluded = "lora_" in name or name.startswith(excluded_prefixes) or excluded_names & {*name.split(".")}
        if type(layer) in (nn.Linear, Conv1D) and layer in block_modules and not is_excluded:
            yield layer


def quantize_layers(
    model: TransformersModel,
    method: str,
    device: torch.device | None = None,
    loaded_experts: LoadedWeights | None = None,
) -> None:
    """Quantize the linear layers and the experts of `model` in place, which freezes them.

    Args:
        model: A transformers or peft model. If it is already quantized with `method`, it is not changed.
        method: "nf4" or "int8".
        device: The device to which each weight moves before it is quantized, so that it never holds the dense model.
        loaded_experts: The result of `quantize_loaded_experts`, if `model` was loaded in its block.
    """
    if quantized_layers := find_quantized_layers(model):
        if (existing_method := quantized_layers[0].matrix.method) != method:
            raise InputError(f"quantization={method} conflicts with the model's {existing_method} weights. Unset it.")
        return
    check_choice("quantization", method, QUANTIZATION_METHODS)
    layers = list(find_quantizable_layers(model))
    if not layers:
        raise InputError(f"quantization={method} would have no effect: {type(model).__name__} has no layer for it.")
    quantize_experts(model, method, device, loaded_experts or {})
    expert_count = sum(weight.numel() for weight in model.parameters() if weight.ndim == 3)
    if expert_count > sum(layer.weight.numel() for layer in layers):
        warnings.warn(
            f"quantization={method} saves little memory: the model's experts stay unquantized, because they do not "
            "use transformers' experts interface, or their sizes are not multiples of 8.",
            stacklevel=1,
        )
    for layer in layers:
        is_transposed = isinstance(layer, Conv1D)
        weight = layer.weight.detach().to(device)
        install_matrix(
            layer, quantize_matrix(weight.T if is_transposed else weight, method), is_transposed, weight.dtype
        )
        if weight.is_cpu:  # The holes that the temporaries leave would add up to the size of the dense model.
            trim_host_heap()
    for weight in model.parameters():
        if weight.is_cpu and weight.is_floating_point() and not (device and device.type != "cpu"):
            weight.data = weight.data.clone()  # A view of the checkpoint file would keep all of its pages resident.


def install_matrix(layer: nn.Module, matrix: QuantizedMatrix, is_transposed: bool, weight_dtype: torch.dtype) -> None:
    """Make the linear `layer` a `QuantizedLayer` with the weight `matrix`. A `Conv1D` is transposed."""
    del layer.weight
    layer.__class__ = QuantizedConv1D if is_transposed else QuantizedLinear
    assert isinstance(layer, QuantizedLayer)
    layer.set_matrix(matrix, weight_dtype)
    if is_transposed:
        vars(layer).update(nf=matrix.row_count, nx=matrix.column_count)


def dequantize_layers(module: nn.Module, dtype: torch.dtype | None = None) -> None:
    """Make the quantized layers and experts of `module` dense and frozen, in `dtype` or else their `weight_dtype`."""
    dequantize_experts(module, dtype)
    for layer in [layer for layer in module.modules() if isinstance(layer, QuantizedLayer)]:
        layer.weight_dtype = dtype or layer.weight_dtype
        weight = nn.Parameter(layer.weight.contiguous(), requires_grad=False)
        del layer.quantized_weight, layer.scales, layer.layout, layer.weight_dtype
        layer.__class__ = Conv1D if isinstance(layer, Conv1D) else nn.Linear  # type: ignore[assignment]
        layer.register_parameter("weight", weight)
