"""The interface of `Learner`, on FSDP2 workers in a Ray cluster."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import cast

import ray
import torch
from tensordict import TensorDict
from torch import Tensor, nn

from rlmods.cluster.actors import deserialize, resolve_device_type, serialize
from rlmods.cluster.learner_group import LearnerWorkerGroup
from rlmods.cluster.learner_worker import LearnerWorker, WorkerConfig
from rlmods.cluster.metadata import PolicyMetadata
from rlmods.cluster.replicas import Replicas
from rlmods.core.protocols import SchedulerFactory, StateDict
from rlmods.distributed.mesh import Parallel
from rlmods.inference.wrapper import TransformersWrapper
from rlmods.learners.learner import Learner
from rlmods.learners.optimizers import OptimizerSource
from rlmods.learners.shard_loading import supports_lazy_loading
from rlmods.models.device_defaults import get_default_precision
from rlmods.objectives import Loss
from rlmods.utils.closeable import Closeable
from rlmods.utils.errors import InputError
from rlmods.weight_sync.colocation import Colocation
from rlmods.weight_sync.remote_files import RemoteFile

type ModelPair = tuple[nn.Module, nn.Module | None]
type ModelSource = str | os.PathLike[str] | nn.Module | Callable[[], nn.Module | ModelPair]


@dataclass(frozen=True)
class RemotePolicy(PolicyMetadata):
    """The `LanguagePolicy` of a `RayLearner`, whose weights are on the workers."""

    learner: RayLearner = field(kw_only=True, repr=False)

    def save_pretrained(self, folder: str | Path, merge: bool = True, save_dtype: str | None = None) -> None:
        self.learner.save_pretrained(folder, merge, save_dtype)


class RayLearner(Closeable):
    """A learner whose weights, gradients and optimizer state are sharded over Ray workers. It has `Learner`'s methods.

    Args:
        policy: A hub name, a directory, or a function that builds a wrapper or another TensorDict module. A module
            that is already built is copied to the workers. The attribute `policy` holds only its metadata.
        loss: The training objective.
        optimizer: A function from parameters to an optimizer, which each worker calls.
        workers: The number of worker processes, each with one device. A single worker shards nothing.
        parallel: The tensor, sequence and expert parallel sizes, such as `Parallel(tensor=2)`. By default only FSDP.
        reference: The reference model, given like `policy`, or an `AsyncVLLM`. Alternatively, a `policy` function may
            return the tuple `(policy, reference)`.
        beside: The sampler that the workers are colocated with, one worker on each of its devices.
        device: "cpu" or "cuda". By default "cuda" if the cluster has a GPU.
        seed: The seed that initializes new heads and adapters.
        timeout: The seconds after which a call raises `LearnerLost`, as it also does if a worker dies.
        lazy_loading: Let each worker read only its own shards of the models that it loads from safetensors files. The
            default is True unless `policy` or `reference` is a function, which then must not modify those weights.
        reshard_layers: Free each layer's unsharded weights after each use. By default they stay for the whole step if
            they need at most a quarter of the free memory.
        **options: The keyword arguments of `Learner`.

    Example:
        >>> from functools import partial
        >>> import torch
        >>> from rlmods import RayLearner
        >>> from rlmods.objectives import GRPOLoss
        >>> from rlmods.testing import random_batch, tiny_policy
        >>> with RayLearner(tiny_policy, GRPOLoss(), partial(torch.optim.AdamW, lr=1e-3), device="cpu") as learner:
        ...     metrics = learner.step(random_batch())
        >>> learner.version, metrics["grad_norm"] > 0
        (1, True)
    """

    def __init__(
        self,
        policy: ModelSource,
        loss: Loss,
        optimizer: OptimizerSource,
        *,
        workers: int = 1,
        parallel: Parallel | None = None,
        reference: ModelSource | None = None,
        beside: Replicas | None = None,
        device: str | None = None,
        seed: int = 0,
        timeout: float = 3600,
        lazy_loading: bool | None = None,
        reshard_layers: bool = False,
        **options: object,
    ) -> None:
        parallel = parallel or Parallel()
        parallel.check(workers)
        if isinstance(optimizer, torch.optim.Optimizer):
            raise InputError(
                "optimizer must be a function such as partial(AdamW, lr=1e-6), because each worker builds its own."
            )
        device = resolve_device_type(device)
        learner_arguments = serialize((loss, optimizer, options), "The loss, the optimizer or the scheduler")
        model_factory = serialize(partial(_build_models, policy, reference, device), "The policy")
        if lazy_loading is None:
            sources = [policy] if reference is None else [policy, reference]
            lazy_loading = all(map(supports_lazy_loading, sources))
        config = WorkerConfig(
            model_factory, learner_arguments, parallel, device, seed, timeout, lazy_loading, reshard_layers
        )
        self.loss = loss
        self.workers = workers
        self._colocation = Colocation(beside, enabled=True) if beside else None
        self._serialized_scheduler: bytes | None = None
        self._group = LearnerWorkerGroup(workers, config, beside.get_device_assignments if beside else None)
        try:
            self._start_workers()
        except BaseException:
            self.close()
            raise

    @property
    def timeout(self) -> float:
        """The seconds after which a call raises `LearnerLost`."""
        return self._group.timeout

    @timeout.setter
    def timeout(self, seconds: float) -> None:
        self._group.timeout = seconds

    @property
    def is_saveable(self) -> bool:
        """Whether every worker is known to hold the state of `version`. That is unknown while they run a step."""
        return self._group.is_running and not self._is_uncommitted

    def recover(self) -> None:
        """After `LearnerLost`, start new workers with the initial weights. Loading a checkpoint calls this method."""
        if self._group.is_running:
            return
        with self._colocation.activate_learner(self) if self._colocation else nullcontext():
            self._start_workers()

    def set_scheduler(self, scheduler: SchedulerFactory | None) -> None:
        self._serialized_scheduler = serialize(scheduler, "The scheduler")
        self.run_on_workers(_set_scheduler, self._serialized_scheduler)

    def score(self, batch: TensorDict, updates: int | None = None) -> TensorDict:
        return batch.update(self.run_on_workers(_compute_scores, ray.put(self._exclude_text(batch)), updates)[0])

    def step(self, batch: TensorDict) -> dict[str, float]:
        self.loss.counts(batch)  # Emits the loss's warnings in the controller, where the user sees them.
        batch_reference = ray.put(self._exclude_text(batch))
        self._is_uncommitted = True
        try:
            metrics = self._call_learners(Learner.step, batch_reference)
        except Exception:
            if self._group.is_running:
                self._is_uncommitted = not all(self.run_on_workers(_is_saveable_at, self.version))
            raise
        self._is_uncommitted = False
        if metrics["skipped"]:
            warnings.warn("The gradient is not finite, so this update is skipped.", stacklevel=2)
        return metrics

    def measure(self, batches: Iterable[TensorDict]) -> dict[str, float]:
        return self._call_learners(Learner.measure, ray.put(list(map(self._exclude_text, batches))))

    def log_probs(self, batch: TensorDict) -> Tensor:
        return self._call_learners(Learner.log_probs, self._exclude_text(batch))

    def iter_weight_files(self, weight_format: str, dtype: torch.dtype) -> Iterator[tuple[str, bytes]]:
        return ((name, file.fetch_content()) for name, file in self.iter_remote_files(weight_format, dtype))

    def iter_remote_files(self, weight_format: str, dtype: torch.dtype) -> Iterator[tuple[str, RemoteFile]]:
        """Like `iter_weight_files`, but leave each file's content on rank 0's node, from which replicas fetch it."""
        self._group.call_workers(LearnerWorker.start_weight_export, weight_format, dtype)
        return iter(lambda: self._group.call_workers(LearnerWorker.export_next_file)[0], None)

    def run_on_workers[T](self, function: Callable[..., T], *arguments: object) -> list[T]:
        """Return `function(learner, *arguments)` from each worker, where `learner` is that rank's `Learner`."""
        return cast("list[T]", self._group.call_workers(LearnerWorker.apply_function, function, *arguments))

    def offload(self) -> None:
        self._call_learners(Learner.offload)

    def reload(self) -> None:
        self._call_learners(Learner.reload)

    def discard(self) -> None:
        self._call_learners(Learner.discard)

    def state_dict(self) -> StateDict:
        """Gather the unsharded state in the controller. `Run.save` does not: each worker writes its own shards."""
        state = self._group.call_workers(LearnerWorker.gather_state_dict)[0]
        assert state is not None
        return state

    def load_state_dict(self, state: StateDict) -> None:
        self.recover()
        self._call_learners(Learner.load_state_dict, ray.put(state))
        self._is_uncommitted = False

    def save_file(self, file: Path) -> None:
        self.check_shared(file.parent)
        self._group.call_workers(LearnerWorker.save_checkpoint, file.resolve())

    def load_file(self, file: Path) -> None:
        self.recover()
        self.check_shared(file.parent)
        self._call_learners(Learner.load_file, file.resolve())
        self._is_uncommitted = False

    def save_pretrained(self, folder: str | Path, merge: bool = True, save_dtype: str | None = None) -> None:
        """Save the policy as its wrapper's `save_pretrained` does. `folder` must be on shared storage."""
        output_dir = Path(folder)
        output_dir.mkdir(parents=True, exist_ok=True)
        self.check_shared(output_dir)
        self._group.call_workers(LearnerWorker.save_pretrained, output_dir.resolve(), merge, save_dtype)

    def check_shared(self, directory: Path) -> None:
        """Raise `InputError` unless `directory` exists on every worker."""
        if self._group.is_running and not all(self.run_on_workers(_has_directory, directory.resolve())):
            raise InputError(f"{directory} does not exist on a worker. It must be on storage that all nodes share.")

    def close(self) -> None:
        """Terminate the workers, and release their devices. The end of a `with` block does this too."""
        self._group.close()

    def _start_workers(self) -> None:
        self.policy = RemotePolicy(**vars(self._group.start()), learner=self)
        self.version = 0
        self._is_uncommitted = False  # True while a step may have changed the weights without changing `version`.
        if self._serialized_scheduler:
            self.run_on_workers(_set_scheduler, self._serialized_scheduler)

    def _exclude_text(self, batch: TensorDict) -> TensorDict:
        """Remove the text columns that the loss does not read, because they are slow to serialize."""
        loss_keys = [*self.loss.in_keys, *self.loss.optional_keys]
        return batch.exclude(*(key for key in ("history", "info") if key not in loss_keys))

    def _call_learners[*Args, R](self, method: Callable[[Learner, *Args], R], /, *args: *Args) -> R:
        """Call `method` on every rank's learner, update `version`, and return the result of rank 0."""
        response = self._group.call_workers(LearnerWorker.call_learner, method.__name__, *args)[0]
        result, self.version = cast("tuple[R, int]", response)
        return result


