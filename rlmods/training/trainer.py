"""The training loop of all recipes."""

import sys
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from copy import deepcopy
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from statistics import fmean

from tensordict import TensorDict
from torch import nn

from rlmods.collectors import ReplayBuffer
from rlmods.collectors.protocols import CollectorProtocol
from rlmods.config.schema import RunConfig
from rlmods.core.protocols import LanguagePolicy, LearnerProtocol, Stateful
from rlmods.models.actor_critic import ActorCritic
from rlmods.objectives.protocols import MetricsReporter
from rlmods.recipes.recipe import Recipe
from rlmods.runs.best_model import BestModelKeeper
from rlmods.runs.checkpoints import GlobalRandomState, check_saveable
from rlmods.runs.console import RunConsole
from rlmods.runs.evaluation_metrics import drop_placeholder_rewards
from rlmods.runs.recovery import PartialStep, RecoveryPoint, StateSnapshot
from rlmods.runs.run import Run
from rlmods.runs.run_directory import MetricsRecord
from rlmods.runs.signals import InterruptHandler
from rlmods.training.health import check_learning_signal
from rlmods.utils.atomic_files import atomic_directory
from rlmods.utils.errors import InputError, LearnerLost
from rlmods.utils.interfaces import implements

type Evaluator = Callable[[int], dict[str, float]]
"""A function from the step number to evaluation metrics."""
type Callback[ConfigType: RunConfig] = Callable[[Trainer[ConfigType], MetricsRecord], None]


