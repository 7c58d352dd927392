"""A sampler that distributes its requests over replicas on Ray."""

from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Concatenate, Self

import ray
from ray.actor import ActorHandle
from ray.exceptions import GetTimeoutError, RayError
from tensordict import TensorDict
from torch import Tensor

from rlmods.cluster.actors import RESTARTING_ASYNC_ACTOR, ActorGroup, DeviceAssignment, resolve_device_type, serialize
from rlmods.cluster.metadata import SamplerMetadata
from rlmods.cluster.remote_calls import call_after_restart, call_remote, unwrap_error
from rlmods.cluster.replica import Replica
from rlmods.cluster.replica_pool import ReplicaPool, ReplicaStatus
from rlmods.cluster.routing import RoutedConversation, Router
from rlmods.core.sampler import Reply, Sampler, Sampling
from rlmods.core.scorer import RemoteScorer
from rlmods.inference.vllm.wrapper import VLLMWrapper
from rlmods.utils.errors import WorkerLost, check_at_least
from rlmods.weight_sync.receiver import WeightReceiver
from rlmods.weight_sync.replicated import ReplicaReceiver, ReplicatedReceiver

_CLOSE_TIMEOUT_SECONDS = 10


class Replicas(RemoteScorer, ReplicatedReceiver):
    """A sampler that routes each request to one of several replicas on Ray. Called on a batch, it writes `log_probs`.

    If a replica dies, its requests go to the others. Ray restarts it, and it serves again after the next weight sync.

    Args:
        build: A function from a replica's index to its sampler, which runs in the replica's process.
        num_replicas: The number of replicas.
        num_devices: The number of devices for each replica, on one node.
        routing: "prefix" keeps a group on one replica, "requests" and "cache" select the replica with the fewest
            requests or KV cache tokens, and "round_robin" cycles through them.
        device: "cpu" or "cuda". By default "cuda" if the cluster has a GPU.
        timeout: The seconds that a replica may take to start or to send its next response, before it counts as dead.

    Example:
        >>> from rlmods import Replicas
        >>> from rlmods.testing import ScriptedSampler
        >>> with Replicas(lambda index: ScriptedSampler(f"Replica {index}"), device="cpu") as sampler:
        ...     batch = sampler.generate("Hello")
        >>> batch["history"][0].completion
        'Replica 0'
    """

    def __init__(
        self,
        build: Callable[[int], Sampler],
        num_replicas: int = 1,
        *,
        num_devices: int = 1,
        routing: str = "prefix",
        device: str | None = None,
        timeout: float = 1800,
    ) -> None:
        check_at_least(1, num_replicas=num_replicas, num_devices=num_devices)
        super().__init__()
        self._router = Router(routing, num_replicas)
        serialized_factory = serialize(build, "The sampler")
        actors = ActorGroup(num_replicas, resolve_device_type(device), "sampler", num_devices)
        actors.start(Replica, lambda index: (serialized_factory, index), **RESTARTING_ASYNC_ACTOR)
        self._actors: ActorGroup | None = actors  # None in a pickled copy, which does not own the replicas.
        self._pool = ReplicaPool(actors.handles, timeout)
        references = [call_remote(handle, Replica.get_metadata, num_devices) for handle in self.handles]
        try:
            responses = ray.get(references, timeout=timeout)
        except RayError as error:
            self.close()
            raise unwrap_error(error) from None
        self._apply_metadata([metadata for metadata, _ in responses])
        self._num_devices = num_devices

    @property
    def handles(self) -> list[ActorHandle]:
        return self._pool.handles

    @property
    def timeout(self) -> float:
        """The seconds without a response after which a replica counts as dead."""
        return self._pool.timeout

    @timeout.setter
    def timeout(self, seconds: float) -> None:
        self._pool.timeout = seconds

    @property
    def routing(self) -> str:
        """The routing strategy. It can be changed between batches."""
        return self._router.strategy

    @routing.setter
    def routing(self, strategy: str) -> None:
        self._router = Router(strategy, len(self.handles))

    @property
    def live_replicas(self) -> list[int]:
        """The indices of the replicas that accept requests."""
        return self._pool.live_indices

    @property
    def tokens_prefilled(self) -> int:
        """The number of prompt tokens that the live replicas have computed, excluding prefix cache hits."""
        return sum(self._pool.call_live(Replica.get_tokens_prefilled, self._sync_count))

    def get_device_assignments(self) -> list[DeviceAssignment]:
        """Return the current devices of all replicas. A replica whose node was lost restarts on another."""
        references = [call_after_restart(handle, Replica.get_metadata, self._num_devices) for handle in self.handles]
        try:
            responses = ray.get(references, timeout=self._pool.get_restart_timeout())
        except GetTimeoutError:
            raise WorkerLost(
                f"A colocated replica has not restarted within timeout={self.timeout:g} seconds. "
                "Check that the cluster has replaced its lost nodes."
            ) from None
        except RayError as error:
            raise unwrap_error(error) from None
        return [assignment for _, assignments in responses for assignment in assignments]

    async def sample(self, prompt: Sequence[int], sampling: Sampling) -> Reply:
        while True:  # Retry on another replica until one succeeds, or none is live.
            with self._route_request(prompt, sampling) as index, self._pool.catch_failure(index):
                arguments = self._sync_count, list(prompt), _detach_conversation(sampling)
                async with self._pool.semaphores[index].acquire():
                    if index in self.live_replicas:
                        reference = call_remote(self.handles[index], Replica.sample, *arguments)
                        return await self._pool.wait_for_completion(index, reference)

    async def stream(self, prompt: Sequence[int], sampling: Sampling) -> AsyncIterator[Reply]:
        with self._route_request(prompt, sampling) as index, self._pool.catch_failure(index):
            arguments = self._sync_count, list(prompt), _detach_conversation(sampling)
            chunk_references = call_remote(self.handles[index], Replica.stream, *arguments)
            try:
                while (chunk := await self._pool.wait_for_chunk(chunk_references)) is not None:
                    yield chunk
                return
            finally:
                ray.cancel(chunk_references)
        raise WorkerLost("The replica died while it was streaming a completion.")

    @contextmanager
    def conversation(self, group: Hashable = None) -> Iterator[Hashable]:
        conversation = RoutedConversation(group)
        try:
            yield conversation
        finally:
            if self.weight_format == "wrapper":  # vLLM keeps no state for a conversation.
                for index in conversation.replica_indices:
                    call_remote(self.handles[index], Replica.end_conversation, conversation.id)

    def log_probs(self, batch: TensorDict) -> Tensor:
        method_name = WeightReceiver.log_probs.__name__
        while True:
            with self._route_request([], Sampling()) as index, self._pool.catch_failure(index):
                reference = call_remote(self.handles[index], Replica.call_sampler, self._sync_count, method_name, batch)
                return ray.get(reference, timeout=self.timeout)

    def offload(self) -> None:
        self._release_devices(Sampler.offload)

    def discard(self) -> None:
        self._release_devices(Sampler.discard)

    def reload(self, cache: bool = True) -> None:
        self._pool.call_live(Replica.call_sampler, self._sync_count, Sampler.reload.__name__, cache)
        self.is_offloaded &= not cache

    def close(self) -> None:
        """Terminate the replicas, and release their devices. The end of a `with` block does this too."""
        if self._actors:
            handles = [self.handles[index] for index in self.live_replicas]
            with suppress(RayError):
                references = [
                    call_remote(handle, Replica.call_sampler, 0, Sampler.close.__name__) for handle in handles
                ]
                ray.get(references, timeout=_CLOSE_TIMEOUT_SECONDS)
            self._actors.close()
        self._actors = None
        self._pool.clear()

    def get_host_address(self) -> str:
        return ray.util.get_node_ip_address()

    def get_status(self) -> ReplicaStatus:
        return ReplicaStatus(self._sync_count, dict(self._pool.restarts))

    def apply_status(self, status: ReplicaStatus) -> None:
        """Update a pickled copy. The controller's syncs may have readmitted the replicas that the copy saw fail."""
        if status.sync_count > self._sync_count:
            self._sync_count = status.sync_count
            self._pool.restarts = {}
        if status.sync_count == self._sync_count:
            self._pool.restarts |= status.restarts

    def __getstate__(self) -> dict[str, object]:
        """A pickled copy sends its requests to the same replicas, but neither owns nor syncs them."""
        return vars(self) | {"_actors": None, "resync": None}

    def _apply_metadata(self, replica_metadata: Sequence[SamplerMetadata]) -> None:
        metadata = replica_metadata[0]
        self.tokenizer = metadata.tokenizer
        self.version = metadata.version
        self.model_type = metadata.model_type
        self.end_tokens = metadata.end_tokens
        self.returns_unfiltered_log_probs = metadata.returns_unfiltered_log_probs
        self.precision = metadata.precision
        self.weight_format = metadata.weight_format
        self.transfer = metadata.transfer
        # Each vLLM engine fits its context to its own KV cache.
        context_lengths = [metadata.context_length for metadata in replica_metadata if metadata.context_length]
        self.context_length = min(context_lengths, default=None)

    @contextmanager
    def _route_request(self, prompt: Sequence[int], sampling: Sampling) -> Iterator[int]:
        if not self._sync_count:  # Before the first sync, a restarted replica has the same weights as the others.
            self._pool.readmit_restarted()
        conversation = sampling.conversation if isinstance(sampling.conversation, RoutedConversation) else None
        live_indices = self._pool.require_live_indices()
        with self._router.route_request(prompt, sampling.max_new_tokens, conversation, live_indices) as index:
            yield index

    def _release_devices(self, method: Callable[[Sampler], None]) -> None:
        self.is_offloaded = True
        with suppress(WorkerLost):  # The next sync readmits the replicas, or raises it.
            self._pool.call_live(Replica.call_sampler, 0, method.__name__)
        # A restarting replica is about to allocate its device, so it must release it too.
        self._pool.call_restarting(Replica.call_sampler, 0, method.__name__)

    def _call_replicas[**P, R](
        self, method: Callable[Concatenate[ReplicaReceiver, P], Awaitable[R]], *args: P.args, **kwargs: P.kwargs
    ) -> list[R]:
        return self._pool.call_live(method, *args, **kwargs)

    def _readmit_replicas(self) -> None:
        self._pool.readmit_restarted()

    def _share_content(self, content: bytes) -> bytes:
        return ray.put(content)


