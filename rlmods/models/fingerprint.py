"""Identifies the state of a model that a captured CUDA graph depends on."""

from collections.abc import Iterable

from torch import Tensor, nn


def compute_fingerprint(roots: Iterable[object], other_tensors: Iterable[Tensor]) -> tuple[tuple[int, ...], str]:
    """Return the addresses of `other_tensors` and of the tensors of the modules in `roots`, and their settings."""
    modules = [module for root in roots if isinstance(root, nn.Module) for module in root.modules()]
    # Private API: `parameters()` and `buffers()` would traverse the modules twice more after each weight update.
    # It can go if the key is no longer computed that often.
    tensors = [tensor for module in modules for tensor in (*module._parameters.values(), *module._buffers.values())]
    addresses = [tensor.data_ptr() for tensor in (*tensors, *other_tensors) if tensor is not None]
    # Python values, such as an adapter's scaling or whether it is enabled, are constants in a graph.
    settings = [value for module in modules for value in vars(module).values() if _is_setting(value)]
    return tuple(addresses), repr(settings)


def _is_setting(value: object) -> bool:
    """Return whether `value` is a scalar, or a non-empty list or dict of scalars."""
    if isinstance(value, dict):
        value = list(value.values())
    items = value if isinstance(value, list) else [value]
    return bool(items) and all(isinstance(item, int | float | str) for item in items)
