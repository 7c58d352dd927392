"""Construction of a language model's trainer from its config and recipe."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING

import rlmods
from rlmods.collectors import AsyncCollector, Collector, DatasetCollector, Examples, ReplayBuffer
from rlmods.config.options import Options
from rlmods.config.plugins import PluginLoader
from rlmods.config.schema import DEFAULT_ONLINE_STEPS, Config
from rlmods.core.protocols import LanguagePolicy, LearnerProtocol, SchedulerFactory
from rlmods.core.sampler import Sampler
from rlmods.data.disk_backed_list import ROWS_IN_MEMORY
from rlmods.envs import ChatEnv
from rlmods.learners.schedules import build_lr_scheduler
from rlmods.recipes.base import drop_unset
from rlmods.recipes.recipe import Recipe
from rlmods.recipes.registry import build_recipe
from rlmods.runs.hub import prepare_repository
from rlmods.runs.loggers import LoggerSpec
from rlmods.runs.run import Run
from rlmods.training.data_checksums import describe_data
from rlmods.training.env_builder import Source, build_sources
from rlmods.training.evaluation_sets import EvaluationSet
from rlmods.training.evaluators import build_evaluator, get_sampling_options
from rlmods.training.initial_models import prepare_initial_models
from rlmods.training.language_trainer import LanguageTrainer
from rlmods.training.learning_rate import set_default_learning_rate
from rlmods.training.model_builder import ModelSources
from rlmods.training.placement import build_sampler_and_learner, check_cluster
from rlmods.training.resume import open_run, read_saved_config, restore_saved_options
from rlmods.training.trainer import Callback, Evaluator
from rlmods.training.validation import check_constant_schedule, validate_training_config
from rlmods.utils.seeds import seed_everything

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def train_language_model(
    config: Config, options: Options, tokenizer: PreTrainedTokenizerBase | None, logger: LoggerSpec
) -> LanguageTrainer:
    """Validate `config`, build the components and train. `options` has the values as passed, by dotted name."""
    plugins = PluginLoader()
    seed_everything(config.seed)
    recipe = build_recipe(config, options, plugins)
    validate_training_config(config, options, recipe)
    saved_config = read_saved_config(config)
    restore_saved_options(config, options, saved_config)

    source, eval_sets = build_sources(config, options, recipe, plugins, saved_config)
    callbacks = plugins.load_components(options.get("callbacks"))
    check_cluster(config, needs_sampler=_needs_sampler(source, eval_sets))
    models = ModelSources.from_options(options, tokenizer)
    set_default_learning_rate(config, options, saved_config, models.policy)
    with open_run(config, logger, bool(eval_sets)) as run, ExitStack() as exit_stack:
        run.set_data_checksums(describe_data(source, eval_sets))
        if config.push_to_hub:
            prepare_repository(config.push_to_hub, config.hub_private)
        models, optimizer_state = prepare_initial_models(models, config, recipe, run)
        trainer = _build_trainer(config, recipe, models, source, eval_sets, callbacks, run, exit_stack)
        trainer.initial_optimizer_state = optimizer_state
        trainer.fit()
    trainer.sampler = None
    if not config.workers:
        trainer.learner.reload()
    if config.push_to_hub:
        trainer.push_to_hub(config.push_to_hub, private=config.hub_private)
    return trainer


def _build_trainer(
    config: Config,
    recipe: Recipe,
    models: ModelSources,
    source: Source,
    eval_sets: Sequence[EvaluationSet],
    callbacks: Sequence[Callback[Config]],
    run: Run,
    exit_stack: ExitStack,
) -> LanguageTrainer:
    """Load the models and connect the components. `exit_stack` closes those that run in other processes."""
    needs_sampler = _needs_sampler(source, eval_sets)
    if config.env_workers and isinstance(source, ChatEnv):
        source = exit_stack.enter_context(rlmods.RayEnv(source, config.env_workers))
    cache_reference = isinstance(source, Examples) and _should_cache_reference(source, config)
    sampler, learner = build_sampler_and_learner(
        config, models, recipe, run.folder, exit_stack, needs_sampler=needs_sampler, cache_reference=cache_reference
    )
    collector = _build_collector(source, sampler, recipe, config)
    learner.set_scheduler(_build_scheduler(collector.total_steps, recipe, config))
    evaluator = _build_evaluator(eval_sets, collector, sampler, learner, recipe, config, run)
    if needs_sampler and config.save_rollouts:
        run.save_tokenizer(sampler.tokenizer)
    return LanguageTrainer(
        config=config,
        recipe=recipe,
        collector=collector,
        buffer=ReplayBuffer(config.minibatch_size, passes=config.passes, seed=config.seed),
        learner=learner,
        run=run,
        evaluator=evaluator,
        callbacks=callbacks,
        saves_rollouts=config.save_rollouts and not recipe.form,
        sampler=sampler,
    )


def _needs_sampler(source: Source, eval_sets: Sequence[EvaluationSet]) -> bool:
    return isinstance(source, ChatEnv) or any(isinstance(entry.source, ChatEnv) for entry in eval_sets)


def _should_cache_reference(examples: Examples, config: Config) -> bool:
    """Return whether to cache the reference log-probs. A large dataset needs more than one epoch for that."""
    if examples.is_stream:
        return False
    row_count = len(examples.rows)
    epochs = min((config.steps or math.inf) * config.batch_size / row_count, config.epochs or math.inf)
    return row_count <= ROWS_IN_MEMORY or 1 < epochs < math.inf


def _build_collector(
    source: Source, sampler: Sampler | LanguagePolicy, recipe: Recipe, config: Config
) -> Collector | DatasetCollector:
    if isinstance(source, Examples):
        return _build_offline_collector(source, sampler, recipe, config)
    assert isinstance(sampler, Sampler)
    return _build_online_collector(source, sampler, recipe, config)


def _build_online_collector(env: ChatEnv, sampler: Sampler, recipe: Recipe, config: Config) -> Collector:
    collector_class = partial(AsyncCollector, max_staleness=config.max_staleness) if config.max_staleness else Collector
    return collector_class(
        env,
        sampler,
        prompts_per_step=config.prompts_per_step,
        group_size=config.group_size,
        steps=config.steps or (None if config.epochs else DEFAULT_ONLINE_STEPS),
        epochs=config.epochs,
        keep=recipe.keep,
        seed=config.seed,
        share_devices=config.share_devices,
        replay_candidates=config.replay_candidates,
        top_log_probs=config.top_log_probs if recipe.reads_key("top_log_probs") else 0,
        **drop_unset(max_refills=recipe.max_refills),
        **get_sampling_options(config),
    )


def _build_offline_collector(
    examples: Examples, model: Sampler | LanguagePolicy, recipe: Recipe, config: Config
) -> DatasetCollector:
    collector = _bind_dataset_options(config)(examples, model, steps=config.steps, epochs=config.epochs)
    if not (config.steps or config.epochs) and (collector.steps_per_epoch or math.inf) < recipe.min_steps:
        collector.steps = recipe.min_steps
        collector.epochs = None
    return collector


def _bind_dataset_options(config: Config) -> partial[DatasetCollector]:
    """Return the `DatasetCollector` constructor with the arguments that training and evaluation share."""
    return partial(
        DatasetCollector,
        batch_size=config.batch_size,
        seed=config.seed,
        max_tokens=config.max_tokens,
        max_prompt_tokens=config.max_prompt_tokens,
        overlong=config.overlong,
    )


def _build_evaluator(
    eval_sets: Sequence[EvaluationSet],
    collector: Collector | DatasetCollector,
    sampler: Sampler | LanguagePolicy,
    learner: LearnerProtocol,
    recipe: Recipe,
    config: Config,
    run: Run,
) -> Evaluator | None:
    def build_eval_collector(examples: Examples, set_config: Config) -> DatasetCollector:
        assert isinstance(collector, DatasetCollector)
        return _bind_dataset_options(set_config)(examples, sampler, shuffle=False, reward_scale=collector.reward_scale)

    return (
        build_evaluator(eval_sets, build_eval_collector, sampler, learner, recipe, config, run) if eval_sets else None
    )


def _build_scheduler(total_steps: int | None, recipe: Recipe, config: Config) -> SchedulerFactory:
    """Build the learning rate schedule. It counts optimizer steps, whereas the options count collector steps."""
    schedule = config.optimizer.schedule
    if total_steps is None:
        check_constant_schedule(schedule)
    row_count = config.prompts_per_step * recipe.count_selected_rows(config.group_size)
    updates_per_step = config.passes * math.ceil(row_count / (config.minibatch_size or row_count))
    warmup_updates = config.optimizer.count_warmup_steps(total_steps) * updates_per_step
    return build_lr_scheduler(schedule, warmup_updates, (total_steps or 1) * updates_per_step)
