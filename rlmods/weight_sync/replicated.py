"""The sync protocol between a controller and replicas of a sampler, any of which may restart during a sync.

Both sides count syncs. A restarted replica has its initial weights and a count of 0, so it rejects requests that
carry a higher count until it has taken part in a sync.
"""

import asyncio
from abc import abstractmethod
from collections.abc import Awaitable, Callable, Hashable
from contextlib import suppress
from itertools import chain
from typing import Concatenate, cast
from uuid import uuid4

from tensordict import TensorDict
from torch import Tensor

from rlmods.utils.errors import WorkerLost
from rlmods.weight_sync.checksums import WeightChecksums
from rlmods.weight_sync.receiver import WeightReceiver
from rlmods.weight_sync.remote_files import RemoteFile
from rlmods.weight_sync.vllm_worker import WeightSyncExtension


class ReplicaReceiver:
    """The replica's side of the protocol. The subclass holds the sampler and implements `call_sampler`."""

    def __init__(self) -> None:
        self._process_id = uuid4().hex
        self._sync_count = 0
        self._is_syncing = False

    async def call_sampler(self, sync_count: int, method_name: str, *args: object) -> object:
        """Call a method of the sampler. Raise `WorkerLost` if this replica has had fewer than `sync_count` syncs."""
        raise NotImplementedError

    async def begin_sync(self) -> str:
        """Pause the sampler, and return an id that changes when this replica restarts."""
        await self.call_sampler(0, WeightReceiver.pause.__name__)
        self._is_syncing = True
        return self._process_id

    async def call_during_sync(self, method_name: str, *args: object) -> object:
        """Call a method of the sampler. Raise `WorkerLost` if this process did not receive `begin_sync`."""
        if not self._is_syncing:
            raise WorkerLost("The replica restarted during a weight sync.")
        return await self.call_sampler(0, method_name, *args)

    async def fetch_file(self, name: str, file: RemoteFile) -> None:
        """Fetch and stage `file`. The event loop keeps serving requests during the transfer."""
        await self.call_during_sync(WeightReceiver.receive.__name__, name, await asyncio.to_thread(file.fetch_content))

    async def end_sync(self, sync_count: int, verified: bool) -> None:
        await self.call_during_sync(WeightReceiver.resume.__name__, verified)
        self._sync_count = sync_count
        self._is_syncing = False


class ReplicatedReceiver(WeightReceiver):
    """The controller's side of the protocol. It forwards each stage of a sync to all live replicas."""

    is_remote = True
    _sync_count = 0
    _membership: tuple[str, ...] = ()

    @property
    @abstractmethod
    def live_replicas(self) -> list[int]:
        """The indices of the replicas that accept requests."""

    @property
    def sync_count(self) -> int:
        return self._sync_count

    def pause(self) -> None:
        self._readmit_replicas()
        self._membership = tuple(self._call_replicas(ReplicaReceiver.begin_sync))

    def receive(self, name: str, content: bytes) -> None:
        self._call_during_sync(WeightReceiver.receive, name, self._share_content(content))

    def receive_remote(self, name: str, file: RemoteFile) -> None:
        self._call_replicas(ReplicaReceiver.fetch_file, name, file)

    def commit(self, version: int) -> None:
        self._call_during_sync(WeightReceiver.commit, version)
        self.version = version

    def compute_replica_log_probs(self, batch: TensorDict) -> list[Tensor]:
        return self._call_during_sync(WeightReceiver.log_probs, batch)

    def find_weight_mismatches(self, expected: WeightChecksums) -> list[str]:
        mismatches_by_replica = self._call_during_sync(WeightReceiver.find_weight_mismatches, expected)
        return list(dict.fromkeys(chain.from_iterable(mismatches_by_replica)))

    def resume(self, verified: bool = True) -> None:
        with suppress(WorkerLost):  # The next request raises it again.
            self._call_replicas(ReplicaReceiver.end_sync, self._sync_count + 1, verified)
        self._sync_count += 1

    def recover(self) -> None:
        """Wait for a replica to restart, and repeat the last sync if there was one."""
        (self.resync or self._readmit_replicas)()

    def run_on_engine_workers[*Args, R](
        self, method: Callable[[WeightSyncExtension, *Args], R], *args: *Args
    ) -> list[R]:
        # The workers of all replicas form one transfer group, so the failure of one replica fails the call.
        initial_replicas = self.live_replicas
        method_name = WeightReceiver.run_on_engine_workers.__name__
        results = self._call_replicas(ReplicaReceiver.call_sampler, self._sync_count, method_name, method, *args)
        if self.live_replicas != initial_replicas:
            raise WorkerLost("A replica died during a weight sync.")
        return [result for replica_results in cast("list[list[R]]", results) for result in replica_results]

    def get_membership(self) -> Hashable:
        return self._membership

    def _call_during_sync[*Args, R](self, method: Callable[[WeightReceiver, *Args], R], /, *args: *Args) -> list[R]:
        return cast("list[R]", self._call_replicas(ReplicaReceiver.call_during_sync, method.__name__, *args))

    @abstractmethod
    def _call_replicas[**P, R](
        self, method: Callable[Concatenate[ReplicaReceiver, P], Awaitable[R]], *args: P.args, **kwargs: P.kwargs
    ) -> list[R]:
        """Call `method` on each live replica, and return the results of those that are still live."""

    @abstractmethod
    def _readmit_replicas(self) -> None:
        """Mark the replicas that have restarted as live. If none is live, wait for one."""

    @abstractmethod
    def _share_content(self, content: bytes) -> bytes:
        """Return a reference that remote calls resolve to `content`, so that it is serialized only once."""
