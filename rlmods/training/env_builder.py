"""Construction of a run's datasets and environments. It precedes model loading, so that bad data fails early."""

from collections.abc import Sequence
from contextlib import nullcontext
from difflib import get_close_matches

from rlmods.collectors import Examples
from rlmods.config.options import Options
from rlmods.config.plugins import PluginLoader
from rlmods.config.schema import Config
from rlmods.config.task_names import WEIGHT
from rlmods.config.tasks import TaskSettings
from rlmods.config.validation import check_default, is_overridden
from rlmods.data.columns import STANDARD_COLUMNS, TRAINING_COLUMNS
from rlmods.data.sources import DataSource
from rlmods.envs import AgentEnv, ChatEnv, Transform
from rlmods.envs.failures import FailurePolicy
from rlmods.envs.mixed import TASK_SAMPLING_OPTIONS, MixedEnv, task_error_context
from rlmods.envs.rewards.weights import get_reward_weights
from rlmods.objectives.protocols import RewardWeightsReader
from rlmods.recipes.recipe import Recipe
from rlmods.recipes.registry import build_recipe
from rlmods.runs.pass_reward import get_reward_writers, select_pass_reward
from rlmods.training.evaluation_sets import EvaluationSet, build_sampled_sets, set_error_context
from rlmods.training.resume import SavedConfig
from rlmods.training.task_builder import ComponentCache, TaskBuilder, build_chat_env, get_data
from rlmods.utils.errors import InputError, suggest_closest_name
from rlmods.utils.interfaces import implements

Source = ChatEnv | Examples
"""What a collector reads: an environment to sample from, or an offline dataset."""
type _BuiltEnv = tuple[TaskSettings, ChatEnv]


def build_sources(
    config: Config, options: Options, recipe: Recipe, plugins: PluginLoader, saved_config: SavedConfig
) -> tuple[Source, list[EvaluationSet]]:
    """Return the training source and the evaluation sets. `saved_config` is empty unless the run resumes."""
    if saved_config and (saved_names := list(saved_config.get("tasks", ()))) != list(config.tasks):
        raise InputError(f"Cannot resume: the run was saved with the tasks {saved_names}, not {list(config.tasks)}.")
    settings = TaskSettings.from_run(config, options)
    components = ComponentCache(plugins)
    source: Source
    training_envs: list[_BuiltEnv] = []
    if recipe.form:
        data = get_data(settings, "data")
        assert data is not None
        source = build_examples(data, recipe.form, config, config.streaming)
        sets = [_build_offline_set(entry, recipe.form, components) for entry in settings.list_evaluation_sets()]
    else:
        root, tasks, custom_mix = _list_tasks(settings, components)
        for task in tasks or [root]:
            with task_error_context(task.settings.name) if task.settings.name else nullcontext():
                transforms = _get_recipe_transforms(recipe, config, task.settings, plugins)
                training_envs.append((task.settings, task.build_training_env(transforms)))
        source = _mix_envs(training_envs, config, custom_mix) if tasks else training_envs[0][1]
        if implements(recipe.advantage, RewardWeightsReader):
            weights = {task.name: get_reward_weights(env.transforms) for task, env in training_envs}
            recipe.advantage.set_reward_weights(weights)
        sets = build_sampled_sets(root, tasks)
        for name in () if sets else ("eval_every", "eval_samples", "eval_temperature", "eval_reward", "pass_reward"):
            check_default(config, name, "there is no eval_data, and env_options.eval_size is 0")
        source.failure_policy = _override_failure_policy(source.failure_policy, config)
        for _, env in _list_sampled_envs(sets):
            env.failure_policy = source.failure_policy
        for _, env in [*training_envs, *_list_sampled_envs(sets)]:
            if isinstance(env, AgentEnv) and not recipe.needs_reward:
                env.needs_reward = False
    standard_columns = (*STANDARD_COLUMNS, "label") if recipe.form == "unpaired" else STANDARD_COLUMNS
    _check_columns([*training_envs, *_list_sampled_envs(sets)], bool(saved_config), standard_columns)
    _finish_sets(settings, sets, components, saved_config)
    return source, sets


