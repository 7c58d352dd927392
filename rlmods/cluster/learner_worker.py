"""The actor that holds one rank of a `RayLearner`."""

import os
import socket
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import cast

import ray
import torch
import torch.distributed as dist
from filelock import FileLock
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from rlmods.cluster.actors import deserialize, set_gloo_interface
from rlmods.cluster.metadata import PolicyMetadata
from rlmods.cluster.object_store_file import ObjectStoreFile
from rlmods.core.protocols import LanguagePolicy, StateDict
from rlmods.distributed.mesh import DeviceMeshes, Parallel
from rlmods.distributed.process_group import BACKENDS
from rlmods.learners.learner import Learner
from rlmods.learners.module_access import find_teachers, move_module
from rlmods.learners.sharded import ShardedLearner
from rlmods.models.lazy_weights import load_lazily
from rlmods.models.trainable_state import gather_full_tensor
from rlmods.utils.seeds import seed_everything
from rlmods.utils.system_exit import convert_system_exit


@dataclass
class WorkerConfig:
    """What each worker needs to build its learner. `RayLearner` documents all but the first two fields."""

    model_factory: bytes
    """A serialized function that returns the policy and the reference, which may be None."""
    learner_arguments: bytes
    """The serialized tuple of the loss, the optimizer factory and the keyword arguments of `Learner`."""
    parallel: Parallel
    device: str
    seed: int
    timeout: float
    lazy_loading: bool
    reshard_layers: bool


class LearnerWorker:
    """One rank. The controller calls each method on all ranks, because most make collective calls."""

    def __init__(self, rank: int, world_size: int, config: WorkerConfig) -> None:
        self._rank = rank
        self._world_size = world_size
        self._config = config
        self._listener_fd: int | None = None
        self._weight_files: Iterator[tuple[str, bytes]] = iter(())

    def bind_store_socket(self) -> tuple[str, int]:
        """On rank 0, bind the `TCPStore` socket to this node's address, and return it. torch would bind all."""
        listener = socket.create_server((ray.util.get_node_ip_address(), 0), backlog=self._world_size)
        address = listener.getsockname()
        self._listener_fd = listener.detach()
        return address

    def initialize(self, host: str, port: int) -> PolicyMetadata:
        """Join the process group whose store is at `host` and `port`, and build the learner."""
        config = self._config
        set_gloo_interface()
        timeout = timedelta(seconds=config.timeout)
        is_master = self._rank == 0
        store = dist.TCPStore(host, port, self._world_size, is_master, timeout, master_listen_fd=self._listener_fd)
        dist.init_process_group(
            BACKENDS[config.device], timeout=timeout, world_size=self._world_size, rank=self._rank, store=store
        )
        self._learner = self._build_learner(torch.empty(0, device=config.device).device)
        return PolicyMetadata.from_policy(self._learner.policy)

    def call_learner(self, method_name: str, *args: object) -> tuple[object, int] | None:
        """Call a method of the learner. Rank 0 returns its result and the learner's version."""
        with convert_system_exit():  # A loss that calls `sys.exit` would terminate this worker.
            result = getattr(self._learner, method_name)(*args)
        return (result, self._learner.version) if self._rank == 0 else None

    def apply_function(self, function: Callable[..., object], *args: object) -> object:
        """Return `function(learner, *args)`."""
        return function(self._learner, *args)

    def start_weight_export(self, weight_format: str, dtype: torch.dtype) -> None:
        self._weight_files = self._learner.iter_weight_files(weight_format, dtype)

    def export_next_file(self) -> tuple[str, ObjectStoreFile] | None:
        """Advance the export. Rank 0 returns the file's name and a reference to it, or None after the last file."""
        file = next(self._weight_files, None)
        if file is None or self._rank != 0:
            return None
        name, content = file
        # The fetch must time out before the controller's call does, which would restart a healthy replica.
        return name, ObjectStoreFile(content, self._config.timeout / 2)

    def gather_state_dict(self) -> StateDict | None:
        """Return the learner's unsharded state on rank 0."""
        return self._gather_on_rank_zero(self._learner.state_dict())

    def save_checkpoint(self, file: Path) -> None:
        if isinstance(self._learner, ShardedLearner):
            self._learner.save_file(file)
        else:
            torch.save(self._learner.state_dict(), file)

    def save_pretrained(self, output_dir: Path, merge: bool, save_dtype: str | None) -> None:
        if isinstance(self._learner, ShardedLearner):
            self._learner.save_pretrained(output_dir, merge, save_dtype)
        else:
            cast("LanguagePolicy", self._learner.policy).save_pretrained(output_dir, merge, save_dtype)

    def _build_learner(self, device: torch.device) -> Learner:
        config = self._config
        loss, optimizer, options = deserialize(config.learner_arguments)
        if self._world_size == 1:  # FSDP would only add copies.
            policy, reference = self._build_models()
            for module in [policy, loss, *find_teachers(policy), *([] if reference is None else [reference])]:
                move_module(module, device)
            return Learner(policy, loss, optimizer, reference=reference, **options)
        meshes = DeviceMeshes(config.parallel, device)
        # Otherwise a worker holds the full model until it has sharded it, so those of one machine load sequentially.
        lock_file = Path(tempfile.gettempdir(), f"rlmods-loading-{os.getuid()}.lock")
        with load_lazily() if config.lazy_loading else FileLock(lock_file):
            policy, reference = self._build_models()
            options |= {"reference": reference, "reshard_layers": config.reshard_layers}
            return ShardedLearner(meshes, policy, loss, optimizer, **options)

    def _build_models(self) -> tuple[nn.Module, nn.Module | None]:
        seed_everything(self._config.seed)  # New heads and adapters must be equal on all ranks.
        return deserialize(self._config.model_factory)()

    def _gather_on_rank_zero(self, state: StateDict) -> StateDict | None:
        def gather_tensor(tensor: Tensor) -> Tensor | None:
            full_tensor = gather_full_tensor(tensor)
            return full_tensor.cpu() if self._rank == 0 else None

        full_state = tree_map_only(Tensor, gather_tensor, state)
        return full_state if self._rank == 0 else None
