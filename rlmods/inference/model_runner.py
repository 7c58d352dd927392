"""Executes a `Schedule` on the device. It only queues work: the engine reads the sampled tokens later."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import chain
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from rlmods.inference.cuda_graph import CUDAGraphCache
from rlmods.inference.kv_cache import PADDING_SLOT, KVCache
from rlmods.inference.request import Request
from rlmods.inference.schedule import PADDING_ROW, PrefillChunk, Schedule
from rlmods.inference.state_cache import CachedRecurrence, StateCache, StatePrefill
from rlmods.kernels.attention import AttentionFunction, AttentionParams
from rlmods.kernels.decode_attention import DecodeAttention, DecodeBatch
from rlmods.kernels.layer_specs import ModelLayers
from rlmods.kernels.token_sampling import SamplingBatch, compute_top_log_probs
from rlmods.kernels.transfer import copy_to_device
from rlmods.kernels.tree_attention import Segment
from rlmods.models.runner import ForwardRunner

_CACHE_GROWTH = 1.5
_MIN_CACHE_SLOTS = 1024
_STATE_GROWTH = 1.25


class ModelRunner(Protocol):
    def load_weights(self) -> None:
        """Use the model's current weights. The cached keys and values are no longer needed."""

    def execute(self, schedule: Schedule) -> Tensor:
        """Return float32 [steps, channels, rows] on the device, from `sample_step`. Row i is `schedule.decodes[i]`."""

    def release(self) -> None:
        """Free what `load_weights` can rebuild cheaply. The engine calls this when no request is left."""

    def describe(self) -> str:
        """Return how decode steps run, with the reason for any fallback."""


def build_sampling_inputs(requests: Sequence[Request], step_counts: Sequence[int], row_count: int) -> np.ndarray:
    """Return the fields of `SamplingBatch` as [steps, 4, row_count]. This advances each request's generator."""
    inputs = np.ones((max(step_counts), 4, row_count), dtype=np.float32)
    values = np.fromiter(chain.from_iterable([request.sampling_values for request in requests]), np.float32)
    inputs[:, 1:, : len(requests)] = values.reshape(-1, 3).T
    # Reproduce `random.Random.random` in bulk: each result takes 27 and 26 bits from two 32-bit words.
    random_bytes = [request.rng.randbytes(8 * count) for request, count in zip(requests, step_counts, strict=True)]
    words = np.frombuffer(b"".join(random_bytes), dtype="<u4")
    is_active = np.arange(len(inputs)) < np.array(step_counts)[:, None]
    inputs[:, 0, : len(requests)].T[is_active] = ((words[::2] >> 5) * 2.0**26 + (words[1::2] >> 6)) / 2**53
    return inputs


def sample_step(runner: ForwardRunner, logits: Tensor, batch: SamplingBatch, top_count: int) -> Tensor:
    """Return float32 [channels, rows]: token ids, log-probs, and with `top_count` those of `compute_top_log_probs`."""
    tokens, log_probs = runner.kernels.token_sampling(logits, batch)
    output = torch.stack([tokens.float(), log_probs])
    if not top_count:
        return output
    log_probs, top_tokens, top_log_probs = compute_top_log_probs(logits, batch, tokens, log_probs, top_count)
    return torch.cat([output, log_probs[None], top_tokens.T.float(), top_log_probs.T])


