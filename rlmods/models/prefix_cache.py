"""Computes a prompt prefix once for all the micro-batches that start with it."""

from collections.abc import Hashable, Iterator, Sequence
from itertools import repeat
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from rlmods.kernels.attention import AttentionFunction, AttentionParams
from rlmods.kernels.recurrence import RecurrenceFunction, RecurrentInputs
from rlmods.kernels.tree_recurrence import TreeRecurrence
from rlmods.models.prefix_tree import PrefixTree

if TYPE_CHECKING:
    from rlmods.models.runner import ForwardRunner


class SharedPrefix:
    """A prefix of several micro-batches, with a KV cache for each model that runs on them: a policy and its critic.

    After the last of those micro-batches, call `backward` if gradients are enabled, and then `release`. A prefix must
    get both calls before its parent does.

    Args:
        tokens: The whole prefix, including the tokens of `parent`.
        parent: A shorter shared prefix that this one extends.
        is_collective: Whether other ranks run passes of the same sharded layers at the same time. The forward pass
            then runs even if no row starts with the prefix, and the backward pass runs through every layer.
    """

    def __init__(self, tokens: np.ndarray, parent: SharedPrefix | None = None, is_collective: bool = False) -> None:
        self.tokens = tokens
        self.parent = parent
        self.is_collective = is_collective
        self._caches: dict[Hashable, SharedPrefixCache] = {}

    def find_cache(
        self, owner: Hashable, runner: ForwardRunner, rows: Sequence[np.ndarray], first_output_position: int
    ) -> SharedPrefixCache | None:
        """Return the KV cache of the model `owner` for this prefix, or for its longest ancestor that suits `rows`."""
        parent_cache = self.parent.find_cache(owner, runner, rows, first_output_position) if self.parent else None
        cache = self._get_cache(owner)
        if self.is_collective:
            cache.compute_states(runner)
        return cache if self._matches(rows, first_output_position) else parent_cache

    def backward(self) -> None:
        """Run the prefix's backward pass, with the gradients that its micro-batches have accumulated."""
        for cache in self._caches.values():
            cache.backward()

    def release(self) -> None:
        """Free the keys and values."""
        self._caches.clear()

    def _get_cache(self, owner: Hashable) -> SharedPrefixCache:
        if owner not in self._caches:
            parent_cache = self.parent._get_cache(owner) if self.parent else None
            self._caches[owner] = SharedPrefixCache(self.tokens, parent_cache, self.is_collective)
        return self._caches[owner]

    def _matches(self, rows: Sequence[np.ndarray], first_output_position: int) -> bool:
        """Return whether the prefix starts every row, and ends before the first position whose output is needed."""
        length = len(self.tokens)
        if length > first_output_position:
            return False
        return all(len(row) > length and (row[:length] == self.tokens).all() for row in rows)


class DummyPrefix(SharedPrefix):
    """Runs passes on two tokens, only to join the collective calls of another rank's prefix. No row uses it."""

    def __init__(self, parent: SharedPrefix | None) -> None:
        super().__init__(np.zeros(2, dtype=np.int64), parent, is_collective=True)

    def _get_cache(self, owner: Hashable) -> SharedPrefixCache:
        return self._caches.setdefault(owner, SharedPrefixCache(self.tokens, None, is_collective=True))

    def _matches(self, rows: Sequence[np.ndarray], first_output_position: int) -> bool:
        return False


