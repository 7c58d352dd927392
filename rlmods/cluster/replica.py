"""The actor that holds one sampler of a `Replicas`."""

import asyncio
import os
from collections.abc import AsyncIterator, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Protocol, runtime_checkable

from rlmods.cluster.actors import DeviceAssignment, deserialize, get_assigned_devices
from rlmods.cluster.metadata import SamplerMetadata
from rlmods.core.sampler import Reply, Sampler, Sampling
from rlmods.utils.errors import WorkerLost
from rlmods.weight_sync.replicated import ReplicaReceiver

_EXIT_DELAY_SECONDS = 1  # So that the callers of pending requests receive the cause.


@runtime_checkable
class PrefillCounter(Protocol):
    """A sampler that counts the prompt tokens it has computed."""

    @property
    def tokens_prefilled(self) -> int: ...


class Replica(ReplicaReceiver):
    """An actor that Ray restarts when it dies. It then has the initial weights, and rejects requests until a sync.

    All calls run on its event loop, and therefore between two decoding steps. The argument `sync_count` of a call is
    the number of syncs that the weights must have had.
    """

    def __init__(self, serialized_factory: bytes, index: int) -> None:
        super().__init__()
        self._startup_error: Exception | None = None
        self._fatal_error: Exception | None = None
        self._conversations: dict[str, tuple[Hashable, ExitStack]] = {}
        try:
            self._sampler: Sampler = deserialize(serialized_factory)(index)
        except Exception as error:  # If it were raised here, the controller would only see a dead actor.
            self._startup_error = error

    async def get_metadata(self, device_count: int = 1) -> tuple[SamplerMetadata, list[DeviceAssignment]]:
        """Return the sampler's metadata and devices, or raise the error that its construction raised."""
        if self._fatal_error:
            await asyncio.Future()  # Ray retries this call on the restarted actor.
        if self._startup_error:
            raise self._startup_error
        return SamplerMetadata.from_sampler(self._sampler), get_assigned_devices(device_count)

    async def sample(self, sync_count: int, prompt: list[int], sampling: Sampling) -> Reply:
        with self._guard_call(sync_count):
            return await self._sampler.sample(prompt, self._resolve_conversation(sampling))

    async def stream(self, sync_count: int, prompt: list[int], sampling: Sampling) -> AsyncIterator[Reply]:
        with self._guard_call(sync_count):
            async for chunk in self._sampler.stream(prompt, self._resolve_conversation(sampling)):
                yield chunk

    async def end_conversation(self, conversation_id: str) -> None:
        if conversation_id in self._conversations:
            _, exit_stack = self._conversations.pop(conversation_id)
            exit_stack.close()

    async def call_sampler(self, sync_count: int, method_name: str, *args: object) -> object:
        with self._guard_call(0 if self._is_syncing else sync_count):
            return getattr(self._sampler, method_name)(*args)

    async def get_tokens_prefilled(self, sync_count: int) -> int:
        with self._guard_call(0 if self._is_syncing else sync_count):
            return self._sampler.tokens_prefilled if isinstance(self._sampler, PrefillCounter) else 0

    @contextmanager
    def _guard_call(self, sync_count: int) -> Iterator[None]:
        """Raise `WorkerLost` if the sampler is unusable. If the block raises it, exit to get restarted."""
        if self._fatal_error:
            raise WorkerLost(str(self._fatal_error))
        if self._startup_error:
            raise WorkerLost(f"The replica has restarted, and failed to build its sampler: {self._startup_error}")
        if self._sync_count < sync_count:
            raise WorkerLost("The replica has restarted, and needs a weight sync.")
        try:
            yield
        except WorkerLost as error:
            self._fatal_error = error
            asyncio.get_running_loop().call_later(_EXIT_DELAY_SECONDS, os._exit, 1)
            raise

    def _resolve_conversation(self, sampling: Sampling) -> Sampling:
        """Replace the controller's conversation id by the sampler's key, which the first turn creates."""
        conversation_id = sampling.conversation
        if not isinstance(conversation_id, str):
            return sampling
        if conversation_id not in self._conversations:
            exit_stack = ExitStack()
            self._conversations[conversation_id] = exit_stack.enter_context(self._sampler.conversation()), exit_stack
        key, _ = self._conversations[conversation_id]
        return replace(sampling, conversation=key)
