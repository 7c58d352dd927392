"""CUDA graphs. A decode step is hundreds of small kernels, which a GPU runs faster than Python can launch them."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from rlmods.kernels.selection import summarize_error
from rlmods.models.compilation import COMPILE_LOCK

_MIN_FREE_BYTES = 2**31  # During a capture, the allocator cannot release its cached blocks.


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: Tensor
    output: Tensor


class CUDAGraphCache:
    """Runs a function eagerly for each new input shape, captures it at the second call, and replays it afterwards."""

    def __init__(self, device: torch.device) -> None:
        self.failure: str | None = None
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._graphs: dict[tuple[torch.Size, int], _Graph | None] = {}
        # All graphs share one memory pool. It stays allocated only while a graph uses it.
        self._last_graph: torch.cuda.CUDAGraph | None = None

    def run(self, function: Callable[[Tensor], Tensor], inputs: Tensor, variant: int = 0) -> Tensor:
        """Return `function(inputs)`, which the next call may overwrite. Each `variant` of it has its own graphs."""
        key = inputs.shape, variant
        if self.failure or key not in self._graphs:
            self._graphs[key] = None
            return function(inputs)
        with torch.cuda.device(self._device):
            try:
                captured = self._graphs[key] or self._capture(function, inputs)
                self._graphs[key] = captured
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:  # A capture executes nothing, so the step can still run eagerly.
                self.failure = summarize_error(error)
                warnings.warn(f"CUDA graphs are disabled. The fallback is eager mode ({self.failure}).", stacklevel=1)
                return function(inputs)
            captured.inputs.copy_(inputs)
            captured.graph.replay()
        return captured.output

    def clear(self) -> None:
        """Drop all graphs. Call this when the function's control flow or the address of one of its tensors changes."""
        self._graphs.clear()

    def _capture(self, function: Callable[[Tensor], Tensor], inputs: Tensor) -> _Graph:
        """Capture without `torch.cuda.graph`, which empties the allocator's cache every time."""
        graph = torch.cuda.CUDAGraph()
        inputs = inputs.clone()
        with COMPILE_LOCK, _pause_garbage_collection(), torch.cuda.stream(self._stream):
            if torch.cuda.mem_get_info()[0] < _MIN_FREE_BYTES:
                torch.cuda.empty_cache()
            pool = self._last_graph.pool() if self._last_graph else None
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                output = function(inputs)
            finally:
                graph.capture_end()
        self._last_graph = graph
        return _Graph(graph, inputs, output)


@contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """Disable the collector, because destroying another graph, such as a deleted wrapper's, invalidates a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
