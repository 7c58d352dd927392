"""Makes the routers of a mixture of experts select the experts that the sampler selected.

Only the result of a router's `topk` is replaced. The router's own code still computes the weights of those experts
from its logits, so it receives a gradient.
"""

import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rlmods.core.token_records import EXPERTS_KEY, TokenRecord
from rlmods.kernels.transfer import copy_to_device
from rlmods.models.patches import Forward, Forwards, check_patches_enabled
from rlmods.utils.errors import InputError

_NO_EXPERT = -1
_LAYER_INDEX = re.compile(r"\.(\d+)\.")


class RoutingReplay:
    """The recorded routing of the rows of one micro-batch.

    Args:
        rows: The input tokens of each row.
        records: The `sample_experts` of each row. A row may have none.
        device: The device of the forward passes.
    """

    def __init__(self, rows: Sequence[np.ndarray], records: Sequence[TokenRecord | None], device: torch.device) -> None:
        self._rows = rows
        self._records = {row_index: record for row_index, record in enumerate(records) if record}
        self._device = device

    def gather_experts(self, node_indices: Mapping[int, np.ndarray], node_count: int) -> Tensor | None:
        """Return the experts of a forward pass, int16 [node_count, layers, experts per token], if any are recorded.

        Args:
            node_indices: By row index, the index in the pass of each input token, or a negative value for a cached
                token. A token that several rows share takes the routing of the last of them.
            node_count: The number of tokens in the pass. Those without a record get -1.
        """
        routing = None
        for row_index, indices in node_indices.items():
            if not (record := self._records.get(row_index)):
                continue
            if routing is None:
                routing = np.full((node_count, *record.values.shape[1:]), _NO_EXPERT, np.int16)
            nodes = indices[np.flatnonzero(record.counts[1 : len(indices) + 1])]
            routing[nodes[nodes >= 0]] = record.values[: len(nodes)][nodes >= 0]
        return None if routing is None else copy_to_device(routing, self._device)

    def gather_prefix_experts(self, prefix: np.ndarray, node_indices: np.ndarray, node_count: int) -> Tensor | None:
        """Like `gather_experts`, for a pass on the tokens `prefix`, which some of the rows may start with."""
        row_indices = [index for index in self._records if np.array_equal(self._rows[index][: len(prefix)], prefix)]
        return self.gather_experts(dict.fromkeys(row_indices[-1:], node_indices), node_count)


def build_router_forwards(model: nn.Module, routing: Tensor) -> Forwards:
    """Return a `forward` for each router that selects `routing`, the result of `RoutingReplay.gather_experts`."""
    check_patches_enabled("Routing replay")
    forwards: Forwards = {}
    for name, block in model.named_modules():
        children = dict(block.named_children())
        router = children.get("gate") or children.get("router")
        if router is None or "experts" not in children:
            continue
        expert_count = _count_experts(children["experts"])
        layer_index = int(_LAYER_INDEX.findall(f".{name}.")[0])
        if layer_index >= routing.shape[1]:
            raise _build_mismatch_error(f"it has {routing.shape[1]} layers, and {name} is in layer {layer_index}")
        forwards[router] = partial(_run_router, router, router.forward, routing[:, layer_index], expert_count)
    if not forwards:
        raise _build_mismatch_error(f"{type(model).__name__} has no router")
    return forwards


def _count_experts(experts: nn.Module) -> int:
    """Return the number of experts on all ranks. Expert parallelism sets `num_experts` to the local number."""
    counts = [vars(module).get("num_experts", 0) for module in experts.modules()]  # An adapter may wrap the experts.
    return max(counts + [len(weight) for weight in experts.parameters() if weight.ndim == 3])


class _TopKReplay(TorchFunctionMode):
    """Replaces each `topk` that selects experts. A router may also call `topk` to select groups of experts."""

    def __init__(self, experts: Tensor, expert_count: int) -> None:
        super().__init__()
        self._experts = experts
        self._expert_count = expert_count
        self.has_replayed = False

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        result = function(*args, **(kwargs or {}))
        if not (isinstance(result, torch.return_types.topk) and result.indices.shape == self._experts.shape):
            return result
        scores = args[0]
        if not isinstance(scores, Tensor) or scores.shape[1] != self._expert_count:
            return result
        self.has_replayed = True
        indices = torch.where(self._experts == _NO_EXPERT, result.indices, self._experts)
        return torch.return_types.topk((scores.gather(1, indices), indices))


def _run_router(
    router: nn.Module, forward: Forward, experts: Tensor, expert_count: int, /, *args: object, **kwargs: object
) -> object:
    with _TopKReplay(experts, expert_count) as replay:
        output = forward(*args, **kwargs)
    if not replay.has_replayed:
        warnings.warn(
            f"{type(router).__name__} does not select {experts.shape[1]} of {expert_count} experts with topk, so it "
            "ignores the sampler's routing.",
            stacklevel=1,
        )
    return output


def _build_mismatch_error(cause: str) -> InputError:
    return InputError(
        f"The batch's {EXPERTS_KEY!r} cannot be replayed on this model: {cause}. Pass batch.exclude({EXPERTS_KEY!r}), "
        "or set the vLLM option enable_return_routed_experts=false."
    )