class PagedModelRunner:
    """A `ModelRunner` for a model whose only state is the keys, values and recurrent states of `layers`.

    Args:
        create_runner: Returns a `ForwardRunner` on the model's current weights.
        layers: The shapes of what is cached.
        max_slots: The cache grows beyond this only as far as a schedule requires.
        has_separate_head: Whether the output layer can be skipped for prefilled tokens.
        use_cuda_graphs: Whether to capture decode steps, if the kernels allow it.
    """

    def __init__(
        self,
        create_runner: Callable[[], ForwardRunner],
        layers: ModelLayers,
        max_slots: int,
        has_separate_head: bool,
        use_cuda_graphs: bool,
    ) -> None:
        self._create_runner = create_runner
        self._layers = layers
        self._max_slots = max_slots
        self._has_separate_head = has_separate_head
        self._use_cuda_graphs = use_cuda_graphs
        self._runner: ForwardRunner
        self._state: _DeviceState | None = None
        self._graphs: CUDAGraphCache | None = None
        self._graph_key: Hashable = None

    def load_weights(self) -> None:
        runner = self._create_runner()
        self._runner = runner
        self._state = self._state or _DeviceState(self._layers, runner.dtype, runner.device)
        if not (self._use_cuda_graphs and runner.kernels.supports_graph_capture):
            return
        self._graphs = self._graphs or CUDAGraphCache(runner.device)
        graph_key = runner.get_graph_key()
        if graph_key != self._graph_key:
            self._graphs.clear()
        self._graph_key = graph_key

    def release(self) -> None:
        """Keep the CUDA graphs and the KV cache that they address. Without graphs, free the cache for training."""
        del self._runner
        if self._graphs is None:
            self._state = None

    def describe(self) -> str:
        if self._graphs is None:
            return "eager"
        return f"eager ({self._graphs.failure})" if self._graphs.failure else "CUDA graph"

    def execute(self, schedule: Schedule) -> Tensor:
        with self._runner.enter_inference():
            return self._execute(schedule)

    def _execute(self, schedule: Schedule) -> Tensor:
        assert self._state is not None
        self._state.reserve(
            schedule, self._max_slots, on_reallocate=self._graphs.clear if self._graphs else lambda: None
        )
        prefill = _Prefill(schedule.prefills, self._runner) if schedule.prefills else None
        if not schedule.decodes:
            assert prefill is not None
            forward = self._runner.compute_hidden_states if self._has_separate_head else self._runner
            attention = _PagedAttention(self._state.cache, None, prefill)
            recurrence = prefill.states and CachedRecurrence(self._state.states, self._runner, None, prefill.states)
            forward(prefill.tokens[None], attention, recurrence=recurrence, position_ids=prefill.positions[None])
            return torch.zeros(0, 2, 0)

        inputs = self._upload_decodes(schedule)
        copies = [(running.states.source, running.states.slot) for running in schedule.started if running.states]
        state_copies = copy_to_device(np.array(copies), self._runner.device).T if copies else None
        top_count = schedule.top_count
        decode = partial(self.decode, top_count=top_count)
        outputs = None
        for step, step_inputs in enumerate(inputs):
            # A prompt's last token may be an image token, whose embedding is looked up on the host.
            if self._graphs and (step or not schedule.started) and not prefill:
                output = self._graphs.run(decode, step_inputs, variant=top_count)
            else:
                output = decode(step_inputs, prefill, state_copies)
            outputs = output.new_empty(len(inputs), *output.shape) if outputs is None else outputs
            outputs[step] = output
            prefill = state_copies = None
        assert outputs is not None
        return outputs

    def decode(
        self, inputs: Tensor, prefill: _Prefill | None = None, state_copies: Tensor | None = None, top_count: int = 0
    ) -> Tensor:
        """Sample one token per row. `inputs` is [6, rows]: table rows, positions, then the fields of `SamplingBatch`.

        With `inputs` alone, the shapes depend on the number of rows alone, and no value is read on the host.
        """
        assert self._state is not None
        runner = self._runner
        state = self._state
        row_count = inputs.shape[1]
        table_rows, positions = inputs[:2].long()
        tokens = state.last_tokens[table_rows]
        batch = DecodeBatch(state.slot_table, table_rows, positions)
        decode_attention = runner.kernels.decode_attention(batch) if self._layers.attention else None
        attention = _PagedAttention(state.cache, decode_attention, prefill)
        recurrence = None
        if self._layers.states:
            state_prefill = prefill.states if prefill else None
            state_slots = state.state_slots[table_rows]
            recurrence = CachedRecurrence(state.states, runner, state_slots, state_prefill, state_copies)
        if prefill:
            tokens, positions = torch.cat([tokens, prefill.tokens]), torch.cat([positions, prefill.positions])
        with runner.limit_logits(row_count) if prefill and self._has_separate_head else nullcontext():
            output = runner.predict(tokens[None], attention, recurrence=recurrence, position_ids=positions[None])
        sampled = sample_step(runner, output.logits[0, :row_count], SamplingBatch(*inputs[2:]), top_count)
        state.last_tokens[table_rows] = sampled[0].long()
        return sampled

    def _upload_decodes(self, schedule: Schedule) -> Tensor:
        """Write the new slots and tokens to the device, and return the `inputs` of each decode step."""
        assert self._state is not None
        request_count = len(schedule.decodes)
        row_count = _get_bucket_size(request_count) if self._runner.kernels.supports_graph_capture else request_count
        requests = [running.request for running in schedule.decodes]
        sampling_inputs = build_sampling_inputs(requests, schedule.step_counts, row_count)
        steps = np.arange(len(sampling_inputs))
        is_active = steps < np.array(schedule.step_counts)[:, None]
        table_rows = np.where(
            is_active, np.array([running.table_row for running in schedule.decodes])[:, None], PADDING_ROW
        )
        positions = np.where(is_active, np.array(schedule.positions)[:, None] + steps, 0)
        self._state.write(schedule, table_rows[is_active], positions[is_active])

        inputs = np.zeros((len(steps), 6, row_count), dtype=np.float32)  # Exact for integers up to 2**24.
        inputs[:, 0] = PADDING_ROW
        inputs[:, 0, :request_count] = table_rows.T
        inputs[:, 1, :request_count] = positions.T
        inputs[:, 2:] = sampling_inputs
        return copy_to_device(inputs, self._runner.device)


