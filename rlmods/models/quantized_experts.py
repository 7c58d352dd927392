"""Quantizes the fused experts of a mixture of experts, whose projections are [experts, ...] parameters."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from rlmods.kernels.device_memory import trim_host_heap
from rlmods.kernels.grouped_matmul import grouped_matmul
from rlmods.kernels.quantized_grouped_matmul import quantize_groups
from rlmods.kernels.quantized_matmul import QUANTIZATION_METHODS
from rlmods.models.experts import (
    QUANTIZED_PREFIX,
    Experts,
    compute_expert_outputs,
    get_projection_names,
    get_quantized_weight,
    has_transposed_weights,
    is_aligned_local_weight,
    is_experts_module,
    iterate_adapters,
)
from rlmods.models.quantized_weights import QuantizedExpertWeight
from rlmods.utils.errors import check_choice

type LoadedWeights = dict[tuple[nn.Module, str], QuantizedExpertWeight]
"""By module of experts and name of the projection."""


class _QuantizedOverride(nn.Module):
    """The first base of a generated subclass of `dense_class`."""

    dense_class: type[nn.Module]

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        return compute_expert_outputs(self, grouped_matmul, *args, **kwargs)


class QuantizedExperts(_QuantizedOverride):
    """A module of experts in which a `QuantizedExpertWeight` replaces the parameter of each projection."""


class _QuantizedExpertAdapter(_QuantizedOverride):
    """A PEFT `ParamWrapper` of `QuantizedExperts`."""

    def get_param(self: Experts) -> Tensor:
        """PEFT reads only its dtype and device, except to merge, which `dequantize_experts` precedes."""
        weight = get_quantized_weight(self.get_base_layer(), self.parameter_name)
        return getattr(self.get_base_layer(), self.parameter_name) if weight is None else weight.create_placeholder()


def find_quantizable_experts(model: nn.Module) -> list[Experts]:
    """Return the modules of experts with dense weights whose sizes the kernels support."""
    return [module for module in model.modules() if _is_quantizable(module)]


@contextmanager
def quantize_loaded_experts(method: str, device: torch.device | None) -> Iterator[LoadedWeights]:
    """Within the block, quantize each weight of experts as soon as transformers has loaded it in this thread.

    Transformers stacks the experts of a checkpoint, or decodes MXFP4, into new tensors, which would add up to the dense
    model. Here the model gets a placeholder instead, until `quantize_experts` installs the yielded weights.
    """
    check_choice("quantization", method, QUANTIZATION_METHODS)
    loaded_weights: LoadedWeights = {}
    thread = threading.current_thread()

    def replace_weight(module: nn.Module, name: str, weight: nn.Parameter | None) -> nn.Parameter | None:
        # Private API: the flag distinguishes a loaded weight from a missing one, which is initialized later. It can go
        # when transformers has a public hook for loaded weights that also applies to quantized checkpoints.
        if threading.current_thread() is not thread or not getattr(weight, "_is_hf_initialized", False):
            return None
        if weight is None or not _is_quantizable(module) or name not in get_projection_names(module):
            return None
        loaded_weights[module, name] = _quantize_weight(module, weight, method, device)
        placeholder = nn.Parameter(weight.new_zeros(()).expand_as(weight))
        vars(placeholder).update(vars(weight))
        return placeholder

    # torch documents the hook's return value, but its annotation omits it.
    with register_module_parameter_registration_hook(replace_weight):  # type: ignore[arg-type]
        yield loaded_weights


def quantize_experts(model: nn.Module, method: str, device: torch.device | None, loaded_weights: LoadedWeights) -> None:
    """Quantize the experts of `model` in place. Those in `loaded_weights` are already quantized."""
    for experts in find_quantizable_experts(model):
        for name in get_projection_names(experts):
            weight = loaded_weights.get((experts, name)) or _quantize_weight(
                experts, getattr(experts, name), method, device
            )
            delattr(experts, name)
            experts.add_module(QUANTIZED_PREFIX + name, weight)
        _install_override(experts, QuantizedExperts)
    _convert_adapters(model)


def dequantize_experts(model: nn.Module, dtype: torch.dtype | None) -> None:
    """Give the `QuantizedExperts` of `model` dense, frozen weights in `dtype`, by default their `weight_dtype`."""
    for module in list(model.modules()):
        if isinstance(module, QuantizedExperts):
            for name, weight in _get_quantized_weights(module).items():
                delattr(module, QUANTIZED_PREFIX + name)
                dense_weight = weight.dequantize(dtype or weight.weight_dtype)
                module.register_parameter(name, nn.Parameter(dense_weight, requires_grad=False))
        if isinstance(module, _QuantizedOverride):
            module.__class__ = module.dense_class  # type: ignore[assignment]


@contextmanager
def expose_expert_parameters(model: nn.Module) -> Iterator[None]:
    """Within the block, PEFT can add adapters to quantized experts. It finds its targets among the parameters."""
    modules = [module for module in model.modules() if isinstance(module, QuantizedExperts)]
    for module in modules:
        for name, weight in _get_quantized_weights(module).items():
            module.register_parameter(name, nn.Parameter(weight.create_placeholder(), requires_grad=False))
    try:
        yield
    finally:
        for module in modules:
            for name in get_projection_names(module):
                delattr(module, name)
        _convert_adapters(model)


def _is_quantizable(module: Experts) -> bool:
    return (
        is_experts_module(module)
        and not isinstance(module, QuantizedExperts)
        and is_aligned_local_weight(module.down_proj)
    )


def _quantize_weight(
    experts: Experts, weight: Tensor, method: str, device: torch.device | None
) -> QuantizedExpertWeight:
    is_transposed = has_transposed_weights(experts)
    matrices = (matrix.to(device) for matrix in weight.detach())
    matrix = quantize_groups((matrix.T if is_transposed else matrix for matrix in matrices), method)
    trim_host_heap()  # The holes that the temporaries leave would add up to the size of the dense model.
    return QuantizedExpertWeight(matrix, weight.dtype, weight.shape, is_transposed)


def _get_quantized_weights(experts: QuantizedExperts) -> dict[str, QuantizedExpertWeight]:
    return {name: getattr(experts, QUANTIZED_PREFIX + name) for name in get_projection_names(experts)}


def _convert_adapters(model: nn.Module) -> None:
    for module in model.modules():
        for adapter in iterate_adapters(module):
            if isinstance(adapter.get_base_layer(), QuantizedExperts) and not isinstance(adapter, _QuantizedOverride):
                _install_override(adapter, _QuantizedExpertAdapter)


def _install_override(module: nn.Module, override: type[_QuantizedOverride]) -> None:
    module.__class__ = _create_subclass(override, type(module))  # type: ignore[arg-type]


@cache
def _create_subclass(override: type[_QuantizedOverride], dense_class: type[nn.Module]) -> type[nn.Module]:
    """The subclass keeps the name of `dense_class`, by which PEFT and `experts.py` identify some classes."""
    return type(dense_class.__name__, (override, dense_class), {"dense_class": dense_class})
