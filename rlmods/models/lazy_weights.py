"""Weights that stay in their safetensors files until they are read, so that a worker loads only its own shards.

A `LazyWeight` has a shape and a dtype but no storage, like a meta tensor. Unlike one, it is on the CPU and can be read.
So adapters, heads and buffers are initialized as usual, and code that needs a weight's values gets them.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Self

import torch
from torch import Tensor, nn

# Private API: the type of an operator, and a map over its arguments. They can go when torch exports both publicly.
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import core_model_loading

from rlmods.models.patches import get_parameter_table
from rlmods.utils.errors import InputError

_ALL_ROWS = slice(None)
_PLACEHOLDER_STD = 0.02  # The default `initializer_range` of transformers.
_aten = torch.ops.aten
_IDENTITY_OPERATORS = {_aten.detach, _aten.alias, _aten.clone}
_LAYOUT_OPERATORS = {
    getattr(_aten, name)
    for name in "cat stack split split_with_sizes unbind transpose permute view _unsafe_view squeeze unsqueeze".split()  # noqa: SIM905
}
"""The operators with which transformers converts a checkpoint's layout, such as one tensor per expert."""


class LazyWeight(Tensor):
    """A read-only tensor. Casts and changes of layout return lazy results, and other operators read their inputs."""

    read_uncast: Callable[[slice], Tensor]
    """Returns a range of the first dimension. Unless the layout was converted, that is a view of a mapped file."""

    def __new__(cls, read_uncast: Callable[[slice], Tensor], shape: Sequence[int], dtype: torch.dtype) -> Self:
        # Private API: it is the only way to create a tensor subclass without storage.
        weight = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=torch.device("cpu"))
        weight.read_uncast = read_uncast
        return weight

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        operator: OpOverload,
        types: object,
        args: tuple[Tensor, ...] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        packet, weight = operator.overloadpacket, args[0]
        if (isinstance(weight, cls) and packet.__name__.endswith("_")) or isinstance(kwargs.get("out"), cls):
            raise InputError(f"With lazy_loading=True, a model's weights cannot be modified, as {operator} does.")
        if isinstance(weight, cls) and packet in _IDENTITY_OPERATORS:
            return cls(weight.read_uncast, weight.shape, weight.dtype)
        arguments = tree_map_only(cls, _LazyArgument, (args, kwargs))
        if packet is _aten._to_copy and str(kwargs.get("device", "cpu")) == "cpu":
            dtype = kwargs.get("dtype") or weight.dtype
            if isinstance(dtype, torch.dtype) and dtype.is_floating_point:
                return cls(arguments[0][0].read, weight.shape, dtype)
        if packet in _LAYOUT_OPERATORS:
            meta_args = tree_map_only(Tensor, _create_meta_tensor, args)
            outputs = operator(*meta_args, **kwargs)
            lazy_args, lazy_kwargs = arguments
            lazy_outputs = [
                cls(partial(_read_output, operator, lazy_args, lazy_kwargs, index), output.shape, output.dtype)
                for index, output in enumerate(tree_leaves(outputs))
            ]
            return lazy_outputs[0] if isinstance(outputs, Tensor) else lazy_outputs
        return _run_operator(operator, *arguments)

    def read(self, rows: slice = _ALL_ROWS) -> Tensor:
        """Return the values of `rows`, which may share memory with the mapped file."""
        return self.read_uncast(rows).to(self.dtype)


class _LazyArgument:
    """A lazy argument of an operator. It is a snapshot, because assigning to a parameter's `data` changes its dtype."""

    def __init__(self, weight: LazyWeight) -> None:
        self._read_uncast = weight.read_uncast
        self._dtype = weight.dtype

    def read(self, rows: slice) -> Tensor:
        return self._read_uncast(rows).to(self._dtype)


@contextmanager
def load_lazily() -> Iterator[None]:
    """Within the block, the floating-point tensors that transformers loads from safetensors files are lazy."""
    # Private API: transformers reads each tensor of a checkpoint with this function. It can go when `from_pretrained`
    # can return a model whose weights are read after the caller has sharded it.
    read_tensor = core_model_loading._materialize_copy

    def create_lazy_weight(tensor: Tensor, device: object = None, dtype: torch.dtype | None = None) -> Tensor:
        view = tensor[...]  # This maps the tensor, and reads nothing.
        if not (view.is_floating_point() and view.ndim and str(device or "cpu") == "cpu"):
            return read_tensor(view, device, dtype).clone()
        return LazyWeight(view.__getitem__, view.shape, dtype or view.dtype)

    core_model_loading._materialize_copy = create_lazy_weight
    try:
        yield
    finally:
        core_model_loading._materialize_copy = read_tensor


