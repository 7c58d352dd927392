"""Tracking which replicas are live, and calling them."""

import asyncio
import time
import warnings
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Concatenate, NamedTuple, Self

import ray
from ray import ObjectRef, ObjectRefGenerator
from ray.actor import ActorHandle
from ray.exceptions import GetTimeoutError, RayError

from rlmods.cluster.remote_calls import call_after_restart, call_remote, is_actor_failure, unwrap_error
from rlmods.cluster.replica import Replica
from rlmods.core.sampler import Reply
from rlmods.utils.concurrency import PerLoopSemaphore
from rlmods.utils.errors import InputError, WorkerLost

_MAX_REQUESTS_PER_REPLICA = 1024  # Further requests wait in the caller, where they do not delay a sync.
_MIN_TIMEOUT_SECONDS = 1


class ReplicaStatus(NamedTuple):
    """The controller's view of the replicas, which it sends to the environment workers."""

    sync_count: int
    restarts: dict[int, ObjectRef]


class ReplicaPool:
    """One process's view of the replicas. A replica that fails is excluded until it has restarted and is readmitted.

    Args:
        handles: The `Replica` actors.
        timeout: The seconds without a response after which a replica is killed and restarted.
    """

    def __init__(self, handles: Sequence[ActorHandle], timeout: float) -> None:
        self.handles = list(handles)
        self.timeout = timeout
        self.semaphores = [PerLoopSemaphore(_MAX_REQUESTS_PER_REPLICA) for _ in handles]
        self.restarts: dict[int, ObjectRef] = {}  # By excluded replica: a call that returns once it has restarted.
        self._last_response_times = [0.0] * len(handles)
        self._last_failure = ""
        self._last_failure_time = 0.0

    def __reduce__(self) -> tuple[type[Self], tuple[list[ActorHandle], float], dict[str, object]]:
        """A copy excludes the same replicas, because a process's first call to an actor waits for its restart."""
        return type(self), (self.handles, self.timeout), {"restarts": self.restarts}

    @property
    def live_indices(self) -> list[int]:
        return [index for index in range(len(self.handles)) if index not in self.restarts]

    def require_live_indices(self) -> list[int]:
        """Return `live_indices`, or raise `WorkerLost` if there are none."""
        if not self.handles:
            raise InputError("This sampler has been closed.")
        if not (indices := self.live_indices):
            raise WorkerLost(f"Every replica of the sampler has died. The last failure: {self._last_failure}")
        return indices

    def get_restart_timeout(self) -> float:
        """Return the seconds left to wait for restarts. All waits after a failure share one `timeout`."""
        if not self.restarts:
            return self.timeout
        return max(_MIN_TIMEOUT_SECONDS, self._last_failure_time + self.timeout - time.monotonic())

    def call_live[**P, R](
        self, method: Callable[Concatenate[Replica, P], Awaitable[R]], /, *args: P.args, **kwargs: P.kwargs
    ) -> list[R]:
        """Call `method` on each live replica, and return the results of those that do not fail."""
        indices = self.require_live_indices()
        references = {index: call_remote(self.handles[index], method, *args, **kwargs) for index in indices}
        deadline = time.monotonic() + self.timeout
        results = []
        for index, reference in references.items():
            with self.catch_failure(index):
                results.append(ray.get(reference, timeout=max(_MIN_TIMEOUT_SECONDS, deadline - time.monotonic())))
        self.require_live_indices()
        return results

    def call_restarting[**P](
        self, method: Callable[Concatenate[Replica, P], object], /, *args: P.args, **kwargs: P.kwargs
    ) -> None:
        """Wait for each excluded replica to restart, and call `method` on it. Ignore failures."""
        for index, restart in self.restarts.items():
            with suppress(RayError):
                ray.get(restart, timeout=self.get_restart_timeout())
                ray.get(call_remote(self.handles[index], method, *args, **kwargs), timeout=self.timeout)

    async def wait_for_completion(self, index: int, reference: ObjectRef) -> Reply:
        """Await a request. Each response of the replica restarts the timeout, which allows for a long queue."""
        future = asyncio.wrap_future(reference.future())
        send_time = time.monotonic()
        try:
            while not future.done():
                remaining_seconds = max(send_time, self._last_response_times[index]) + self.timeout - time.monotonic()
                if remaining_seconds <= 0:
                    raise GetTimeoutError(f"The replica has not responded within timeout={self.timeout} seconds.")
                await asyncio.wait([future], timeout=remaining_seconds)
        except asyncio.CancelledError:
            # Retrieve the exception of the cancelled call, which asyncio would otherwise log.
            future.add_done_callback(lambda finished: finished.cancelled() or finished.exception())
            ray.cancel(reference)
            raise
        self._last_response_times[index] = time.monotonic()
        return future.result()

    async def wait_for_chunk(self, chunk_references: ObjectRefGenerator) -> Reply | None:
        """Await the next chunk of a stream. Return None after the last."""
        try:
            async with asyncio.timeout(self.timeout):
                return await (await anext(chunk_references))
        except StopAsyncIteration:
            return None
        except TimeoutError:
            raise GetTimeoutError(f"The replica has not responded within timeout={self.timeout} seconds.") from None

    @contextmanager
    def catch_failure(self, index: int) -> Iterator[None]:
        """If replica `index` fails during the block, suppress the error and exclude it. Other errors propagate."""
        try:
            yield
        except RayError as error:
            if not (is_actor_failure(error) or isinstance(error, WorkerLost)):
                raise unwrap_error(error) from None
            if index not in self.restarts:
                self._last_failure = f"{type(error).__name__}." if is_actor_failure(error) else str(unwrap_error(error))
                warnings.warn(f"Replica {index} is lost, and will restart: {self._last_failure}", stacklevel=1)
                self._exclude_replica(index, kill=isinstance(error, GetTimeoutError))

    def readmit_restarted(self) -> None:
        """Mark the replicas that have restarted as live. If none is live, wait for one."""
        if not self.restarts:
            return
        references = list(self.restarts.values())
        ray.wait(references, timeout=0 if self.live_indices else self.get_restart_timeout())
        ready, _ = ray.wait(references, num_returns=len(references), timeout=0)
        for index in [index for index, reference in self.restarts.items() if reference in ready]:
            try:
                ray.get(self.restarts.pop(index))
            except RayError as error:
                warnings.warn(f"Replica {index} failed to restart, and is restarted again: {error}", stacklevel=1)
                self._exclude_replica(index, kill=True)

    def clear(self) -> None:
        """Remove all replicas. Subsequent calls raise `InputError`."""
        self.handles = []
        self.restarts = {}

    def _exclude_replica(self, index: int, kill: bool) -> None:
        self._last_failure_time = time.monotonic()
        if kill:
            ray.kill(self.handles[index], no_restart=False)
        self.restarts[index] = call_after_restart(self.handles[index], Replica.get_metadata)
