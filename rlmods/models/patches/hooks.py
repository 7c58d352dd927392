"""Temporary patches of one module: hooks and attributes."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING

from torch import Tensor, nn

# Private API: maps over the tensors of a `ModelOutput`. It can go when `torch.utils.pytree` is public.
from rlmods.models.patches.switch import are_patches_enabled, check_patches_enabled

if TYPE_CHECKING:
    pass


@contextmanager
def record_inputs(module: nn.Module) -> Iterator[list[Tensor]]:
    """Yield a list to which each call of `module` in the block appends its first argument."""
    check_patches_enabled("Guided sampling")
    inputs: list[Tensor] = []
    with module.register_forward_pre_hook(lambda _, args: inputs.append(args[0])):
        yield inputs


def transform_input(module: nn.Module, transform: Callable[[Tensor], Tensor]) -> AbstractContextManager[object]:
    """Within the block, `module` is called with `transform` of its first argument."""
    check_patches_enabled(f"Changing the input of {type(module).__name__}")
    return module.register_forward_pre_hook(lambda _, args: transform(args[0]))


def transform_output(module: nn.Module, transform: Callable[[Tensor], Tensor]) -> AbstractContextManager[object]:
    """Within the block, `module` returns `transform` of its output."""
    check_patches_enabled(f"Changing the output of {type(module).__name__}")
    return module.register_forward_hook(lambda _, __, output: transform(output))


@contextmanager
def use_sparse_gradient(embedding: nn.Embedding, is_sparse: bool) -> Iterator[None]:
    """Within the block, set whether `embedding` computes a sparse gradient."""
    if not are_patches_enabled():
        yield
        return
    was_sparse = getattr(embedding, "sparse", False)  # A peft wrapper has no such attribute.
    embedding.sparse = is_sparse
    try:
        yield
    finally:
        embedding.sparse = was_sparse


@contextmanager
def override_attribute(owners: Iterable[object], name: str, value: object) -> Iterator[None]:
    """Within the block, set the attribute `name` of those `owners` in which it is set."""
    previous_values = [(owner, vars(owner)[name]) for owner in owners if vars(owner).get(name)]
    for owner, _ in previous_values:
        setattr(owner, name, value)
    try:
        yield
    finally:
        for owner, previous_value in previous_values:
            setattr(owner, name, previous_value)