def _build_models(policy: ModelSource, reference: ModelSource | None, device: str) -> ModelPair:
    result = _build_model(policy, device)
    if isinstance(result, tuple):
        return result
    return result, None if reference is None else cast("nn.Module", _build_model(reference, device))


def _build_model(source: ModelSource, device: str) -> nn.Module | ModelPair:
    if isinstance(source, str | os.PathLike):  # Load on the host, because a GPU may only have memory for one shard.
        precision = get_default_precision(device)
        return TransformersWrapper.from_pretrained(os.fspath(source), device="cpu", precision=precision)
    return source if isinstance(source, nn.Module) else source()


def _compute_scores(learner: Learner, batch: TensorDict, updates: int | None) -> TensorDict:
    """Return only the keys that `learner.score` writes."""
    inputs = dict(batch.items(include_nested=True, leaves_only=True))
    scored = learner.score(batch, updates)
    outputs = scored.items(include_nested=True, leaves_only=True)
    return scored.select(*(key for key, value in outputs if value is not inputs.get(key)))


def _set_scheduler(learner: Learner, serialized_scheduler: bytes) -> None:
    learner.set_scheduler(deserialize(serialized_scheduler))


def _is_saveable_at(learner: Learner, version: int) -> bool:
    return learner.is_saveable and learner.version == version


def _has_directory(learner: Learner, directory: Path) -> bool:
    return directory.is_dir()