def build_evaluation_sets(config: Config, options: Options, plugins: PluginLoader) -> list[EvaluationSet]:
    """Build the sets of `rlmods eval`: those that training would evaluate on, or else the data of each task."""
    settings = TaskSettings.from_run(config, options)
    components = ComponentCache(plugins)
    root, tasks, _ = _list_tasks(settings, components)
    sets = build_sampled_sets(root, tasks)
    for task in [] if sets else tasks or [root]:
        with set_error_context(task.settings.name):
            sets.append(EvaluationSet(task.build_training_env(()), task.settings))
    for _, env in _list_sampled_envs(sets):
        env.failure_policy = _override_failure_policy(env.failure_policy, config)
    _check_columns(_list_sampled_envs(sets), is_resumed=False)
    _finish_sets(settings, sets, components, {})
    return sets


def build_examples(data: DataSource, form: str, config: Config, streaming: bool = False) -> Examples:
    """Build an offline dataset with the format `form`."""
    return Examples(
        data,
        form,
        columns=config.columns,
        system_prompt=config.system_prompt,
        streaming=streaming,
        unknown_tokens=config.unknown_tokens,
        chat_template_kwargs=config.chat_template_kwargs,
    )


def _list_tasks(
    settings: TaskSettings, components: ComponentCache
) -> tuple[TaskBuilder, list[TaskBuilder], MixedEnv | None]:
    """Return the builders of the top level and of the tasks, and the value of `env` if it is a mix."""
    env = components.get_env(settings) if not settings.config.tasks else None
    if isinstance(env, MixedEnv):
        tasks = [
            TaskBuilder(settings.override(name, f"env.{name}.", env.get_sampling_overrides(name)), task_env, components)
            for name, task_env in env.tasks.items()
        ]
        return TaskBuilder(settings, None, components), tasks, env
    tasks = []
    for task in settings.list_tasks():
        with task_error_context(str(task.name)):
            task_env = components.get_env(task)
            if isinstance(task_env, MixedEnv):
                raise InputError("A task's env cannot be a MixedEnv. Pass it as env, without tasks.")
            tasks.append(TaskBuilder(task, task_env, components))
    return TaskBuilder(settings, env, components), tasks, None


def _get_recipe_transforms(
    recipe: Recipe, config: Config, task: TaskSettings, plugins: PluginLoader
) -> Sequence[Transform]:
    """Return the recipe's transforms for `task`. A length penalty depends on the task's `max_new_tokens`."""
    if not recipe.transforms or task.config.max_new_tokens == config.max_new_tokens:
        return recipe.transforms
    return build_recipe(task.config, task.options, plugins).transforms


def _mix_envs(envs: Sequence[_BuiltEnv], config: Config, custom_mix: MixedEnv | None) -> MixedEnv:
    tasks = {str(settings.name): env for settings, env in envs}
    if custom_mix is not None:
        return custom_mix.with_tasks(tasks)
    weights = {name: float(str(values.get(WEIGHT, 1))) for name, values in config.tasks.items()}
    sampling = {
        name: {key: values[key] for key in TASK_SAMPLING_OPTIONS if key in values}
        for name, values in config.tasks.items()
    }
    return MixedEnv(tasks, weights=weights, sampling=sampling)


def _override_failure_policy(policy: FailurePolicy, config: Config) -> FailurePolicy:
    """Return a new policy with the options that are set, which also override those of a custom environment."""
    return FailurePolicy(
        config.failure_reward if is_overridden(config, "failure_reward") else policy.failure_reward,
        config.max_failure_rate if is_overridden(config, "max_failure_rate") else policy.max_failure_rate,
    )