class AsyncVLLM(Replicas):
    """`Replicas` of a `VLLMWrapper`. Create it with `from_pretrained`.

    Args:
        build: A function from a replica's index to its `VLLMWrapper`.
        num_replicas: The number of vLLM engines.
        num_devices: The tensor parallel size of each engine.
        routing: The routing strategy, as for `Replicas`.
        device: "cpu" or "cuda". By default "cuda" if the cluster has a GPU.
        timeout: The seconds that an engine may take to start or to send its next response, before it counts as dead.

    Example:
        >>> from rlmods import AsyncVLLM
        >>> from rlmods.testing import tiny_model, tiny_tokenizer
        >>> tiny_model(hidden_size=128).save_pretrained("tiny")
        >>> with AsyncVLLM.from_pretrained("tiny", tokenizer=tiny_tokenizer(), cache_gb=0.05) as sampler:
        ...     batch = sampler.generate("Hello", samples=2, max_new_tokens=1)
        >>> batch["action_mask"].sum(1).tolist()
        [1, 1]
    """

    @classmethod
    def from_pretrained(
        cls,
        model: str | Path,
        num_replicas: int = 1,
        num_devices: int = 1,
        *,
        routing: str = "prefix",
        device: str | None = None,
        timeout: float = 1800,
        seed: int = 0,
        transfer: str = "nccl",
        **engine_options: Any,
    ) -> Self:
        """Start the engines. Replica `i` has the seed `seed + i`. `VLLMWrapper` documents the remaining options."""
        build_engine = partial(VLLMWrapper, model, num_devices=num_devices, transfer=transfer, **engine_options)
        return cls(
            lambda index: build_engine(seed=seed + index),
            num_replicas,
            num_devices=num_devices,
            routing=routing,
            device=device,
            timeout=timeout,
        )


def _detach_conversation(sampling: Sampling) -> Sampling:
    """Replace the conversation, which holds the router's state, by its id."""
    conversation = sampling.conversation
    return replace(sampling, conversation=conversation.id) if isinstance(conversation, RoutedConversation) else sampling
