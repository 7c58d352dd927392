"""The synchronous collector: each step samples and scores complete groups, and yields them as one batch."""

import math
import warnings
from collections.abc import Callable, Generator, Sequence
from contextlib import AsyncExitStack
from copy import deepcopy
from itertools import zip_longest
from random import Random
from typing import Any

import torch
from tensordict import TensorDict

from rlmods.collectors.dynamic_sampling import mark_dropped
from rlmods.collectors.episode_metrics import summarize
from rlmods.collectors.failure_monitor import WINDOW_STEPS, FailureMonitor
from rlmods.core.batch import group_rows_by_id, stack_rows
from rlmods.core.protocols import HasPrecision, StateDict
from rlmods.core.sampler import Sampler, Sampling
from rlmods.distributed.process_group import DistributedGroup
from rlmods.envs import ChatEnv
from rlmods.envs.episode_runner import EpisodeRunner
from rlmods.utils.closeable import Closeable
from rlmods.utils.concurrency import gather, run_blocking
from rlmods.utils.errors import InputError, WorkerLost, check_at_least
from rlmods.utils.interfaces import implements
from rlmods.utils.seeds import derive_seed
from rlmods.weight_sync.colocation import Colocation
from rlmods.weight_sync.source import WeightSource
from rlmods.weight_sync.updater import create_updater

EXHAUSTED_MESSAGE = "This collector is exhausted. To iterate over the data several times, construct it with epochs=."
_MAX_RECOVERIES_PER_BATCH = 3


def check_no_cutoffs(top_k: int | None, top_p: float) -> None:
    """Raise `InputError` if `top_k` or `top_p` truncates the distribution, for a sampler that renormalizes it."""
    if top_k or top_p < 1:
        raise InputError(
            f"vLLM renormalizes log-probs under top_k and top_p (here {top_k} and {top_p}), so training needs "
            "replay_candidates=true. Set that, unset both, or set sampler=local."
        )