def _build_offline_set(settings: TaskSettings, form: str, components: ComponentCache) -> EvaluationSet:
    config = settings.config
    data = get_data(settings, "eval_data")
    assert data is not None
    with set_error_context(settings.name):
        if config.eval_reward is None:
            return EvaluationSet(build_examples(data, form, config), settings)
        # Evaluation prompts do not need the columns that only training reads.
        training_columns = (*TRAINING_COLUMNS, "label") if form == "unpaired" else TRAINING_COLUMNS
        columns = {target: source for target, source in config.columns.items() if target not in training_columns}
        env = build_chat_env(data, config, columns)
        return EvaluationSet(env.with_transforms(components.get_rewards(settings, "eval_reward")), settings)


def _list_sampled_envs(sets: Sequence[EvaluationSet]) -> list[_BuiltEnv]:
    return [(entry.settings, entry.source) for entry in sets if isinstance(entry.source, ChatEnv)]


def _finish_sets(
    root: TaskSettings, sets: Sequence[EvaluationSet], components: ComponentCache, saved_config: SavedConfig
) -> None:
    """Select the reward of each set's pass@k, and check that the rewards have used all `reward_options`."""
    rewards = components.reward_builder.rewards
    for settings, env in _list_sampled_envs(sets):
        if saved_config and "pass_reward" not in settings.options:
            _restore_pass_reward(root.config, env, rewards, saved_config)
            settings.config.pass_reward = root.config.pass_reward
        with set_error_context(settings.name):
            _set_pass_reward(settings.config, env, rewards)
    components.reward_builder.check_options_used(root.options)


def _set_pass_reward(config: Config, env: ChatEnv, rewards: Sequence[Transform]) -> None:
    """Record the reward that the options select for pass@k, or else check that the choice is unambiguous."""
    env.main_reward = config.pass_reward or env.main_reward
    if env.main_reward is None and config.eval_reward is not None:
        env.main_reward = select_pass_reward([transform for transform in env.transforms if transform in rewards], None)
    select_pass_reward(env.transforms, env.main_reward, rewards)


def _restore_pass_reward(config: Config, env: ChatEnv, rewards: Sequence[Transform], saved_config: SavedConfig) -> None:
    """Make pass@k of a resumed run read the same reward as before.

    Version 0.1.0, whose configs lack `pass_reward`, read the first of several.
    """
    writers = get_reward_writers(env.transforms)
    if "pass_reward" in saved_config:
        config.pass_reward = saved_config["pass_reward"]
    elif len(writers) > 1 and env.main_reward is None:
        config.pass_reward = next((name for name, writer in writers.items() if writer in rewards), next(iter(writers)))


def _check_columns(
    envs: Sequence[_BuiltEnv], is_resumed: bool, standard_columns: Sequence[str] = STANDARD_COLUMNS
) -> None:
    for settings, _ in [] if is_resumed else envs:  # A resumed run cannot change its columns.
        for name, source in settings.config.columns.items():
            option_name = settings.qualify_name(f"columns.{name}")
            if source is not None and name not in standard_columns:
                readers = [env for other, env in envs if other.qualify_name(f"columns.{name}") == option_name]
                _check_column_target(name, option_name, settings.config, readers)
    for _, env in envs:
        env.check_unused_columns()


def _check_column_target(name: str, option_name: str, config: Config, envs: Sequence[ChatEnv]) -> None:
    """Reject a target `name` of `columns` that nothing reads, or that only `**kwargs` would and looks misspelled."""
    if not all(env.uses_prompt_column for env in envs):  # An agent receives the whole row.
        return
    transforms = [transform for env in envs for transform in env.transforms]
    if not any(transform.may_read(name) for transform in transforms):
        hint = suggest_closest_name(name, STANDARD_COLUMNS)
        raise InputError(f"{option_name} would have no effect, since nothing reads it.{hint}")
    declared_names = {column for transform in transforms for column in transform.get_declared_columns()}
    expected_names = (declared_names | set(STANDARD_COLUMNS)) - set(TRAINING_COLUMNS) - config.columns.keys()
    matches = get_close_matches(name.lower(), expected_names, n=1, cutoff=0.8)
    if name not in declared_names and matches:
        raise InputError(
            f"{option_name} is not a standard column or a named parameter of a reward. Did you mean "
            f"{matches[0]!r}? If a reward reads {name!r} from **kwargs, make it a named parameter."
        )