def replace_parameters(module: nn.Module, replacements: Mapping[Tensor, nn.Parameter]) -> None:
    """Replace the parameters that are keys of `replacements`. Tied parameters stay tied."""
    for submodule in module.modules():
        table = get_parameter_table(submodule)
        for name, weight in table.items():
            if weight is not None and weight in replacements:
                table[name] = replacements[weight]


def find_lazy_parameters(module: nn.Module) -> list[LazyWeight]:
    return [weight for weight in module.parameters() if isinstance(weight, LazyWeight)]


def materialize_buffers(module: nn.Module) -> None:
    for submodule in module.modules():
        for name, buffer in submodule.named_buffers(recurse=False):
            if isinstance(buffer, LazyWeight):
                setattr(submodule, name, buffer.read().clone())


def materialize_weights(module: nn.Module, device: torch.device) -> None:
    """Read all lazy parameters and buffers of `module` in full. The parameters are copied directly to `device`."""
    materialize_buffers(module)
    replacements: dict[Tensor, nn.Parameter] = {
        weight: nn.Parameter(weight.read().to(device, copy=True).contiguous(), weight.requires_grad)
        for weight in find_lazy_parameters(module)
    }
    replace_parameters(module, replacements)


@contextmanager
def use_placeholder_weights(model: nn.Module) -> Iterator[None]:
    """Within the block, lazy parameters have the float32 values of a newly initialized model, and no file is read.

    They are overlapping views of one buffer, which has about the size of the largest.
    """
    weights = find_lazy_parameters(model)
    if not weights:
        yield
        return
    offsets = range(0, 16 * len(weights), 16)  # Weights of equal shape differ, and stay aligned to 64 bytes.
    values = torch.empty(max(weight.numel() for weight in weights) + offsets.stop)
    values.normal_(std=_PLACEHOLDER_STD, generator=torch.Generator().manual_seed(0))
    placeholders: dict[Tensor, nn.Parameter] = {}
    for weight, offset in zip(weights, offsets, strict=True):
        view = values[offset : offset + weight.numel()].view(weight.shape)
        placeholders[weight] = nn.Parameter(view + 1 if view.ndim == 1 else view, weight.requires_grad)
    materialize_buffers(model)
    replace_parameters(model, placeholders)
    try:
        yield
    finally:
        replace_parameters(model, {placeholder: weight for weight, placeholder in placeholders.items()})  # type: ignore[misc]


def _create_meta_tensor(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _run_operator(
    operator: OpOverload, args: tuple[object, ...], kwargs: Mapping[str, object], rows: slice = _ALL_ROWS
) -> object:
    """Call `operator` on `rows` of each lazy argument."""
    args, kwargs = tree_map_only(_LazyArgument, lambda leaf: leaf.read(rows).contiguous(), (args, kwargs))
    return operator(*args, **kwargs)


def _read_output(
    operator: OpOverload, args: tuple[object, ...], kwargs: Mapping[str, object], index: int, rows: slice
) -> Tensor:
    """Return `rows` of the operator's output number `index`. For stacked experts, only those rows are read."""
    inputs, *dimensions = args
    dimensions = dimensions or [0]
    packet = operator.overloadpacket
    if packet is _aten.stack and dimensions == [0] and isinstance(inputs, list) and inputs[rows]:
        return tree_leaves(_run_operator(operator, (inputs[rows],), kwargs))[index]
    keeps_rows = packet in (_aten.cat, _aten.transpose) and all(isinstance(dim, int) and dim > 0 for dim in dimensions)
    if keeps_rows and all(isinstance(leaf, _LazyArgument) for leaf in tree_leaves(inputs)):
        return tree_leaves(_run_operator(operator, args, kwargs, rows))[index]
    return tree_leaves(_run_operator(operator, args, kwargs))[index][rows]
