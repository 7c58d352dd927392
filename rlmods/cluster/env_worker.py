"""The actor that runs episodes for a `RayEnv`."""

from collections.abc import Coroutine
from contextlib import AsyncExitStack
from dataclasses import dataclass, field

import ray
from ray import ObjectRef
from tensordict import TensorDict

from rlmods.cluster.actors import deserialize
from rlmods.cluster.replica_pool import ReplicaStatus
from rlmods.cluster.replicas import Replicas
from rlmods.core.sampler import Sampling
from rlmods.envs import ChatEnv
from rlmods.envs.episode_runner import EpisodeRunner
from rlmods.utils.concurrency import BackgroundLoop
from rlmods.utils.errors import WorkerLost


@dataclass
class ResetRequest:
    """The arguments of `ChatEnv.reset`, for a worker."""

    sampler_reference: ObjectRef
    """The `Replicas` in the object store. A worker fetches each one only once."""
    replica_status: ReplicaStatus
    sampling: Sampling
    prompt_id: int
    group_id: int
    group_size: int


@dataclass
class _ActiveGroup:
    episodes: list[EpisodeRunner] = field(default_factory=list)
    cleanup: AsyncExitStack = field(default_factory=AsyncExitStack)


class EnvWorker:
    """Run episodes on a second event loop, so that the actor can report a timeout when a reward blocks that loop."""

    def __init__(self, serialized_env: bytes) -> None:
        self._env: ChatEnv = deserialize(serialized_env)
        self._samplers: dict[ObjectRef, Replicas] = {}
        self._groups: dict[str, _ActiveGroup] = {}
        self._loop: BackgroundLoop | None = None

    async def reset_group(self, group_key: str, request: ResetRequest) -> tuple[bool, bool]:
        """Create a group. Return whether it has episodes, and whether its prompt is overlong."""
        if self._loop is None or self._loop.is_abandoned:
            self._loop = BackgroundLoop().__enter__()
            self._samplers = {}
        group = self._groups[group_key] = _ActiveGroup()
        is_overlong = await self._run_on_loop(self._reset_episodes(group, request))
        return bool(group.episodes), is_overlong

    async def run_group(self, group_key: str, sampling: Sampling) -> list[TensorDict]:
        """Run and score the group's episodes, and return their rows."""
        if group_key not in self._groups:
            raise WorkerLost("An environment worker has restarted.")
        return await self._run_on_loop(self._env.run_group(sampling, self._groups[group_key].episodes))

    async def release_group(self, group_key: str) -> None:
        """Release the resources of the group's episodes, if the group exists."""
        group = self._groups.pop(group_key, None)
        if group and self._loop and not self._loop.is_abandoned:
            await self._run_on_loop(group.cleanup.aclose())

    async def get_node_id(self) -> str:
        """Return as soon as this process can run Python code."""
        return ray.get_runtime_context().get_node_id()

    async def _reset_episodes(self, group: _ActiveGroup, request: ResetRequest) -> bool:
        reference = request.sampler_reference
        if reference not in self._samplers:
            self._samplers.setdefault(reference, await reference)  # Another group may have stored it meanwhile.
        sampler = self._samplers[reference]
        sampler.apply_status(request.replica_status)
        group.episodes, is_overlong = await self._env.reset(
            sampler, request.sampling, request.prompt_id, request.group_id, request.group_size, group.cleanup
        )
        return is_overlong

    async def _run_on_loop[T](self, coroutine: Coroutine[object, None, T]) -> T:
        assert self._loop
        return await self._loop.run_async(coroutine)
