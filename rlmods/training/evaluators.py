"""The evaluators of a language model run. Each is a function from the step number to metrics."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from typing import Any

from tensordict import TensorDict

from rlmods.collectors import DatasetCollector, Examples, WeightUpdater
from rlmods.config.schema import Config
from rlmods.core.protocols import LanguagePolicy, LearnerProtocol
from rlmods.core.sampler import Sampler, Sampling
from rlmods.envs import ChatEnv
from rlmods.envs.task_batches import cat_task_batches
from rlmods.recipes.recipe import Recipe
from rlmods.runs.evaluation import evaluate, select_task_failure_policy
from rlmods.runs.evaluation_metrics import combine_set_metrics
from rlmods.runs.run import Run
from rlmods.training.evaluation_sets import EvaluationSet, set_error_context
from rlmods.training.trainer import Evaluator
from rlmods.weight_sync.colocation import Colocation


def get_sampling_options(config: Config) -> dict[str, Any]:
    """Return the keyword arguments of `Sampling` for training."""
    return {
        "max_new_tokens": config.max_new_tokens,
        "max_reasoning_tokens": config.max_reasoning_tokens,
        "temperature": config.temperature,
        "top_k": config.top_k,
        "top_p": config.top_p,
        "stop": config.stop,
    }


def get_evaluation_options(config: Config) -> dict[str, Any]:
    """Return the keyword arguments of `evaluate`."""
    return get_sampling_options(config) | {
        "temperature": config.temperature if config.eval_temperature is None else config.eval_temperature,
        "samples": config.eval_samples,
        "seed": config.seed,
        "pass_threshold": config.pass_threshold,
    }


def check_sets(sets: Sequence[EvaluationSet], sampler: Sampler) -> None:
    """Check the prompts of every sampled set, so that an error precedes all sampling."""
    for evaluation_set in sets:
        if isinstance(evaluation_set.source, ChatEnv):
            with set_error_context(evaluation_set.name):
                evaluation_set.source.check_lengths(sampler, Sampling(**get_sampling_options(evaluation_set.config)))


def sample_set(
    evaluation_set: EvaluationSet, sampler: Sampler, confidence: float | None = None
) -> tuple[dict[str, float], TensorDict]:
    """Evaluate by sampling. Return the metrics and the episodes."""
    env = copy(evaluation_set.source)
    assert isinstance(env, ChatEnv)
    if evaluation_set.task_name:
        env.failure_policy = select_task_failure_policy(env, evaluation_set.task_name)
    batches: list[TensorDict] = []
    options = get_evaluation_options(evaluation_set.config)
    with set_error_context(evaluation_set.name):
        metrics = evaluate(sampler, env, confidence=confidence, on_rollouts=batches.append, **options)
    return metrics, batches[0]


def merge_metrics(metrics_by_set: Mapping[str | None, dict[str, float]]) -> dict[str, float]:
    """Return the metrics of the only, unnamed set, or else those of all sets under their names."""
    if None in metrics_by_set:
        return metrics_by_set[None]
    return combine_set_metrics({str(name): metrics for name, metrics in metrics_by_set.items()})


def merge_rollouts(batches_by_set: Mapping[str | None, TensorDict]) -> TensorDict:
    """Return the episodes of the only, unnamed set, or else those of all sets with their names in `task`."""
    if None in batches_by_set:
        return batches_by_set[None]
    return cat_task_batches({str(name): batch for name, batch in batches_by_set.items()})


def build_evaluator(
    sets: Sequence[EvaluationSet],
    build_collector: Callable[[Examples, Config], DatasetCollector],
    sampler: Sampler | LanguagePolicy,
    learner: LearnerProtocol,
    recipe: Recipe,
    config: Config,
    run: Run,
) -> Evaluator:
    """Evaluate each set by sampling, or by measuring the loss on the batches from `build_collector` if it is offline.

    If the recipe needs no reward, the loss is also measured on the sampled episodes.
    """
    offline_batches = {}
    sampled_sets = []
    for evaluation_set in sets:
        if isinstance(evaluation_set.source, Examples):
            with set_error_context(evaluation_set.name):
                collector = build_collector(evaluation_set.source, evaluation_set.config)
                offline_batches[evaluation_set.name] = list(collector)
        else:
            sampled_sets.append(evaluation_set)
    if sampled_sets:
        assert isinstance(sampler, Sampler)
        check_sets(sampled_sets, sampler)

    def sample_sets(step: int) -> dict[str | None, dict[str, float]]:
        assert isinstance(sampler, Sampler)
        if recipe.form:  # An offline collector does not update the sampler's weights.
            WeightUpdater(sampler)(learner)
        metrics = {}
        batches = {}
        for evaluation_set in sampled_sets:
            metrics[evaluation_set.name], batches[evaluation_set.name] = sample_set(evaluation_set, sampler)
        rollouts = merge_rollouts(batches)
        if config.save_rollouts:
            run.save_rollouts(rollouts, step, prefix="eval")
        run.log_samples(rollouts, step, split="eval")
        if recipe.needs_reward:
            return metrics
        with Colocation(sampler, config.share_devices).activate_learner(learner):
            return {name: metrics[name] | learner.measure([batch]) for name, batch in batches.items()}

    def evaluate_step(step: int) -> dict[str, float]:
        metrics = {name: learner.measure(batches) for name, batches in offline_batches.items()}
        return merge_metrics(metrics | (sample_sets(step) if sampled_sets else {}))

    return evaluate_step
