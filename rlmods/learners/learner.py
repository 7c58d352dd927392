"""The in-process learner."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import reduce
from pathlib import Path

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from rlmods.core.batch import Key
from rlmods.core.protocols import SchedulerFactory, StateDict, UpdateListener
from rlmods.distributed.process_group import DistributedGroup
from rlmods.kernels.device_memory import get_free_bytes
from rlmods.learners.batch_scorer import BatchScorer
from rlmods.learners.distributed_checkpoint import has_shards, reshard_state
from rlmods.learners.legacy_adapters import drop_encoder_adapters, match_optimizer_indices
from rlmods.learners.loss_accumulator import LossAccumulator
from rlmods.learners.loss_scaler import LossScaler
from rlmods.learners.memory import explain_out_of_memory, release_kv_caches
from rlmods.learners.micro_batch_runner import MicroBatchRunner
from rlmods.learners.module_access import find_teachers, move_module, resolve_module_key
from rlmods.learners.optimizer_step import OptimizerStep
from rlmods.learners.optimizers import OptimizerSource, build_optimizer
from rlmods.learners.schedules import refresh_learning_rates
from rlmods.learners.validation import check_checkpoint, check_learner_arguments, check_trainable_weights
from rlmods.models.base import ModelWrapper, find_wrappers
from rlmods.models.trainable_state import (
    compute_frozen_checksum,
    copy_weights,
    get_trainable_parameters,
    get_trainable_state,
)
from rlmods.objectives import Loss
from rlmods.utils.state_files import load_state
from rlmods.weight_sync.export import iter_checkpoint_tensors, iter_weight_files


class Learner:
    """Adds micro-batching, gradient clipping and the optimizer step to `loss(policy(batch))["loss"].backward()`.

    Under torchrun or accelerate it is data-parallel, with replicated weights. Ranks that are given the same batch
    partition its rows. Different batches are treated as partitions of one global batch.

    Args:
        policy: A wrapper, or any TensorDict module. It determines the device and the precision.
        loss: The loss to minimize. Its own parameters are trained too.
        optimizer: A function from parameters to an optimizer, or an optimizer.
        scheduler: A function from the optimizer to a learning-rate scheduler, which steps at each update.
        max_grad_norm: The gradient is clipped to this norm. None disables clipping.
        micro_batch_tokens: The maximum number of distinct tokens per pass. On a GPU, the default is what fits in free
            memory. On a CPU it is 1,024, or the longest row plus 512 if that is more, so that long prompts are shared.
            An out-of-memory error lowers it, and the passes are repeated.
        reference: The model that computes `ref_log_probs`. The default is a snapshot of the initial policy.
        cache_reference: Keep each row's reference log-probs, for data that is repeated over epochs.
        score_keys: Keys that `score` must write for components other than the loss: pass `advantage.in_keys`.
        offload_optimizer: Keep the optimizer's state in host memory between steps.

    Example:
        >>> from functools import partial
        >>> import torch
        >>> from rlmods import Learner, make_batch
        >>> from rlmods.objectives import SFTLoss
        >>> from rlmods.testing import tiny_policy
        >>> learner = Learner(tiny_policy(), SFTLoss(), partial(torch.optim.AdamW, lr=1e-2))
        >>> batch = make_batch([[5, 6]], [[7, 8, 9]])
        >>> losses = [learner.step(batch)["loss"] for _ in range(3)]
        >>> losses[-1] < losses[0], learner.version
        (True, 3)
    """

    def __init__(
        self,
        policy: nn.Module,
        loss: Loss,
        optimizer: OptimizerSource,
        *,
        scheduler: SchedulerFactory | None = None,
        max_grad_norm: float | None = 1.0,
        micro_batch_tokens: int | None = None,
        reference: nn.Module | None = None,
        cache_reference: bool = False,
        score_keys: Iterable[Key] = (),
        offload_optimizer: bool = False,
    ) -> None:
        check_learner_arguments(loss, max_grad_norm, micro_batch_tokens)
        self.policy = policy.eval()
        self.loss = loss
        self.max_grad_norm = max_grad_norm
        self.version = 0
        """The number of optimizer steps that the weights have had."""
        for wrapper in find_wrappers(policy):  # Weights may have been frozen or unfrozen since it was built.
            wrapper.backend.weights.convert_parameters()
        loss_weights = {f"loss.{name}": weight for name, weight in get_trainable_parameters(loss).items()}
        self._weights = get_trainable_parameters(policy) | loss_weights
        check_trainable_weights(self._weights.values())
        weights = list(self._weights.values())
        self.optimizer = build_optimizer(optimizer, weights, policy)
        self.set_scheduler(scheduler)
        self._runner, gradient_group = self._set_up_ranks(micro_batch_tokens)
        self._optimizer_step = OptimizerStep(weights, self.optimizer, gradient_group, offload_optimizer)
        self._update_listeners = [module for module in policy.modules() if isinstance(module, UpdateListener)]
        self._loss_scale = 1.0
        uses_fp16 = any(wrapper.precision == "fp16" for wrapper in find_wrappers(policy))
        self._loss_scaler = LossScaler() if uses_fp16 else None
        self._is_offloaded = False
        self._old_policy_version: int | None = None  # Set if a step at this version may compute `old_log_probs`.
        self._scorer = BatchScorer(policy, loss, self._runner, score_keys, reference, cache_reference)
        self._reference = self._scorer.reference

    @property
    def device(self) -> torch.device:
        """The device that the learner computes on, even while it is offloaded."""
        return self._runner.device

    @property
    def is_saveable(self) -> bool:
        """Whether the state is that of `version`. It is not during an optimizer step, or after one that failed."""
        return not self._optimizer_step.is_uncommitted

    def set_scheduler(self, scheduler: SchedulerFactory | None) -> None:
        """Replace the learning-rate scheduler by `scheduler(optimizer)`."""
        self.scheduler = scheduler(self.optimizer) if scheduler else None

    @torch.no_grad()
    def score(self, batch: TensorDict, updates: int | None = None) -> TensorDict:
        """Write those of `old_log_probs`, `ref_log_probs` and `values` that the loss or `score_keys` need.

        Args:
            batch: The batch to modify and return.
            updates: The number of steps that will use the batch. With 1, that step's own forward pass provides
                `old_log_probs`, which saves a pass here.
        """
        self._old_policy_version = self.version if updates == 1 else None
        self._prepare_passes([batch])
        if len(batch):
            with self._explain_out_of_memory():
                self._scorer.write_scores(batch, self.loss, updates)
        return batch

    @torch.enable_grad()
    def step(self, batch: TensorDict) -> dict[str, float]:
        """Take one optimizer step on all of `batch`, and return its metrics. A non-finite gradient skips the step."""
        totals = self._count_totals([batch])

        def compute_gradients(loss_scale: float) -> dict[str, float]:
            with self._explain_out_of_memory():
                metrics = self._run_passes([batch], totals, loss_scale)
            norm = self._optimizer_step.reduce_and_clip_gradients(self.max_grad_norm, loss_scale)
            return metrics | {"grad_norm": norm}

        metrics = self._loss_scaler.run_step(compute_gradients) if self._loss_scaler else compute_gradients(1)
        return metrics | self._apply_gradients(metrics["grad_norm"])

    @torch.no_grad()
    def measure(self, batches: Iterable[TensorDict]) -> dict[str, float]:
        """Score `batches`, and return the loss and its metrics over all of them. The weights do not change."""
        scored_batches = [self.score(batch) for batch in batches]
        with self._explain_out_of_memory():
            return self._run_passes(scored_batches, self._count_totals(scored_batches))

    @torch.no_grad()
    def log_probs(self, batch: TensorDict) -> Tensor:
        """Return the policy's [B, T] log-probs, without gradient, for a batch with the standard keys."""
        self._prepare_passes([batch])
        inputs = self.policy.remap_keys(batch) if isinstance(self.policy, ModelWrapper) else batch
        return self._runner.compute_outputs(self.policy, inputs, [resolve_module_key(self.policy, "log_probs")])[0]

    def iter_weight_files(self, weight_format: str, dtype: torch.dtype) -> Iterator[tuple[str, bytes]]:
        """Yield the name and the content of each file of a weight sync, in a sampler's `weight_format`."""
        self.reload()
        return iter_weight_files(self.policy, weight_format, dtype)

    def iter_checkpoint_tensors(self, dtype: torch.dtype, shapes_only: bool = False) -> Iterator[tuple[str, Tensor]]:
        """Yield the policy's weights under their names in a transformers checkpoint."""
        self.reload()
        return iter_checkpoint_tensors(self.policy, dtype, shapes_only)

    def run_on_workers[T](self, function: Callable[..., T], *arguments: object) -> list[T]:
        """Return `function(learner, *arguments)` from each process that holds weights: here, only this one."""
        return [function(self, *arguments)]

    def offload(self) -> None:
        """Move all state to host memory. The next call that needs the device reloads it."""
        self._move_to(torch.device("cpu"))
        self._is_offloaded = True
        torch.cuda.empty_cache()

    def reload(self) -> None:
        """Move offloaded state back to the device."""
        if self._is_offloaded:
            self._move_to(self.device)
            self._is_offloaded = False

    def discard(self) -> None:
        """Call `offload`. Unlike a sampler, a learner holds nothing that a weight sync could restore."""
        self.offload()

    def state_dict(self) -> StateDict:
        """Return the training state. Of the frozen weights it has only a checksum."""
        return {
            "weights": self._get_trainable_state(),
            "frozen": self._get_frozen_checksum(),
            "reference": self._reference.state_dict() if self._reference else None,
            "optimizer": self.optimizer.state_dict(),
            "scheduler": self.scheduler.state_dict() if self.scheduler else None,
            "version": self.version,
        } | ({"loss_scale": self._loss_scaler.state_dict()} if self._loss_scaler else {})

    def load_state_dict(self, state: StateDict, shards: Path | None = None) -> None:
        """Load `state`. If it is from a sharded checkpoint, `shards` is the file that it was read from."""
        if self._loss_scaler and "loss_scale" in state:
            self._loss_scaler.load_state_dict(state["loss_scale"])
        first_group = set(self.optimizer.param_groups[0]["params"])
        group_names = [name for name, weight in self._weights.items() if weight in first_group]
        state = drop_encoder_adapters(state, self.policy, group_names)
        self.reload()
        check_checkpoint(state, self._get_trainable_state(), self._get_frozen_checksum(), self._reference is not None)
        if shards or self._needs_resharding(state):
            self._optimizer_step.initialize_state()
            state = reshard_state(match_optimizer_indices(self.state_dict(), state), state, shards)
        copy_weights(self._get_trainable_state(), state["weights"])
        if self._reference:
            self._reference.load_state_dict(state["reference"])
        self.optimizer.load_state_dict(state["optimizer"])
        self._optimizer_step.restore_state_device()
        if self.scheduler:
            self.scheduler.load_state_dict(state["scheduler"])
            refresh_learning_rates(self.scheduler)
        self.version = state["version"]
        self._optimizer_step.is_uncommitted = False

    def load_file(self, file: Path) -> None:
        """Load the learner's file of a checkpoint, which any number of workers may have saved."""
        self.load_state_dict(load_state(file, file.stem), file if has_shards(file) else None)

    def _prepare_passes(self, batches: Sequence[TensorDict]) -> None:
        self.reload()
        self._runner.is_batch_replicated = self._runner.group.all_ranks_match(batches)

    def _count_totals(self, batches: Sequence[TensorDict]) -> TensorDict:
        """Return the loss's normalizers, summed over `batches` and over the ranks that have other batches."""
        self._prepare_passes(batches)
        counts = reduce(TensorDict.add, map(self.loss.counts, batches))
        if self._runner.is_batch_replicated:
            return counts
        return reduce(TensorDict.add, self._runner.group.all_gather(counts.cpu()))

    def _apply_gradients(self, norm: float) -> dict[str, float]:
        """Update the weights with the clipped gradients unless `norm` is not finite, and return the step's metrics."""
        missing_bytes = self._optimizer_step.count_missing_state_bytes()
        if missing_bytes and self.device.type == "cuda" and get_free_bytes(self.device) < 2 * missing_bytes:
            release_kv_caches(self.policy)
        self._optimizer_step.apply_gradients(norm)
        learning_rate = float(self.optimizer.param_groups[0]["lr"])
        is_finite = math.isfinite(norm)
        if is_finite:
            if self.scheduler:
                self.scheduler.step()
            for listener in self._update_listeners:
                listener.after_update()
            self.version += 1
            self._optimizer_step.is_uncommitted = False
        else:
            warnings.warn("The gradient is not finite, so this update is skipped.", stacklevel=3)
        return {"grad_norm": norm, "lr": learning_rate, "skipped": float(not is_finite)}

    def _explain_out_of_memory(self) -> AbstractContextManager[None]:
        return explain_out_of_memory(self._runner.token_budget, self._optimizer_step.free_gradients)

    def _get_trainable_state(self) -> dict[str, Tensor]:
        return get_trainable_state(self.policy) | {name: weight.detach() for name, weight in self._weights.items()}

    def _run_passes(self, batches: Sequence[TensorDict], totals: TensorDict, loss_scale: float = 1) -> dict[str, float]:
        def accumulate_loss() -> LossAccumulator:
            if torch.is_grad_enabled():  # A retry starts from zero gradients too.
                self._optimizer_step.allocate_gradients()
            accumulator = LossAccumulator(
                self.policy,
                self.loss,
                self._runner,
                totals,
                version=self.version,
                is_old_policy=self._old_policy_version == self.version,
                loss_scale=self._loss_scale * loss_scale,
            )
            accumulator.add_batches(batches)
            return accumulator

        return self._runner.run_with_retries(self.policy, accumulate_loss).reduce_metrics()

    # `ShardedLearner` overrides the remaining methods.

    def _set_up_ranks(self, token_budget: int | None) -> tuple[MicroBatchRunner, DistributedGroup]:
        """Return the runner, and the ranks over which the gradients of replicated weights are summed."""
        group = DistributedGroup.from_launcher()
        if group.world_size > 1:  # New heads and adapters are initialized randomly.
            for value in self._get_trainable_state().values():
                torch.distributed.broadcast(value, src=0)
        return MicroBatchRunner(token_budget, next(iter(self._weights.values())).device, group), group

    def _move_to(self, device: torch.device) -> None:
        modules: list[nn.Module] = [self.policy, self.loss, *find_teachers(self.policy)]
        for module in modules:
            move_module(module, device)
        if self._reference:
            self._reference.move_to(device)
        self._optimizer_step.restore_state_device()

    def _get_frozen_checksum(self) -> int:
        return compute_frozen_checksum(self.policy)

    def _needs_resharding(self, state: StateDict) -> bool:
        return False
