"""Runs a sweep on Ray Tune, with ASHA for early stopping."""

import logging
import os
import sys
import time
from collections.abc import Mapping
from pathlib import Path

import ray
from ray import tune
from ray.tune.experiment import Trial as TuneTrial
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search.basic_variant import BasicVariantGenerator

from rlmods.cluster.actors import connect_to_ray
from rlmods.runs.run_directory import MetricsReader, MetricsRecord
from rlmods.sweeps.metric import SweepMetric, get_metric_history
from rlmods.sweeps.ranking import Ranking, TrialResult
from rlmods.sweeps.search import SweepConfig
from rlmods.sweeps.space import Categorical, Distribution
from rlmods.sweeps.trial import SHUTDOWN_TIMEOUT_SECONDS, Trial, get_trial_dir
from rlmods.utils.errors import InputError, suggest_closest_name

_POLL_SECONDS = 0.2


class TrialMonitor(tune.Trainable):
    """Starts a trial's process, and reports each value of the sweep's metric to Tune.

    A result has these keys: "ended", whether the trial ended by itself instead of being stopped; "step" and "score",
    the value with the sign that makes higher better; "error"; and "done", which ends the trial in Tune.
    """

    def setup(self, config: Mapping[str, float], sweep: SweepConfig, sweep_dir: Path, cwd: str) -> None:
        run_dir = _get_run_dir(sweep_dir, self.trial_id)
        self._metric = SweepMetric(sweep.metric, sweep.mode)
        self._reader = MetricsReader(run_dir)
        self._processed_count = 0
        self._latest_metrics: MetricsRecord = {}
        self._has_script = bool(sweep.script)
        self._trial = Trial(run_dir, sweep.options | _decode_sample(sweep, config), sweep.script, cwd)

    def step(self) -> dict[str, object]:
        """Return the next result. Return within about a second, since Tune can stop a trial only between calls."""
        for _ in range(round(1 / _POLL_SECONDS)):
            has_ended = self._trial.process.poll() is not None
            records = self._reader.read()
            if has_ended and (error := self._trial.get_error()):
                return {"done": True, "ended": True, "error": error}
            # The latest step may be the final one, and a trial must not be stopped while it saves its model.
            reportable_count = len(records) if has_ended else len(records) - 1
            while self._processed_count < reportable_count:
                record = records[self._processed_count]
                self._processed_count += 1
                if result := self._build_result(record):
                    return {"ended": has_ended} | result
            if has_ended:
                return {"done": True, "ended": True}
            time.sleep(_POLL_SECONDS)
        return {"ended": False}

    def cleanup(self) -> None:
        self._trial.close()

    def _build_result(self, record: MetricsRecord) -> dict[str, object] | None:
        """Return the score in `record`, if any. Return an error if the evaluation at step 0 lacks the metric."""
        self._latest_metrics |= record
        name = self._metric.select_name([self._latest_metrics])
        is_initial_evaluation = not self._has_script and not record["step"]
        if is_initial_evaluation and name.startswith("eval/") and name not in record:
            error = f"The trial's evaluation has no {name!r}.{suggest_closest_name(name, record)}"
            return {"done": True, "ended": True, "error": error}
        history = get_metric_history([record], name)
        if not history:
            return None
        step, value = history[0]
        return {"step": step, "score": self._metric.get_sign(name) * value}


class _ProgressCallback(tune.Callback):
    """Prints the start of each trial, and counts the trials that have ended."""

    ended_count = 0

    def on_trial_start(self, iteration: int, trials: list[TuneTrial], trial: TuneTrial, **_: object) -> None:
        print(f"{_get_run_dir(Path(), trial.trial_id)} starts.", file=sys.stderr)

    def on_trial_complete(self, *_: object, **__: object) -> None:
        self.ended_count += 1

    on_trial_error = on_trial_complete


