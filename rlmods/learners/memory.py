"""Fits passes into a device's memory: selects their size and gradient checkpointing, and retries those that fail."""

import gc
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import nn

from rlmods.core.micro_batches import get_default_token_budget
from rlmods.kernels.device_memory import get_free_bytes, get_memory_limit
from rlmods.learners.module_access import uses_prefix_tree
from rlmods.models.base import ModelWrapper, find_wrappers
from rlmods.models.cost import PassMemory, PassSettings, TokenCost
from rlmods.models.patches import are_patches_enabled
from rlmods.models.trainable_state import get_local_tensor

_MIN_TOKENS = 512
_MAX_TOKENS = 32_768  # Larger micro-batches are no faster.
_HOST_RUNTIME_BYTES = 10**9
_TRAINING_BYTES_PER_WEIGHT = 12  # A float32 gradient and AdamW's two moments.
_REMEDY = "`rlmods plan` lists the options that save memory."


class FailedPass(NamedTuple):
    token_count: int
    is_splittable: bool
    """Whether it has more than one row group."""


class _ModelSize(NamedTuple):
    cost: TokenCost
    weight_bytes: int
    trainable_count: int


def select_token_budget(fitting_count: int, longest_row: int, device_type: str, has_linear_memory: bool) -> int:
    """Return the size of micro-batches, of which `fitting_count` tokens fit in memory.

    A GPU uses all of that memory, unless attention saves its scores, as on padded batches or with a soft cap.
    """
    fitting_count = min(max(fitting_count // _MIN_TOKENS * _MIN_TOKENS, _MIN_TOKENS), _MAX_TOKENS)
    default_budget = get_default_token_budget(longest_row, device_type)
    if device_type == "cuda" and has_linear_memory:
        return fitting_count
    return default_budget if fitting_count == _MAX_TOKENS else min(fitting_count, default_budget)


class MicroBatchSizer:
    """Selects the token budget of each plan. If one row does not fit, it frees idle KV caches, then checkpoints.

    Args:
        token_budget: The user's budget, which only an out-of-memory error lowers. None selects it automatically.
        device: The device that runs the passes.
    """

    def __init__(self, token_budget: int | None, device: torch.device) -> None:
        self._token_budget = token_budget
        self._device = device
        self._sizes: dict[ModelWrapper, _ModelSize] = {}
        self._budget_limits: dict[bool, int] = {}  # By gradient mode, after out-of-memory errors.
        self._releases_kv_cache = False

    def select_budget(
        self, module: nn.Module, longest_row: int, largest_group: int, replays_routing: bool = False
    ) -> int | None:
        """Return the budget for passes of `module` in the current gradient mode. The lengths are in tokens.

        With `replays_routing`, the layers run in eager mode, which saves more activations than compiled layers do.
        """
        budget = self._token_budget
        if wrappers := find_wrappers(module):
            if self._releases_kv_cache:
                release_kv_caches(module)
            fitting_count = self._count_fitting_tokens(wrappers, replays_routing)
            if fitting_count < largest_group:
                release_kv_caches(module)
                if self._count_fitting_tokens(wrappers, replays_routing) < largest_group:
                    _enable_checkpointing(wrappers)
                fitting_count = self._count_fitting_tokens(wrappers, replays_routing)
            has_linear_memory = uses_prefix_tree(module) and all(map(_has_linear_memory, wrappers))
            budget = budget or select_token_budget(fitting_count, longest_row, self._device.type, has_linear_memory)
        limit = self._budget_limits.get(torch.is_grad_enabled())
        return min(filter(None, [budget, limit]), default=None)

    def run_with_retries[Result](
        self, module: nn.Module, run_passes: Callable[[], Result], get_failed_pass: Callable[[], FailedPass | None]
    ) -> Result:
        """Return `run_passes()`. After an out-of-memory error, reduce the memory use and call it again."""
        while True:
            try:
                return run_passes()
            except (MemoryError, RuntimeError) as error:
                if not is_out_of_memory(error):
                    raise
                if not (remedy := self._reduce_memory(module, get_failed_pass())):
                    error.args = (f"Out of memory in a pass that cannot be split further. {_REMEDY} {error}",)
                    raise
            warnings.warn(f"A pass ran out of memory. The passes are repeated {remedy}.", stacklevel=1)
            gc.collect()  # Reference cycles may hold the activations of the failed pass.

    def _reduce_memory(self, module: nn.Module, failed_pass: FailedPass | None) -> str | None:
        """Apply the next remedy, in the order of their costs, and describe it. Return None if none is left."""
        if self._device.type == "cuda" and not self._releases_kv_cache:
            self._releases_kv_cache = True
            allocated_bytes = torch.cuda.memory_allocated(self._device)
            release_kv_caches(module)
            if torch.cuda.memory_allocated(self._device) < allocated_bytes:
                return "after freeing the KV cache"
        if failed_pass is None:
            return None
        has_gradients = torch.is_grad_enabled()
        limit = min(failed_pass.token_count, self._budget_limits.get(has_gradients, failed_pass.token_count)) // 2
        if failed_pass.is_splittable and limit:
            self._budget_limits[has_gradients] = limit
            return f"with micro_batch_tokens={limit}"
        if _enable_checkpointing(find_wrappers(module)):
            self._budget_limits.pop(has_gradients, None)
            return "with gradient_checkpointing=true"
        return None

    def _count_fitting_tokens(self, wrappers: Sequence[ModelWrapper], replays_routing: bool) -> int:
        has_gradients = torch.is_grad_enabled()
        sizes = [self._get_size(wrapper) for wrapper in wrappers]
        free_bytes = self._get_free_bytes(wrappers) - self._count_half_gradient_bytes(wrappers)
        memories = [
            size.cost.estimate_memory(_get_settings(wrapper, has_gradients, replays_routing))
            for wrapper, size in zip(wrappers, sizes, strict=True)
        ]
        return PassMemory(*map(sum, zip(*memories, strict=True))).count_fitting_tokens(free_bytes)

    def _get_free_bytes(self, wrappers: Sequence[ModelWrapper]) -> float:
        if self._device.type == "cuda":
            return get_free_bytes(self._device)
        # Calculated, because the resident set includes freed blocks, and a run must be reproducible.
        sizes = map(self._get_size, wrappers)
        used_bytes = sum(size.weight_bytes + _TRAINING_BYTES_PER_WEIGHT * size.trainable_count for size in sizes)
        return get_memory_limit(self._device) - _HOST_RUNTIME_BYTES - used_bytes

    def _count_half_gradient_bytes(self, wrappers: Sequence[ModelWrapper]) -> int:
        """Return the size of the 16-bit gradients, which exist until they are added to the float32 ones."""
        if not torch.is_grad_enabled() or wrappers[0].precision == "fp32":
            return 0
        return 2 * sum(self._get_size(wrapper).trainable_count for wrapper in wrappers)

    def _get_size(self, wrapper: ModelWrapper) -> _ModelSize:
        """Return the model's size at the first call. Of sharded weights, only this rank's part counts."""
        if wrapper not in self._sizes:
            weights = list(wrapper.model.parameters())
            trainable_count = sum(get_local_tensor(weight).numel() for weight in weights if weight.requires_grad)
            weight_bytes = sum(get_local_tensor(weight).nbytes for weight in weights)
            self._sizes[wrapper] = _ModelSize(TokenCost.calculate(wrapper.model), weight_bytes, trainable_count)
        return self._sizes[wrapper]


def release_kv_caches(module: nn.Module) -> None:
    for wrapper in find_wrappers(module):
        wrapper.release_kv_cache()


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error)


@contextmanager
def explain_out_of_memory(micro_batch_tokens: int | None, free_gradients: Callable[[], None]) -> Iterator[None]:
    """Add the remedy to an out-of-memory error, and free the failed pass's memory so that a checkpoint can be saved."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if is_out_of_memory(error):
            traceback.clear_frames(error.__traceback__)
            free_gradients()
            if _REMEDY not in str(error):  # The passes were not retried.
                error.args = (
                    "Out of memory in a forward or backward pass. Lower micro_batch_tokens "
                    f"(now {micro_batch_tokens or 'unset'}), or set gradient_checkpointing=true. {error}",
                )
        raise


def _get_settings(wrapper: ModelWrapper, has_gradients: bool, replays_routing: bool) -> PassSettings:
    is_checkpointed = bool(wrapper.gradient_checkpointing)
    is_compiled = wrapper.backend.compiles_training and not replays_routing
    return PassSettings(wrapper.compute_dtype, has_gradients, is_compiled, is_checkpointed, wrapper.offload_activations)


def _has_linear_memory(wrapper: ModelWrapper) -> bool:
    return wrapper.path == "tree" and not any(layer.params.softcap for layer in wrapper.backend.layers.attention)


def _enable_checkpointing(wrappers: Sequence[ModelWrapper]) -> bool:
    """In a pass with gradients, enable checkpointing where the user has not set it. Return whether anything changed."""
    can_enable = torch.is_grad_enabled() and are_patches_enabled()
    automatic_wrappers = [wrapper for wrapper in wrappers if can_enable and wrapper.gradient_checkpointing is None]
    for wrapper in automatic_wrappers:
        wrapper.gradient_checkpointing = True
    return bool(automatic_wrappers)
