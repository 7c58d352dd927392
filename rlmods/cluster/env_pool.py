"""Tracking which environment workers are live, and detecting their failures."""

import asyncio
import math
import time
from collections.abc import Sequence
from typing import Any

import ray
from ray import ObjectRef
from ray.actor import ActorHandle
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rlmods.cluster.env_worker import EnvWorker
from rlmods.cluster.remote_calls import call_after_restart, call_remote, is_actor_failure, unwrap_error
from rlmods.envs import RewardError
from rlmods.utils.errors import WorkerLost

_PING_GRACE_SECONDS = 10
_POLL_SECONDS = 0.02


class EnvWorkerPool:
    """The workers of a `RayEnv`. After a failure, a worker gets no groups until it has answered a ping."""

    def __init__(self, handles: Sequence[ActorHandle]) -> None:
        self._handles = handles
        self._node_ids: dict[int, str] = {}
        self._ping_workers()

    async def wait_for_live_indices(self, timeout: float) -> list[int]:
        """Return the workers that have answered. If none has within `timeout` seconds, raise `WorkerLost`."""
        while not all(ping.done() for ping in self._pings):
            # The first worker to answer would otherwise get all groups.
            limit = _PING_GRACE_SECONDS if any(ping.done() for ping in self._pings) else timeout
            if time.monotonic() - self._ping_time > limit:
                break
            await asyncio.sleep(_POLL_SECONDS)
        indices = [index for index, ping in enumerate(self._pings) if ping.done()]
        if not indices:
            raise WorkerLost(f"No environment worker has started within timeout={timeout:g} seconds.")
        for index in indices:
            if error := self._pings[index].exception():
                raise WorkerLost(f"An environment worker has failed to start: {error}")
            self._node_ids[index] = self._pings[index].result()
        return indices

    async def get_result(self, reference: ObjectRef) -> Any:
        """Await a remote call, and propagate cancellation to it. Raise `WorkerLost` if the worker died."""
        try:
            return await reference
        except asyncio.CancelledError:
            ray.cancel(reference)
            raise
        except RayError as error:
            if not is_actor_failure(error):
                raise unwrap_error(error) from None
            self._ping_workers()  # All of them, because the others on a lost node may have had no call in flight.
            raise WorkerLost(f"An environment worker has died: {error}") from None

    async def check_responsive(self, index: int, reward_timeout: float) -> None:
        """Restart a worker whose watchdog cannot run, because native code such as a regex holds the GIL."""
        response = call_remote(self._handles[index], EnvWorker.get_node_id).future()
        for _ in range(math.ceil((reward_timeout + _PING_GRACE_SECONDS) / _POLL_SECONDS)):
            await asyncio.sleep(_POLL_SECONDS)
            if response.done():
                return
        # If the node is unreachable instead, this task fails when Ray detects that, which raises `WorkerLost`.
        strategy = NodeAffinitySchedulingStrategy(self._node_ids[index], soft=False)
        await self.get_result(ray.remote(lambda: None).options(num_cpus=0, scheduling_strategy=strategy).remote())
        if response.done():
            return
        ray.kill(self._handles[index], no_restart=False)
        self._ping_workers()
        raise RewardError(
            "A reward or a transform timed out: "
            f"it blocked an environment worker for reward_timeout={reward_timeout:g} seconds."
        )

    def _ping_workers(self) -> None:
        self._pings = [call_after_restart(handle, EnvWorker.get_node_id).future() for handle in self._handles]
        self._ping_time = time.monotonic()