class Collector(Closeable):
    """An iterable that yields one batch of `prompts_per_step` groups of `group_size` episodes at each step.

    Under torchrun or accelerate, each rank samples a subset of the groups, and all ranks get the complete batch.

    Args:
        env: Supplies the prompts and runs the episodes.
        sampler: Generates the completions. It may be the learner's policy.
        prompts_per_step: The number of groups in a batch.
        group_size: The number of episodes for each prompt.
        steps: The maximum number of batches.
        epochs: The maximum number of passes over the prompts. It is 1 if `steps` is not set either.
        keep: The filter for dynamic sampling, such as `has_signal`. Groups that fail it are replaced by new prompts.
            If none passes, the last round is yielded with `dropped` set and `action_mask` cleared.
        max_refills: The maximum number of additional sampling rounds per step that replace dropped groups.
        seed: The seed of the prompt order and of every sampled token.
        updater: The function that `update_weights` calls. By default a `WeightUpdater` or a `VLLMUpdater`.
        share_devices: Whether the sampler and the learner are colocated. If so, the idle one is offloaded.
        **sampling: The options of `Sampling`: `max_new_tokens`, `temperature`, `top_k`, `top_p`, `stop`,
            `end_tokens`, `max_reasoning_tokens`, `top_log_probs`, `replay_candidates` and `replay_routing`. The last
            two default to True.

    Attributes:
        metrics: The metrics of all episodes that the last step sampled, including those of dropped groups.

    Example:
        >>> from rlmods.collectors import Collector
        >>> from rlmods.envs import ChatEnv, Reward
        >>> from rlmods.testing import ScriptedSampler
        >>> def is_correct(completions):
        ...     return [float(completion == "4") for completion in completions]
        >>> env = ChatEnv(["What is 2 + 2?"], [Reward(is_correct)])
        >>> collector = Collector(env, ScriptedSampler(["4", "5"]), group_size=2)
        >>> (batch,) = collector
        >>> batch["reward"].tolist(), collector.metrics["reward/mean"]
        ([1.0, 0.0], 0.5)
    """

    _is_for_training = True

    def __init__(
        self,
        env: ChatEnv,
        sampler: Sampler,
        *,
        prompts_per_step: int = 8,
        group_size: int = 8,
        steps: int | None = None,
        epochs: int | None = None,
        keep: Callable[[TensorDict], bool] | None = None,
        max_refills: int = 10,
        seed: int = 0,
        updater: Callable[[WeightSource], None] | None = None,
        share_devices: bool = False,
        **sampling: Any,
    ) -> None:
        check_at_least(1, prompts_per_step=prompts_per_step, group_size=group_size, steps=steps, epochs=epochs)
        check_at_least(0, max_refills=max_refills)
        if sampler.tokenizer is None:
            raise InputError("A Collector needs a sampler with a tokenizer: TransformersWrapper(model, tokenizer).")
        replay_defaults = dict.fromkeys(["replay_candidates", "replay_routing"], self._is_for_training)
        sampling = replay_defaults | sampling
        self.sampling = Sampling(seed=seed, **sampling)
        if self._is_for_training and not (sampler.returns_unfiltered_log_probs or self.sampling.has_candidates):
            check_no_cutoffs(self.sampling.top_k, self.sampling.top_p)
        self.env = env
        self.sampler = sampler
        self.prompts_per_step = prompts_per_step
        self.group_size = group_size
        self._max_steps = steps
        self.keep = keep
        self.max_refills = max_refills
        self.seed = seed
        self.updater = updater or create_updater(sampler, share_devices)
        self.share_devices = share_devices
        self.step = 0
        self.metrics: dict[str, float] = {}
        self._process_group = DistributedGroup.from_launcher() if self._is_for_training else DistributedGroup()
        self._max_prompts = math.inf if steps and not epochs else (epochs or 1) * len(env)
        self._prompt_count = 0  # Drawn so far. It is also the id of the next group.
        self.total_steps = self._count_total_steps(pending_count=0)
        self._overlong_count = 0
        self._consecutive_empty_groups = 0
        self._is_exhausted = False
        # An evaluation starts from the lowest returns of training, and must not change them.
        self._failure_policy = env.failure_policy if self._is_for_training else deepcopy(env.failure_policy)
        window_size = WINDOW_STEPS * prompts_per_step if self._is_for_training else None
        self._failure_monitor = FailureMonitor(env.failure_policy.max_failure_rate, window_size)
        env.check_lengths(sampler, self.sampling)

    def __iter__(self) -> Generator[TensorDict]:
        if self._is_exhausted:
            raise InputError(EXHAUSTED_MESSAGE)
        while self.step < (self.total_steps or math.inf) and self._has_prompts():
            batch = self._collect_with_recovery()
            if batch is None:
                continue
            self.step += 1
            if implements(self.sampler, HasPrecision) and self.sampler.precision == "fp8":
                # The key enables the importance correction, which fp8 log-probs need as stale ones do.
                batch.setdefault("staleness", torch.zeros(len(batch), dtype=torch.int64))
            Colocation(self.sampler, self.share_devices).finish_sampling()
            yield batch
        self._is_exhausted = True

    def update_weights(self, learner: WeightSource) -> None:
        """Sync the weights and the policy version of `learner` to the sampler."""
        self.updater(learner)

    def state_dict(self) -> StateDict:
        return {
            "step": self.step,
            "drawn": self._prompt_count,
            "version": self.sampler.version,
            "env": self.env.state_dict(),
            "lowest_returns": dict(self._failure_policy.lowest_returns),
        }

    def load_state_dict(self, state: StateDict) -> None:
        if state.get("pending"):
            raise InputError(
                f"The state has {len(state['pending'])} groups in flight, which only an AsyncCollector can resume. "
                "Set max_staleness above 0."
            )
        self.env.load_state_dict(state["env"])
        self.step = state["step"]
        self.sampler.version = state["version"]
        self._prompt_count = state["drawn"]
        self._failure_policy.lowest_returns = dict(state.get("lowest_returns", {}))
        self.total_steps = self._count_total_steps(pending_count=0)
        self._is_exhausted = False

    def _count_total_steps(self, pending_count: int) -> int | None:
        """Return the step at which `steps` or `epochs` is reached. Dropped groups exhaust the epochs earlier."""
        if self._max_prompts == math.inf:
            return self._max_steps
        remaining_count = max(0, self._max_prompts - self._prompt_count) + pending_count
        last_step = self.step + math.ceil(remaining_count / self.prompts_per_step)
        return min(last_step, self._max_steps or last_step)

    def _has_prompts(self) -> bool:
        return self._prompt_count < self._max_prompts

    def _collect_with_recovery(self) -> TensorDict | None:
        """Collect a batch. If a replica or an environment worker is lost, wait for its restart and retry."""
        for _ in range(_MAX_RECOVERIES_PER_BATCH):
            try:
                return self._collect_batch()
            except WorkerLost as error:
                self.close()
                self.sampler.recover()
                warnings.warn(f"{error} The groups that were in flight start again.", stacklevel=1)
        return self._collect_batch()

    def _collect_batch(self) -> TensorDict | None:
        """Return the next batch, or None if the environment dropped all remaining prompts."""
        initial_state = deepcopy(self.state_dict())
        try:
            return run_blocking(self._sample_with_refills())
        except BaseException:
            self.load_state_dict(initial_state)  # A checkpoint that is saved after the error must lose no prompt.
            raise

    async def _sample_with_refills(self) -> TensorDict | None:
        self._overlong_count = 0
        sampled_rows: list[TensorDict] = []
        kept_groups: list[list[TensorDict]] = []
        sampled_group_count = 0
        for _ in range(1 + self.max_refills):
            missing_count = self.prompts_per_step - len(kept_groups)
            if missing_count <= 0:
                break
            # Estimate the number of prompts that fills the batch from the acceptance rate so far.
            estimated_count = math.ceil(missing_count * (sampled_group_count + 1) / (len(kept_groups) + 1))
            rows = await self._sample_groups(min(self.prompts_per_step, estimated_count))
            if not rows:
                break
            last_round = stack_rows(rows)
            self.env.order.observe(last_round)
            sampled_rows += rows
            for row_indices in group_rows_by_id(last_round["group_id"]):
                sampled_group_count += 1
                if self.keep is None or self.keep(last_round[row_indices]):
                    kept_groups.append([rows[index] for index in row_indices])
        if not sampled_rows:
            return None
        self._failure_monitor.check_limit()
        if self.keep is not None:
            self._failure_policy.penalize(sampled_rows)  # A later round may have had a lower return.
        kept_groups = kept_groups[: self.prompts_per_step]
        if self.keep is None:
            self._update_metrics(last_round, len(kept_groups))
            return last_round
        self._update_metrics(stack_rows(sampled_rows), len(kept_groups))
        if not kept_groups:
            return mark_dropped(last_round.copy(), True)
        return mark_dropped(stack_rows([row for group in kept_groups for row in group]), False)

    def _update_metrics(self, sampled: TensorDict, kept_group_count: int) -> None:
        sampler_metrics = self.sampler.pop_metrics()
        self.metrics = summarize(sampled) | (sampler_metrics if self._is_for_training else {})
        if self.env.overlong != "error":
            self.metrics["prompts/overlong"] = self._overlong_count
        if self.keep is None:
            return
        self.metrics |= {"groups/sampled": len(sampled["group_id"].unique()), "groups/kept": kept_group_count}
        if not kept_group_count:
            warnings.warn(
                f"No group passed dynamic sampling within max_refills={self.max_refills}. This step has no gradient.",
                stacklevel=1,
            )

    async def _sample_groups(self, count: int) -> list[TensorDict]:
        """Return the rows of up to `count` groups. All resets finish before sampling, for a fixed request order."""
        groups: list[list[EpisodeRunner]] = []
        process_group = self._process_group
        async with AsyncExitStack() as cleanup:
            while len(groups) < count and self._has_prompts():
                draws = self._draw_prompts(count - len(groups))
                groups += filter(None, await gather(self._reset_group(self.sampler, *ids, cleanup) for ids in draws))
            local_groups = groups[process_group.rank :: process_group.world_size]
            local_results = await gather(self.env.run_group(self.sampling, episodes) for episodes in local_groups)
            results_by_rank = process_group.all_gather(local_results)
        interleaved = zip_longest(*results_by_rank, fillvalue=())  # Restores the order of `groups`.
        finished_groups = [rows for results in interleaved for rows in results if rows]
        for rows in finished_groups:
            self._record_outcomes(rows)
        all_rows = [row for rows in finished_groups for row in rows]
        self._failure_policy.penalize(all_rows)
        return all_rows

    def _record_outcomes(self, group_rows: Sequence[TensorDict]) -> None:
        self._failure_policy.observe(group_rows)
        self._failure_monitor.record_group(group_rows)

    async def _reset_group(
        self, sampler: Sampler, prompt_id: int, group_id: int, cleanup: AsyncExitStack
    ) -> list[EpisodeRunner]:
        """Return the episodes of a new group, or an empty list if the environment drops the prompt."""
        episodes, overlong = await self.env.reset(sampler, self.sampling, prompt_id, group_id, self.group_size, cleanup)
        self._overlong_count += overlong
        self._consecutive_empty_groups = 0 if episodes else self._consecutive_empty_groups + 1
        if self._consecutive_empty_groups > max(2 * len(self.env), 100):
            raise InputError(
                "Every prompt that the environment draws is overlong, and is dropped. "
                "Raise max_prompt_tokens, or set overlong=truncate."
            )
        return episodes

    def _draw_prompts(self, max_count: int) -> list[tuple[int, int]]:
        """Return `(prompt_id, group_id)` for up to `max_count` prompts, within the limit of `epochs`."""
        count = int(min(max_count, self._max_prompts - self._prompt_count))
        if count <= 0:
            return []
        size = len(self.env)
        rng = Random(derive_seed(self.seed, "order", self._prompt_count))
        prompt_ids = [int(index) for index in self.env.order.draw(count, size, rng)]
        if len(prompt_ids) != count or not all(0 <= index < size for index in prompt_ids):
            name = type(self.env.order).__name__
            raise InputError(f"{name}.draw must return {count} row indices below {size}, not {prompt_ids}.")
        group_ids = range(self._prompt_count, self._prompt_count + count)
        self._prompt_count += count
        return list(zip(prompt_ids, group_ids, strict=True))


class EvaluationCollector(Collector):
    """A `Collector` whose batches are not trained on.

    It allows `top_k` and `top_p` with any sampler, omits the sampler's metrics, and samples all groups on each rank.
    """

    _is_for_training = False
