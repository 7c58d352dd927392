"""The inference engine: drives a scheduler and a model runner from an asyncio event loop."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rlmods.inference.model_runner import ModelRunner
from rlmods.inference.request import Conversation, Request
from rlmods.inference.schedule import Schedule
from rlmods.inference.scheduler import Scheduler, SchedulerConfig
from rlmods.kernels.transfer import HostCopy


@dataclass
class EngineStats:
    peak_usage: float = 0.0
    """The largest fraction of `SchedulerConfig.max_slots` that was allocated."""
    preemption_count: int = 0
    decode_step: str = "not run"
    """The last result of `ModelRunner.describe`."""


class _PendingOutput(NamedTuple):
    schedule: Schedule
    output: HostCopy
    version: int


class Engine:
    """Serves one event loop at a time, from `start` until it has no request and no open conversation.

    If a schedule has several decode steps, the next schedule is queued on the device before the tokens of the previous
    one are read, so the host's work overlaps the device's.

    Args:
        runner: Executes each schedule on the device.
        config: The scheduler's limits.
        get_version: Returns the version of the weights, which each sampled token records.
    """

    def __init__(self, runner: ModelRunner, config: SchedulerConfig, get_version: Callable[[], int]) -> None:
        self.runner = runner
        self.config = config
        self._get_version = get_version
        self._scheduler = Scheduler(config)
        self._pending: _PendingOutput | None = None
        self._next_step: asyncio.Handle | None = None
        self._conversation_count = 0
        self._on_stop: Callable[[], None] | None = None

    def start(self, stats: EngineStats, on_stop: Callable[[], None]) -> None:
        """Bind the engine to the running loop. The weights may have changed since it stopped."""
        self.runner.load_weights()
        self._loop = asyncio.get_running_loop()
        self.stats = stats
        self._on_stop = on_stop

    def submit(self, request: Request) -> None:
        self._scheduler.add(request)
        self._request_step()

    @contextmanager
    def open_conversation(self) -> Iterator[Conversation]:
        """Keep the engine running, and the conversation's KV cache if there is memory, until the block ends."""
        conversation = Conversation()
        self._conversation_count += 1
        try:
            yield conversation
        finally:
            conversation.is_open = False
            self._conversation_count -= 1
            self._scheduler.evict(conversation)
            self.stop_if_idle()

    def restart(self) -> None:
        """Load changed weights. Running requests keep their tokens, and are prefilled again."""
        self._scheduler.invalidate_cache()
        self.runner.load_weights()

    def stop_if_idle(self) -> None:
        if self._on_stop is None or self._conversation_count or self._scheduler.has_unfinished():
            return
        if self._next_step:
            self._next_step.cancel()
        on_stop = self._on_stop
        self._on_stop = None
        self._next_step = None
        self._reset_scheduler()
        self.runner.release()
        on_stop()

    def _reset_scheduler(self) -> None:
        self._scheduler = Scheduler(self.config)
        self._pending = None

    def _request_step(self) -> None:
        """Run one schedule per iteration of the event loop, so that episodes and new requests run in between."""
        self._next_step = self._next_step or self._loop.call_soon(self._run_step)

    def _run_step(self) -> None:
        self._next_step = None
        try:
            self._step()
        except BaseException as error:
            for request in self._scheduler.get_unfinished():
                request.future.set_exception(error)
            self._reset_scheduler()
        if self._scheduler.has_unfinished():
            self._request_step()
        else:
            self.stop_if_idle()

    def _step(self) -> None:
        scheduler = self._scheduler
        ready_output = self._pending
        preemption_count = scheduler.preemption_count
        schedule = scheduler.schedule()
        self.stats.preemption_count += scheduler.preemption_count - preemption_count
        self.stats.peak_usage = max(self.stats.peak_usage, scheduler.used_count / self.config.max_slots)
        self._pending = None
        if schedule.prefills or schedule.decodes:
            self._pending = _PendingOutput(schedule, HostCopy(self.runner.execute(schedule)), self._get_version())
            self.stats.decode_step = self.runner.describe()
        if self.config.decode_steps == 1:
            ready_output = self._pending
            self._pending = None
        if ready_output:
            self._deliver_tokens(ready_output)

    def _deliver_tokens(self, pending: _PendingOutput) -> None:
        """Wait for the sampled tokens to reach the host, and append them to their requests."""
        schedule = pending.schedule
        output = pending.output.wait().numpy()[:, :, : len(schedule.decodes)].transpose(1, 2, 0)
        tokens, log_probs = output[:2]
        is_active = np.arange(tokens.shape[1]) < np.array(schedule.step_counts)[:, None]
        if not np.isfinite(log_probs[is_active]).all():
            raise FloatingPointError("The model's logits are not finite. Its weights have diverged or are corrupt.")
        if len(output) > 2:
            _record_top_tokens(schedule, output[2:], log_probs)
        rows = zip(schedule.decodes, schedule.step_counts, tokens.astype(int).tolist(), log_probs.tolist(), strict=True)
        for running, step_count, row_tokens, row_log_probs in rows:
            request = running.request
            if not request.future.done():
                request.append_tokens(row_tokens[:step_count], row_log_probs, pending.version)


def _record_top_tokens(schedule: Schedule, output: np.ndarray, log_probs: np.ndarray) -> None:
    """Pass the top tokens to the requests that need them, and replace their `log_probs` by those after filtering.

    `output` is [1 + 2 * count, rows, steps]: the channels that `sample_step` appends.
    """
    top_tokens, top_log_probs = np.split(output[1:].transpose(1, 2, 0), 2, axis=2)
    for row, (running, step_count) in enumerate(zip(schedule.decodes, schedule.step_counts, strict=True)):
        recorder = running.request.top_tokens
        if recorder.width:
            log_probs[row] = output[0, row]
            entries = row, slice(step_count), slice(recorder.width)
            recorder.add(top_tokens[entries], top_log_probs[entries])
