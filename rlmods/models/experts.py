"""Runs mixtures of experts on a `GroupedMatmul`, so that a decode step reads no routing decision on the host.

A LoRA adapter on the experts runs as two more grouped matmuls. PEFT would add it to a copy of all experts' weights in
each call, and autograd would save that copy.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rlmods.kernels.grouped_matmul import GroupedMatmul
from rlmods.models.patches import Forwards
from rlmods.models.quantized_weights import QuantizedExpertWeight
from rlmods.models.types import TransformersModel

QUANTIZED_PREFIX = "quantized_"
"""Of the name of the `QuantizedExpertWeight` that replaces a projection's parameter."""
_ALIGNMENT = 8  # torch's grouped matmul needs strides that are multiples of 16 bytes.

type Experts = Any
"""A module with the weights of all experts, or a PEFT `ParamWrapper` of one. A decorator declares its attributes."""


def build_expert_forwards(model: TransformersModel, matmul: GroupedMatmul, dense_only: bool = False) -> Forwards:
    """Return a replacement `forward` for each module of experts or its adapter, and for each router's adapter.

    Args:
        model: Any model.
        matmul: The kernel.
        dense_only: Replace only the modules that run every expert on every token, or have an adapter. Transformers has
            a differentiable grouped matmul for the others.
    """
    forwards: Forwards = {}
    visited = set()
    for module in model.modules():  # An adapter precedes the modules that it wraps.
        experts = _get_base_experts(module)
        if experts in visited:
            continue
        visited.add(experts)
        if not is_experts_module(experts):
            if module is not experts and module.get_param().ndim == 2:
                forwards[module] = partial(_run_adapted_router, module)
            continue
        if not _supports_replacement(experts):
            continue
        if _is_llama4(experts):
            top_k = model.config.get_text_config().num_experts_per_tok
            forwards[module] = partial(_run_routed_rows, module, matmul, top_k)
        elif module is not experts or not dense_only:
            forwards[module] = partial(_run_experts, module, matmul)
    return forwards


def compute_expert_outputs(module: Experts, matmul: GroupedMatmul, *args: Tensor, **kwargs: Tensor) -> Tensor:
    """Compute the `forward` of `module`, with the arguments of its transformers class."""
    run = _run_all_rows if _is_llama4(_get_base_experts(module)) else _run_experts
    return run(module, matmul, *args, **kwargs)


def is_experts_module(module: nn.Module) -> bool:
    """Return whether `module` is Llama 4's, or decorated by transformers' `use_experts_implementation`."""
    return "has_post_expert_norm" in vars(module) or _is_llama4(module)


def get_projection_names(experts: Experts) -> tuple[str, str]:
    return "gate_up_proj" if getattr(experts, "has_gate", True) else "up_proj", "down_proj"


def has_transposed_weights(experts: Experts) -> bool:
    """Return whether the weights are [experts, inputs, outputs] instead of [experts, outputs, inputs]."""
    return _is_llama4(experts) or experts.is_transposed


def is_aligned_local_weight(weight: Tensor) -> bool:
    """Return False for sharded weights, those that another library has quantized, and sizes that a kernel rejects."""
    is_plain = type(weight) in (nn.Parameter, Tensor) and weight.is_floating_point()
    return is_plain and not any(size % _ALIGNMENT for size in weight.shape[1:])


def get_quantized_weight(experts: Experts, name: str) -> QuantizedExpertWeight | None:
    return getattr(experts, QUANTIZED_PREFIX + name, None)


def iterate_adapters(module: Experts) -> Iterator[Experts]:
    """Yield the nested PEFT `ParamWrapper`s that start at `module`. This does not import peft."""
    while "parameter_name" in vars(module):
        yield module
        module = module.base_layer


def _get_base_experts(module: Experts) -> Experts:
    return module.get_base_layer() if "parameter_name" in vars(module) else module


def _is_llama4(experts: nn.Module) -> bool:
    return type(experts).__name__ == "Llama4TextExperts"


def _supports_replacement(experts: Experts) -> bool:
    if get_quantized_weight(experts, "down_proj"):
        return True
    # Private API: it can go when a config has a public getter for its experts implementation.
    has_default_kernels = _is_llama4(experts) or experts.config._experts_implementation in ("auto", "grouped_mm")
    return has_default_kernels and is_aligned_local_weight(experts.down_proj)


def _list_active_adapters(module: Experts) -> list[tuple[Experts, str]]:
    """Return each wrapper and adapter name whose update is enabled, and not yet merged into the weight."""
    wrappers = [wrapper for wrapper in iterate_adapters(module) if not (wrapper.disable_adapters or wrapper.merged)]
    return [(wrapper, name) for wrapper in wrappers for name in wrapper.active_adapters if name in wrapper.lora_A]


def _run_adapted_router(module: Experts, *args: object, **kwargs: object) -> object:
    """Call the router with its adapter added. PEFT registers a parametrization instead, which cannot be compiled."""
    weights: dict[str, Tensor] = {}
    for adapter, adapter_name in _list_active_adapters(module):
        weight = weights.get(adapter.parameter_name, adapter.get_param())
        weights[adapter.parameter_name] = weight + adapter.get_delta_weight(adapter_name)
    return torch.func.functional_call(module.get_base_layer(), weights, args, kwargs)


