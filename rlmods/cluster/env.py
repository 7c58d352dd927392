"""An environment whose episodes run on Ray."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Any
from uuid import uuid4

import ray
from ray import ObjectRef
from ray.actor import ActorHandle
from tensordict import TensorDict

from rlmods.cluster.actors import RESTARTING_ASYNC_ACTOR, ActorGroup, serialize
from rlmods.cluster.env_pool import EnvWorkerPool
from rlmods.cluster.env_worker import EnvWorker, ResetRequest
from rlmods.cluster.remote_calls import call_remote
from rlmods.cluster.replicas import Replicas
from rlmods.core.protocols import StateDict
from rlmods.core.sampler import Sampler, Sampling
from rlmods.data.columns import Columns
from rlmods.data.sources import DataSource
from rlmods.envs import ChatEnv, Transform
from rlmods.utils.closeable import Closeable
from rlmods.utils.errors import InputError, check_at_least


@dataclass
class _GroupHandle:
    """A reference to a group in a worker. The collector holds it in place of the group's episodes."""

    worker_index: int
    worker: ActorHandle
    key: str


class RayEnv(ChatEnv, Closeable):
    """An environment that runs each group on one of several Ray workers, which send requests directly to the replicas.

    The collector still draws every prompt, so each is used once per epoch. If a worker dies, Ray restarts it and the
    collector runs its groups again. The sampler must be a `Replicas` or an `AsyncVLLM`.

    Args:
        env: The environment that each worker gets a copy of. Its transforms must be stateless.
        workers: The number of worker processes.

    Example:
        >>> import os
        >>> from rlmods import RayEnv, Replicas
        >>> from rlmods.collectors import Collector
        >>> from rlmods.envs import ChatEnv, Reward
        >>> from rlmods.testing import ScriptedSampler
        >>> controller_pid = os.getpid()
        >>> def is_remote(completions):
        ...     return [float(os.getpid() != controller_pid)] * len(completions)
        >>> env = ChatEnv(["Hello"], [Reward(is_remote)])
        >>> with Replicas(lambda index: ScriptedSampler("Hi"), device="cpu") as sampler, RayEnv(env) as ray_env:
        ...     (batch,) = Collector(ray_env, sampler, group_size=2)
        >>> batch["reward"].tolist()
        [1.0, 1.0]
    """

    def __init__(self, env: ChatEnv, workers: int = 1) -> None:
        check_at_least(1, workers=workers)
        for transform in env.transforms:
            if transform.state_dict():
                raise InputError(
                    f"{transform!r} keeps state across episodes, which its copies in the workers could not share. "
                    "Remove it, or run the environment in the controller (env_workers=0)."
                )
        vars(self).update(vars(env))  # Share the rows, the prompt order and the settings of `env`.
        serialized_env = serialize(env, "The environment")
        self._local_env = env
        self._actors = ActorGroup(workers, "cpu", "environment")
        self._actors.start(EnvWorker, lambda _: (serialized_env,), **RESTARTING_ASYNC_ACTOR)
        self._pool = EnvWorkerPool(self._actors.handles)
        self._group_counts = [0] * workers
        self._sampler_references: dict[Sampler, ObjectRef] = {}

    def __len__(self) -> int:
        return len(self._local_env)

    def state_dict(self) -> StateDict:
        return self._local_env.state_dict()

    def load_state_dict(self, state: Mapping[str, object]) -> None:
        self._local_env.load_state_dict(state)

    def with_transforms(self, transforms: Sequence[Transform]) -> ChatEnv:  # type: ignore[override]
        """Return a local `ChatEnv` with the same data and other transforms."""
        return self._local_env.with_transforms(transforms)

    def with_data(self, data: DataSource, columns: Columns | None = None) -> ChatEnv:  # type: ignore[override]
        """Return a local `ChatEnv` with the same settings and other data."""
        return self._local_env.with_data(data, columns)

    def check_lengths(self, sampler: Sampler, sampling: Sampling) -> None:
        if not isinstance(sampler, Replicas):
            raise InputError(
                f"The workers of a RayEnv cannot reach a {type(sampler).__name__} in the controller process. "
                "Use AsyncVLLM or Replicas."
            )
        self._local_env.check_lengths(sampler, sampling)

    async def reset(
        self, sampler: Sampler, sampling: Sampling, prompt_id: int, group_id: int, size: int, cleanup: AsyncExitStack
    ) -> tuple[list[Any], bool]:
        assert isinstance(sampler, Replicas)
        index = min(await self._pool.wait_for_live_indices(sampler.timeout), key=self._group_counts.__getitem__)
        group = _GroupHandle(index, self._actors.handles[index], uuid4().hex)
        self._group_counts[index] += 1
        cleanup.callback(self._release_group, group)
        if sampler not in self._sampler_references:
            self._sampler_references[sampler] = ray.put(sampler)
        request = ResetRequest(
            self._sampler_references[sampler], sampler.get_status(), sampling, prompt_id, group_id, size
        )
        reference = call_remote(group.worker, EnvWorker.reset_group, group.key, request)
        has_episodes, is_overlong = await self._pool.get_result(reference)
        return [group] if has_episodes else [], is_overlong

    async def run_group(self, sampling: Sampling, episodes: Sequence[Any]) -> list[TensorDict]:
        group: _GroupHandle = episodes[0]
        reference = call_remote(group.worker, EnvWorker.run_group, group.key, sampling)
        result = asyncio.create_task(self._pool.get_result(reference))
        try:
            while self.reward_timeout and not result.done():
                await asyncio.wait([result], timeout=max(self.reward_timeout / 10, 1))
                if not result.done():
                    await self._pool.check_responsive(group.worker_index, self.reward_timeout)
            return await result
        finally:
            result.cancel()

    def close(self) -> None:
        """Terminate the workers. The end of a `with` block does this too."""
        self._actors.close()

    def _release_group(self, group: _GroupHandle) -> None:
        self._group_counts[group.worker_index] -= 1
        call_remote(group.worker, EnvWorker.release_group, group.key)
