"""Decoding through the model's own cache, for models whose state is more than keys and values."""

from collections import defaultdict
from collections.abc import Callable, Container, Sequence
from inspect import signature
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from rlmods.inference.model_runner import build_sampling_inputs, sample_step
from rlmods.inference.request import Request
from rlmods.inference.schedule import Schedule
from rlmods.kernels.token_sampling import SamplingBatch
from rlmods.kernels.transfer import copy_to_device
from rlmods.models.runner import ForwardRunner, build_encoder_inputs
from rlmods.models.trainable import unwrap_peft_model


class _DecodeBatch:
    """Requests that started together with contexts of one length, so they never need padding."""

    def __init__(self, requests: list[Request], runner: ForwardRunner, options: dict[str, Any]) -> None:
        self.requests = requests
        self._runner = runner
        self._options = options
        self._cache: dict[str, Cache] = {}

    def compute_logits(self) -> Tensor:
        """Return the [requests, vocabulary size] logits of the next token."""
        if self._cache:
            return self._run_model([[request.last_token] for request in self.requests])
        # The first step. A model that returns no cache reads its whole context at every step.
        contexts = [tuple(request.get_context().tolist()) for request in self.requests]
        unique_contexts = {context: index for index, context in enumerate(dict.fromkeys(contexts))}
        logits = self._run_model(list(unique_contexts))
        source_rows = [unique_contexts[context] for context in contexts]
        self._select_rows(source_rows)
        return logits[source_rows]

    def retain(self, requests: Container[Request]) -> None:
        """Remove the rows whose request is not in `requests`."""
        rows = [row for row, request in enumerate(self.requests) if request in requests]
        if 0 < len(rows) < len(self.requests):
            self._select_rows(rows)
        self.requests = [self.requests[row] for row in rows]

    def _run_model(self, rows: Sequence[Sequence[int]]) -> Tensor:
        tokens = torch.tensor(rows, device=self._runner.device)
        # No mask: nothing is padded, and models differ in whether it covers the cached tokens.
        output = self._runner.predict(tokens, use_cache=True, **self._cache, **self._options)
        self._cache = {name: value for name, value in output.items() if isinstance(value, Cache)}
        return output.logits[:, -1]

    def _select_rows(self, rows: list[int]) -> None:
        for cache in self._cache.values():
            cache.reorder_cache(torch.tensor(rows, device=self._runner.device))


class _EncoderDecoderBatch(_DecodeBatch):
    """Requests that started together with completions of one length. Their prompts may differ in length."""

    def __init__(self, requests: list[Request], runner: ForwardRunner) -> None:
        super().__init__(requests, runner, runner.encode([request.prompt for request in requests]))

    def compute_logits(self) -> Tensor:
        completions = [[self._runner.decoder_start_token_id, *request.completion.tokens] for request in self.requests]
        return self._run_model([tokens[-1:] for tokens in completions] if self._cache else completions)

    def _select_rows(self, rows: list[int]) -> None:
        super()._select_rows(rows)
        self._options = build_encoder_inputs(self._options["encoder_outputs"][0], self._options["attention_mask"], rows)


class PlainModelRunner:
    """A `ModelRunner` that takes each step's input tokens from the host, so a schedule must have one decode step."""

    def __init__(self, create_runner: Callable[[], ForwardRunner]) -> None:
        self._create_runner = create_runner
        self._runner: ForwardRunner
        self._batches: list[_DecodeBatch] = []

    def load_weights(self) -> None:
        self._runner = self._create_runner()
        self._batches = []

    def release(self) -> None:
        del self._runner
        self._batches = []

    def describe(self) -> str:
        return "eager"

    def execute(self, schedule: Schedule) -> Tensor:
        with self._runner.enter_inference():
            return self._execute(schedule)

    def _execute(self, schedule: Schedule) -> Tensor:
        requests = [running.request for running in schedule.decodes]
        started = [running.request for running in schedule.started]
        continuing = set(requests).difference(started)
        for batch in self._batches:
            batch.retain(continuing)
        self._batches = [batch for batch in self._batches if batch.requests] + self._create_batches(started)

        batched_requests = (request for batch in self._batches for request in batch.requests)
        row_indices = {request: index for index, request in enumerate(batched_requests)}
        logits = torch.cat([batch.compute_logits() for batch in self._batches])
        logits = logits[[row_indices[request] for request in requests]]
        inputs = build_sampling_inputs(requests, schedule.step_counts, len(requests))[0]
        sampling_batch = SamplingBatch(*copy_to_device(inputs, self._runner.device))
        return sample_step(self._runner, logits, sampling_batch, schedule.top_count)[None]

    def _create_batches(self, requests: Sequence[Request]) -> list[_DecodeBatch]:
        runner = self._runner
        by_length: dict[int, list[Request]] = defaultdict(list)
        for request in requests:
            decoder_length = len(request.completion.tokens) + (0 if runner.has_encoder else len(request.prompt))
            by_length[decoder_length].append(request)
        if runner.has_encoder or not requests:
            return [_EncoderDecoderBatch(group, runner) for group in by_length.values()]
        accepts_logits_to_keep = "logits_to_keep" in signature(unwrap_peft_model(runner.model).forward).parameters
        options = {"logits_to_keep": 1} if accepts_logits_to_keep else {}
        return [_DecodeBatch(group, runner, options) for group in by_length.values()]