def _run_experts(
    module: Experts, matmul: GroupedMatmul, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """Return the weighted sum of each token's experts. The last two arguments are [tokens, experts per token]."""
    experts = _get_base_experts(module)
    expert_ids, order, ends = _sort_by_expert(top_k_index, experts.num_experts)

    def project(name: str, inputs: Tensor) -> Tensor:
        outputs = _project(module, matmul, name, inputs, ends)
        return outputs + getattr(experts, f"{name}_bias")[expert_ids] if experts.has_bias else outputs

    rows = hidden_states.index_select(0, order // top_k_index.shape[1])
    # Private APIs: these are the hooks that transformers' own kernels call. They can go when they have public names.
    rows = (
        experts._apply_gate(project("gate_up_proj", rows))
        if experts.has_gate
        else experts.act_fn(project("up_proj", rows))
    )
    rows = project("down_proj", rows)
    if experts.has_post_expert_norm:
        rows = experts._apply_post_expert_norm(rows, expert_ids)
    rows = torch.empty_like(rows).index_copy_(0, order, rows).unflatten(0, top_k_index.shape)
    return (rows * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)


def _run_routed_rows(module: Experts, matmul: GroupedMatmul, top_k: int, hidden_states: Tensor) -> Tensor:
    """Compute only the routed rows of Llama 4's [experts * tokens, hidden size] input. The others are and stay zero."""
    expert_count = _get_base_experts(module).num_experts
    magnitudes = hidden_states.detach().norm(dim=1).view(expert_count, -1)
    expert_ids, order, ends = _sort_by_expert(magnitudes.T.topk(top_k).indices, expert_count)
    indices = expert_ids * magnitudes.shape[1] + order // top_k
    rows = _run_llama4_mlp(module, matmul, hidden_states.index_select(0, indices), ends)
    return rows.new_zeros(hidden_states.shape).index_copy(0, indices, rows)


def _run_all_rows(module: Experts, matmul: GroupedMatmul, hidden_states: Tensor) -> Tensor:
    """Compute every row of Llama 4's [experts * tokens, hidden size] input, as transformers does."""
    expert_count = _get_base_experts(module).num_experts
    ends = torch.arange(1, expert_count + 1, dtype=torch.int32, device=hidden_states.device)
    return _run_llama4_mlp(module, matmul, hidden_states, ends * (len(hidden_states) // expert_count))


def _run_llama4_mlp(module: Experts, matmul: GroupedMatmul, rows: Tensor, ends: Tensor) -> Tensor:
    gate, up = _project(module, matmul, "gate_up_proj", rows, ends).chunk(2, dim=1)
    return _project(module, matmul, "down_proj", up * _get_base_experts(module).act_fn(gate), ends)


def _project(module: Experts, matmul: GroupedMatmul, name: str, inputs: Tensor, ends: Tensor) -> Tensor:
    """Apply the projection `name` and its active adapters to `inputs`, which are sorted by expert."""
    experts = _get_base_experts(module)
    is_transposed = has_transposed_weights(experts)
    if (quantized_weight := get_quantized_weight(experts, name)) is not None:
        outputs = quantized_weight(inputs, ends)
    else:
        weight = getattr(experts, name)
        if not weight.requires_grad:  # PEFT's own forward pass increments its version, but does not change it.
            weight = weight.data
        outputs = matmul(inputs.to(weight.dtype), weight if is_transposed else weight.mT, ends)
    for adapter, adapter_name in _list_active_adapters(module):
        if adapter.parameter_name == name:
            left, right, scaling = adapter.get_delta_factors(adapter_name)
            down, up = (left, right) if is_transposed else (right.mT, left.mT)
            outputs = outputs + _multiply_factors(matmul, inputs.to(down.dtype), down, up, scaling, ends)
    return outputs


def _multiply_factors(
    matmul: GroupedMatmul, inputs: Tensor, down: Tensor, up: Tensor, scaling: float, ends: Tensor
) -> Tensor:
    """Multiply by `scaling * down @ up`, which are [experts, inputs, rank] and [experts, rank, outputs]."""
    down = down.mT
    if padding := -up.shape[1] % _ALIGNMENT:
        down = nn.functional.pad(down, (0, 0, 0, padding))
        up = nn.functional.pad(up, (0, 0, 0, padding))
    return matmul(scaling * matmul(inputs, down.contiguous().mT, ends), up.contiguous(), ends)


def _sort_by_expert(top_k_index: Tensor, expert_count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the sorted expert ids, their indices in the flattened `top_k_index`, and the end of each id's range."""
    expert_ids, order = top_k_index.flatten().sort(stable=True)
    all_experts = torch.arange(expert_count, device=order.device)
    return expert_ids, order, torch.searchsorted(expert_ids, all_experts, right=True, out_int32=True)