class SharedPrefixCache:
    """One model's keys, values and final recurrent states of a prefix, computed on first use in that gradient mode.

    Gradients accumulate on detached copies, and `backward` propagates them through the prefix once.
    """

    def __init__(self, tokens: np.ndarray, parent: SharedPrefixCache | None, is_collective: bool = False) -> None:
        self.tokens = tokens
        self.parent = parent
        self._is_collective = is_collective
        # The keys and the values of each layer, alternating, then the recurrent states.
        self._states: list[Tensor] = []
        self._detached_states: list[Tensor] = []
        self._kv_count = 0
        self._hidden_states: Tensor | None = None

    def backward(self) -> None:
        pairs = zip(self._states, self._detached_states, strict=True)
        roots = [(state, detached.grad) for state, detached in pairs if detached.grad is not None]
        if self._hidden_states is not None:  # FSDP gathers a layer's weights when its output receives a gradient.
            roots.append((self._hidden_states, torch.zeros_like(self._hidden_states)))
        torch.autograd.backward([output for output, _ in roots], [gradient for _, gradient in roots])

    def prepend_to(self, runner: ForwardRunner, attention: AttentionFunction) -> CachedPrefixAttention:
        """Wrap the `attention` of one forward pass, so that its tokens also attend to the prefix."""
        self.compute_states(runner)
        return CachedPrefixAttention(attention, self._detached_states[: self._kv_count])

    def resume(self, recurrence: TreeRecurrence, saved_states: list[Tensor] | None = None) -> RecurrenceFunction:
        """After `prepend_to`, return `recurrence` for one forward pass that starts from the prefix's final states."""
        return _bind_states(recurrence, iter(self._detached_states[self._kv_count :]), saved_states)

    def compute_states(self, runner: ForwardRunner) -> None:
        """Run the prefix's forward pass, unless it has run."""
        if self._detached_states:
            return
        tree = PrefixTree([self.tokens], runner.device, len(self.parent.tokens) if self.parent else 0)
        tree_attention = runner.build_tree_attention(tree.segments)

        def record_and_attend(query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
            self._states += [key, value]
            return tree_attention(query, key, value, params)

        attention = self.parent.prepend_to(runner, record_and_attend) if self.parent else record_and_attend
        final_states: list[Tensor] = []
        recurrence = None
        if runner.is_recurrent:
            kernel = runner.build_tree_recurrence(tree.build_branches(), saved_tokens=[len(tree.tokens) - 1])
            recurrence = (
                self.parent.resume(kernel, final_states)
                if self.parent
                else _bind_states(kernel, repeat(None), final_states)
            )
        positions = tree.positions[None]
        replay = runner.routing_replay
        routing = replay.gather_prefix_experts(self.tokens, tree.paths[0], len(tree.tokens)) if replay else None
        hidden = runner.compute_hidden_states(
            tree.tokens[None], attention, recurrence=recurrence, position_ids=positions, routing=routing
        )
        if self._is_collective and hidden.requires_grad:
            self._hidden_states = hidden
        self._kv_count = len(self._states)
        self._states += final_states
        self._detached_states = [state.detach().requires_grad_(state.requires_grad) for state in self._states]


def _bind_states(
    recurrence: TreeRecurrence, initial_states: Iterator[Tensor | None], saved_states: list[Tensor] | None
) -> RecurrenceFunction:
    """Return a function whose calls each take the next of `initial_states`, and append to `saved_states`."""

    def run_next_layer(inputs: RecurrentInputs) -> Tensor:
        output, states = recurrence.run(inputs, next(initial_states))
        if saved_states is not None:
            saved_states.append(states)
        return output

    return run_next_layer


class CachedPrefixAttention:
    """An `AttentionFunction` for one forward pass. `states` alternates the prefix's keys and values of each layer."""

    def __init__(self, attention: AttentionFunction, states: Sequence[Tensor]) -> None:
        self.attention = attention
        self._states = iter(states)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        return self.bind_next_layer()(query, key, value, params)

    def bind_next_layer(self) -> LayerPrefixAttention:
        return LayerPrefixAttention(self.attention, next(self._states), next(self._states))


class LayerPrefixAttention:
    """A stateless `AttentionFunction` that prepends one layer's prefix to the keys and values of the pass."""

    def __init__(self, attention: AttentionFunction, keys: Tensor, values: Tensor) -> None:
        self.attention = attention
        self.keys = keys
        self.values = values

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        return self.attention(query, torch.cat([self.keys, key]), torch.cat([self.values, value]), params)