def run_sweep(sweep: SweepConfig) -> Ranking:
    """Run the trials of `sweep` on the Ray cluster, and return their results."""
    ranking = Ranking.from_options(sweep.options, SweepMetric(sweep.metric, sweep.mode))
    connect_to_ray()
    progress = _ProgressCallback()
    tuner = _build_tuner(sweep, ranking.sweep_dir, progress)
    os.environ.update(
        TUNE_DISABLE_AUTO_CALLBACK_LOGGERS="1",
        TUNE_DISABLE_STRICT_METRIC_CHECKING="1",
        TUNE_FORCE_TRIAL_CLEANUP_S=str(SHUTDOWN_TIMEOUT_SECONDS + 10),
    )
    # Tune warns that its log files are missing, and suggests a way to resume that does not apply here.
    logging.getLogger("ray.tune").setLevel(logging.CRITICAL)
    for result in tuner.fit():
        last_result = result.metrics or {}
        if "trial_id" not in last_result:
            continue
        run_dir = _get_run_dir(ranking.sweep_dir, last_result["trial_id"])
        error = last_result.get("error") or (result.error and str(result.error).strip().rpartition("\n")[2])
        values = _decode_sample(sweep, result.config)
        ranking.results.append(TrialResult(run_dir, values, error, was_stopped=not last_result.get("ended")))
    ranking.was_interrupted = progress.ended_count < sweep.trial_count  # After Ctrl-C, `fit` returns normally.
    return ranking


def _build_tuner(sweep: SweepConfig, sweep_dir: Path, progress: _ProgressCallback) -> tune.Tuner:
    resources = _get_trial_resources(sweep)
    trainable = tune.with_parameters(TrialMonitor, sweep=sweep, sweep_dir=sweep_dir, cwd=str(Path.cwd()))
    scheduler = ASHAScheduler("step", "score", "max", max_t=10**9, grace_period=sweep.min_steps, reduction_factor=2)
    return tune.Tuner(
        tune.with_resources(trainable, resources),
        param_space={name: _build_tune_domain(distribution) for name, distribution in sweep.space.items()},
        tune_config=tune.TuneConfig(
            num_samples=sweep.trials,
            search_alg=BasicVariantGenerator(random_state=sweep.seed, max_concurrent=sweep.parallel or 0),
            scheduler=scheduler if sweep.early_stopping else None,
        ),
        run_config=tune.RunConfig(
            name="tune",
            storage_path=str(sweep_dir),
            verbose=0,
            callbacks=[progress],
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
        ),
    )


def _get_trial_resources(sweep: SweepConfig) -> dict[str, float]:
    """Return the Ray resources of one trial. Raise `InputError` if the cluster has fewer."""
    available = ray.cluster_resources()
    gpus = min(1, available.get("GPU", 0)) if sweep.gpus is None else sweep.gpus
    resources = {"CPU": sweep.cpus, "GPU": gpus}
    for name, required in resources.items():
        if required > available.get(name, 0):
            raise InputError(f"A trial needs {required} {name}s, but the cluster has {available.get(name, 0):.0f}.")
    return resources


def _build_tune_domain(distribution: Distribution) -> object:
    if isinstance(distribution, Categorical):
        # Tune saves its samples to disk, and the values may be credentials. So it samples their indices.
        indices = range(len(distribution.values))
        return tune.grid_search(indices) if distribution.type == "grid" else tune.choice(indices)
    if distribution.type == "randint":
        return tune.randint(distribution.low, distribution.high + 1)
    if distribution.type == "loguniform":
        return tune.loguniform(distribution.low, distribution.high)
    return tune.uniform(distribution.low, distribution.high)


def _decode_sample(sweep: SweepConfig, sample: Mapping[str, float]) -> dict[str, object]:
    """Return the option values for a sample from Tune, in which a categorical option is an index."""
    return {
        name: distribution.values[int(sample[name])] if isinstance(distribution, Categorical) else sample[name]
        for name, distribution in sweep.space.items()
    }


def _get_run_dir(sweep_dir: Path, trial_id: str) -> Path:
    """Return the directory of a trial. Tune's `trial_id` has the form `<prefix>_<index>`."""
    return get_trial_dir(sweep_dir, int(trial_id.rpartition("_")[2]))