@dataclass
class Trainer[ConfigType: RunConfig]:
    """The components of a run, and its loop. Callbacks receive it after each step, and `train` returns it."""

    config: ConfigType
    recipe: Recipe
    collector: CollectorProtocol
    buffer: ReplayBuffer
    learner: LearnerProtocol
    run: Run
    evaluator: Evaluator | None
    callbacks: Sequence[Callback[ConfigType]]
    saves_rollouts: bool = False
    resumes_exactly: bool = True
    """Whether to copy the random state after each optimizer step. That is slow relative to a small network's step."""
    batch: TensorDict | None = None
    """The batch of the last step."""
    _rollouts: TensorDict | None = None
    """The episodes of the last step, including those that the recipe did not select."""
    _should_stop: bool = False
    _checkpoint_step: int = 0
    _checkpoint_time: float = 0.0
    _recovery_point: RecoveryPoint | None = None
    _best_model: BestModelKeeper | None = None
    _interrupts: InterruptHandler = field(init=False)
    _phase_seconds: dict[str, float] = field(default_factory=dict)

    @property
    def metrics(self) -> list[MetricsRecord]:
        """One record per logged step."""
        return self.run.metrics

    @property
    def policy(self) -> nn.Module | LanguagePolicy:
        return self.learner.policy

    def fit(self) -> None:
        """Train until the collector is exhausted or a callback calls `stop`, and save the model."""
        with self._advise_resume_on_error():
            self._fit(self.config.resume)

    def stop(self) -> None:
        """End the run after the current step. This is for callbacks."""
        self._should_stop = True

    def _fit(self, resume: bool) -> None:
        check_saveable("the environment", self.collector)
        partial_step = self._restore_state(resume)
        if not partial_step:
            self.collector.update_weights(self.learner)
        if self.config.keep_best:
            self._best_model = BestModelKeeper(
                self.run.folder / "best", self.config.keep_best, self.config.keep_best_mode
            )
        self._recovery_point = None
        self._checkpoint_time = time.monotonic()
        self._interrupts = InterruptHandler(self._can_save, self._save_checkpoint)
        with self._interrupts, RunConsole(self.metrics, self.config.eval_every, self.config.progress) as console:
            with self._save_on_error(), closing(iter(self.collector)) as batches:
                if partial_step:
                    self._finish_step(partial_step)
                if partial_step or self._evaluate_if_due():
                    self._show_progress(console)
                self._update_best_model()
                while not self._should_stop and self._run_step(batches):
                    self._show_progress(console)
            self._save_checkpoint()
            self._interrupts.raise_if_pending()
            self.run.check_directory()
            self._save_model()
            if self._evaluate_if_due(is_last=True):  # The last step is not always known in advance.
                self._show_progress(console)
                self._update_best_model()
        if self._best_model and not self._best_model.result:
            warnings.warn(f"No best model was kept, since {self.config.keep_best} never had a value.", stacklevel=1)

    def _restore_state(self, resume: bool) -> PartialStep | None:
        """Load the latest checkpoint if `resume` is set. Return the unfinished step that it contains, if any."""
        partial_step = PartialStep() if resume and "partial_step" in self.run.list_checkpoint_components() else None
        total_steps = self.collector.total_steps
        started_steps = self.run.get_checkpoint_step() + bool(partial_step)
        if total_steps and total_steps < started_steps:
            raise InputError(f"Cannot resume for {total_steps} steps: the run is already at step {started_steps}.")
        if not resume:
            return None
        components = self._get_stateful_components()
        if partial_step:
            components["partial_step"] = partial_step
        self._checkpoint_step = self.run.resume(**components)
        if self._checkpoint_step:
            self._print_status(f"{self.run.folder} resumes from step {self._checkpoint_step}.")
        else:
            self._print_status(f"{self.run.folder} has no checkpoint, so the run starts at step 0.")
        return partial_step

    def _run_step(self, batches: Iterator[TensorDict]) -> bool:
        """Train on the next batch. Return False if there is none."""
        self._interrupts.raise_if_pending()
        self._phase_seconds = {}
        self._set_recovery_point(self._snapshot_components())
        with self._time_phase("sample"):
            batch = next(batches, None)
        if batch is None:
            self._recovery_point = None
            return False
        self._finish_step(self._score_batch(batch))
        return True

    def _score_batch(self, sampled: TensorDict) -> PartialStep:
        """Select the training rows, and add their log-probs and advantages."""
        with self._time_phase("score"):
            batch = self.recipe.select(sampled) if self.recipe.select else sampled
            is_single_update = self.buffer.passes == 1 and len(batch) <= (self.buffer.batch_size or len(batch))
            batch = self.learner.score(batch, updates=1 if is_single_update else None)
            if self.recipe.advantage and len(batch):
                batch = self.recipe.advantage(batch)
        step = PartialStep(batch, sampled if self.recipe.select else None, seconds=self._phase_seconds)
        step.collector_metrics = self._drop_placeholder_rewards(self.collector.metrics)
        for component in (self.recipe.select, self.recipe.advantage):
            if implements(component, MetricsReporter):
                step.recipe_metrics |= component.metrics
        return step

    def _finish_step(self, step: PartialStep) -> None:
        """Update the policy and the sampler, then log, evaluate, run the callbacks and save."""
        self.batch = step.batch
        self._phase_seconds = step.seconds
        with self._time_phase("update"):
            self._update_policy(step)
        with self._time_phase("sync"):
            self.collector.update_weights(self.learner)
        self._log_step(step)
        self._interrupts.raise_if_pending()
        self._evaluate_if_due()
        check_learning_signal(self.metrics, self.recipe)
        with self.run.extend_last_step() as record:
            for callback in self.callbacks:
                callback(self, record)
        self._update_best_model()
        if self._is_checkpoint_due():
            self._save_checkpoint()

    def _update_policy(self, step: PartialStep) -> None:
        """Run the remaining optimizer steps. The first overwrites the old weights, so checkpoints include `step`."""
        snapshots: dict[str, Stateful] = {"buffer": StateSnapshot(self.buffer.state_dict())}
        self.buffer.extend(step.batch)
        for minibatch in islice(self.buffer.drain(), len(step.update_metrics), None):
            self._interrupts.raise_if_pending()
            step.update_metrics.append(self.learner.step(minibatch))
            if self.resumes_exactly:
                snapshots["random_state"] = StateSnapshot(GlobalRandomState().state_dict())
            self._set_recovery_point(snapshots | {"partial_step": step.copy()})

    def _log_step(self, step: PartialStep) -> None:
        metrics = step.collector_metrics | _average_metrics(step.update_metrics) | step.recipe_metrics
        metrics |= {"time/step": sum(self._phase_seconds.values())} | self._phase_seconds
        self._rollouts = step.batch if step.sampled is None else step.sampled
        self.run.log(metrics | self._measure_performance(metrics), self._rollouts if self.saves_rollouts else None)

    def _show_progress(self, console: RunConsole) -> None:
        console.show_record(self.metrics[-1], self.collector.total_steps)

    def _measure_performance(self, metrics: Mapping[str, float]) -> dict[str, float]:
        """Return the `perf/` metrics of the step that has `metrics`."""
        return {}

    def _evaluate_if_due(self, is_last: bool = False) -> bool:
        """Evaluate at most once per step. The step is already logged, so a failed evaluation does not lose it."""
        step = self.run.step
        interval = self.config.eval_every
        is_due = is_last or step in (0, self.collector.total_steps) or (interval and step % interval == 0)
        if not (self.evaluator and is_due) or (self.metrics and "time/eval" in self.metrics[-1]):
            return False
        self._set_recovery_point(self._snapshot_components())  # A resumed run repeats an unfinished evaluation.
        with self._time_phase("eval"):
            results = self._drop_placeholder_rewards(self.evaluator(step))
        metrics = {f"eval/{name}": value for name, value in results.items()}
        metrics["time/eval"] = self._phase_seconds["time/eval"]
        self._recovery_point = None
        if self.metrics:
            self.run.update_last_record(metrics)
        else:
            self.run.log(metrics, step=0)
        return True

    @contextmanager
    def _time_phase(self, name: str) -> Iterator[None]:
        start_time = time.perf_counter()
        yield
        self._phase_seconds[f"time/{name}"] = time.perf_counter() - start_time

    def _drop_placeholder_rewards(self, metrics: dict[str, float]) -> dict[str, float]:
        """Remove the reward metrics of a run without a reward, in which they are always 0."""
        return metrics if self.recipe.needs_reward else drop_placeholder_rewards(metrics)

    def _print_status(self, message: str) -> None:
        if self.config.progress:
            print(message, file=sys.stderr)

    def _get_stateful_components(self) -> dict[str, Stateful]:
        """Return the components that a checkpoint contains, by the names of their files."""
        components: dict[str, Stateful] = {"collector": self.collector, "buffer": self.buffer, "learner": self.learner}
        optional: dict[str, object] = {"advantage": self.recipe.advantage, "select": self.recipe.select}
        optional |= {f"callback_{index}": callback for index, callback in enumerate(self.callbacks)}
        return components | {name: component for name, component in optional.items() if implements(component, Stateful)}

    def _snapshot_components(self) -> dict[str, Stateful]:
        """Copy the state that sampling and scoring change."""
        components = self._get_stateful_components()
        names = components.keys() & {"collector", "advantage", "select"}
        states = {name: deepcopy(components[name].state_dict()) for name in names}
        states |= {"buffer": self.buffer.state_dict(), "random_state": GlobalRandomState().state_dict()}
        return {name: StateSnapshot(state) for name, state in states.items()}

    def _set_recovery_point(self, overrides: Mapping[str, Stateful]) -> None:
        self._recovery_point = RecoveryPoint(self.run.step, self.learner.version, overrides)

    def _get_recovery_point(self) -> RecoveryPoint:
        """Between steps the live state is that of the last step, so the result has no overrides."""
        if self._recovery_point and self._recovery_point.step == self.run.step:
            return self._recovery_point
        return RecoveryPoint(self.run.step, self.learner.version, {})

    def _can_save(self) -> bool:
        return self.learner.is_saveable and self.learner.version == self._get_recovery_point().learner_version

    def _is_checkpoint_due(self) -> bool:
        if self.config.save_every and self.run.step % self.config.save_every == 0:
            return True
        minutes = self.config.save_minutes
        return bool(minutes and time.monotonic() - self._checkpoint_time >= 60 * minutes)

    @contextmanager
    def _save_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if not isinstance(error, LearnerLost) and self._can_save():
                self._save_checkpoint()
            raise

    @contextmanager
    def _advise_resume_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            if self._checkpoint_step:
                self._print_status(
                    f"{self.run.folder} has a checkpoint of step {self._checkpoint_step}. Set resume=true to continue."
                )
            raise

    def _save_checkpoint(self) -> None:
        if self.config.save_every and self.run.step > self._checkpoint_step:
            with self._interrupts.defer():
                self.run.save(**self._get_stateful_components() | dict(self._get_recovery_point().overrides))
                self._checkpoint_step = self.run.step
                self._checkpoint_time = time.monotonic()

    def _update_best_model(self) -> None:
        """Save the model if the last record has the best value of `keep_best`, and detect a name that is not logged."""
        if self._best_model is None:
            return
        self._best_model.check_metric(self.metrics, bool(self.callbacks))
        if self.metrics:
            self.run.check_directory()
            self._best_model.save_if_improved(self.metrics[-1], self._export_policy)

    def _save_model(self) -> None:
        with atomic_directory(self.run.folder / "model") as directory:
            self._export_policy(directory)

    def _export_policy(self, directory: Path) -> None:
        assert isinstance(self.policy, ActorCritic)  # `LanguageTrainer` overrides both methods.
        self.policy.save_pretrained(directory)


def _average_metrics(updates: Sequence[Mapping[str, float]]) -> dict[str, float]:
    names = dict.fromkeys(name for update in updates for name in update)
    return {name: fmean(update[name] for update in updates if name in update) for name in names}