class _DeviceState:
    """The tensors that persist between decode steps, so that a step needs no token from the host.

    Attributes:
        slot_table: [table rows, positions]: the KV cache slot of each token of each running request.
        last_tokens: [table rows]: the input token of each running request's next decode step.
        state_slots: [table rows]: the slot of each running request's recurrent states.
    """

    def __init__(self, layers: ModelLayers, dtype: torch.dtype, device: torch.device) -> None:
        self.cache = KVCache(layers.attention, dtype, device)
        self.states = StateCache(layers.states, device)
        self.slot_table = torch.zeros(1, 1, dtype=torch.int32, device=device)
        self.state_slots = self.slot_table.new_zeros(1, dtype=torch.int64)
        self.last_tokens = self.slot_table.new_zeros(1, dtype=torch.int64)

    def reserve(self, schedule: Schedule, max_slots: int, on_reallocate: Callable[[], None]) -> None:
        """Grow the tensors for `schedule`. `on_reallocate` is called first, since growing can fail halfway."""
        required = schedule.slot_capacity
        if required > self.cache.capacity:
            on_reallocate()
            capacity = min(max(int(_CACHE_GROWTH * required), _MIN_CACHE_SLOTS), max_slots + 1)
            self.cache.grow(capacity if capacity >= required else required + _MIN_CACHE_SLOTS)
        if schedule.state_capacity > self.states.capacity:
            on_reallocate()
            # The first allocation is exact, because the requests of a training step usually arrive together.
            self.states.grow(max(schedule.state_capacity, int(_STATE_GROWTH * self.states.capacity)))
        last_row = max((running.table_row for running in schedule.started), default=0)
        length = max(schedule.positions, default=0) + max(schedule.step_counts, default=0)
        row_count, width = self.slot_table.shape
        if last_row >= row_count or length > width:
            on_reallocate()
            added_rows = max(2 ** (last_row - 1).bit_length() + 1 - row_count, 0)
            added_columns = max(2 ** (length - 1).bit_length() - width, 0)
            self.last_tokens = pad(self.last_tokens, (0, added_rows))
            self.state_slots = pad(self.state_slots, (0, len(self.last_tokens) - len(self.state_slots)))
            self.slot_table = pad(self.slot_table, (0, added_columns, 0, added_rows))

    def write(self, schedule: Schedule, table_rows: np.ndarray, positions: np.ndarray) -> None:
        """Write `schedule.new_slots` at `[table_rows, positions]` of the slot table, and add the started requests."""
        device = self.slot_table.device
        width = self.slot_table.shape[1]
        indices = [table_rows * width + positions]
        slots = [schedule.new_slots]
        for running in schedule.started:
            indices.append(running.table_row * width + np.arange(running.prefilled_count))
            slots.append(np.array(running.slots[: running.prefilled_count], dtype=np.int32))
        flat_indices = copy_to_device(np.concatenate(indices), device)
        self.slot_table.view(-1).index_copy_(0, flat_indices, copy_to_device(np.concatenate(slots), device))
        if schedule.started:
            updates = np.array([(running.table_row, running.context[-1]) for running in schedule.started])
            self.last_tokens.index_copy_(0, *copy_to_device(updates, device).T)
        if state_slots := [(running.table_row, running.states.slot) for running in schedule.started if running.states]:
            self.state_slots.index_copy_(0, *copy_to_device(np.array(state_slots), device).T)


class _Prefill:
    """The chunks of a schedule as one packed sequence. Its attention reads all keys and values from the cache."""

    def __init__(self, chunks: Sequence[PrefillChunk], runner: ForwardRunner) -> None:
        columns = []
        for chunk in chunks:
            positions = np.arange(len(chunk.context_slots) - len(chunk.tokens), len(chunk.context_slots))
            slots = np.where(positions < chunk.cached_length, PADDING_SLOT, chunk.context_slots[positions])
            columns.append([chunk.tokens, positions, slots])
        self.tokens, self.positions, self.slots = copy_to_device(np.concatenate(columns, axis=1), runner.device)
        segments = [Segment(len(chunk.tokens), chunk.context_slots) for chunk in chunks]
        self.attention: AttentionFunction = runner.build_tree_attention(segments)
        self.states = StatePrefill(chunks, runner) if runner.is_recurrent else None


class _PagedAttention:
    """The `AttentionFunction` of one forward pass whose tokens are any decode rows, then any prefill chunks."""

    def __init__(self, cache: KVCache, decode_attention: DecodeAttention | None, prefill: _Prefill | None) -> None:
        self._layers = iter(cache.layers)
        self._decode_attention = decode_attention
        self._prefill = prefill

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        cache = next(self._layers)
        outputs = []
        row_count = len(query) - (len(self._prefill.slots) if self._prefill else 0)
        if self._prefill:  # First, because a decode row may attend to a prompt that this pass prefills.
            cache.keys.index_copy_(0, self._prefill.slots, key[row_count:])
            cache.values.index_copy_(0, self._prefill.slots, value[row_count:])
            outputs.append(self._prefill.attention(query[row_count:], cache.keys, cache.values, params))
        if self._decode_attention:
            states = query[:row_count], key[:row_count], value[:row_count]
            outputs.insert(0, self._decode_attention(*states, cache, params))
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]


def _get_bucket_size(row_count: int) -> int:
    """Round up to one of the row counts that have a CUDA graph: 8, 16, 32, then multiples of 32 or, past 256, 64."""
    if row_count <= 32:
        return max(2 ** (row_count - 1).bit_length(), 8)
    multiple = 32 if row_count <= 256 else 64
    return -(-row_count // multiple) * multiple
