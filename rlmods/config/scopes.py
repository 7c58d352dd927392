"""The conditions under which options have an effect. Each option lists its scopes in its field metadata."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rlmods.config.env_specs import is_adapter_spec

if TYPE_CHECKING:
    from rlmods.config.schema import Config, RunConfig

SCOPED_KEYS = frozenset({"advantage", "entropy", "q_values", "ref_log_probs", "scores", "top_log_probs", "values"})
"""The batch keys that scopes look for in `RunTraits.input_keys`."""


@dataclass(frozen=True, kw_only=True)
class RunTraits:
    """The properties of a run that scopes depend on and that its config does not contain."""

    is_training: bool = True
    """False for `rlmods eval`."""
    is_offline: bool = False
    needs_reward: bool = True
    input_keys: frozenset[object] = frozenset()
    """The batch keys that the recipe's selector, advantage estimator and loss read."""
    is_builtin_recipe: bool = True
    has_recipe_transforms: bool = False
    is_model_wrapped: bool = False


@dataclass(frozen=True)
class Scope[ConfigType]:
    """A condition under which an option has an effect."""

    is_active: Callable[[ConfigType, RunTraits], object]
    """Returns a true value if the condition holds."""
    reason: str
    """Completes "... would have no effect, since". `{recipe}` is replaced with the recipe's name."""
    is_possible: Callable[[ConfigType, RunTraits], object] = lambda config, run: True
    """Receives a recipe's default config. Returns false if no options can make the condition hold for that recipe,
    whose `--help` then omits the option."""


def _create_recipe_scope(is_active: Callable[[Config, RunTraits], object], reason: str) -> Scope[Config]:
    """Return a scope whose condition is determined by the recipe."""
    return Scope(is_active, reason, is_possible=is_active)


def _is_online(config: Config, run: RunTraits) -> bool:
    return not run.is_offline


def _can_generate(config: Config, run: RunTraits) -> bool:
    return not (run.is_offline and "scores" in run.input_keys)


def has_training_reward(config: Config) -> bool:
    """Return whether `config` has a component that can write the reward of a training episode."""
    return bool(config.reward or _has_episode_hooks(config))


def _has_episode_hooks(config: Config) -> bool:
    return bool(config.transforms or config.env or config.agent or config.agent_command)


def _has_adapter(config: Config) -> bool:
    return is_adapter_spec(config.env)


def _has_reward(config: Config, run: RunTraits) -> bool:
    return bool(has_training_reward(config) or config.eval_reward or run.has_recipe_transforms)


def _uses_default_env(config: Config, run: RunTraits) -> bool:
    return not config.env or _has_adapter(config) or run.is_offline  # An offline run rejects `env` itself.


# The recipe.
ONLINE = _create_recipe_scope(_is_online, "{recipe} trains on a fixed dataset, with batch_size rows per step")
OFFLINE = _create_recipe_scope(
    lambda config, run: run.is_offline, "{recipe} is an online recipe, configured by prompts_per_step and steps"
)
KL_TERM: Scope[Config] = Scope(
    lambda config, run: not config.kl_coef or "ref_log_probs" in run.input_keys,
    "no component of {recipe} reads ref_log_probs",
)
ENTROPY_TERM = _create_recipe_scope(
    lambda config, run: "entropy" in run.input_keys, "no component of {recipe} reads entropy"
)
TOP_LOG_PROBS: Scope[Config] = Scope(
    lambda config, run: "top_log_probs" in run.input_keys,
    "the loss does not use score centering",
    lambda config, run: "score_centering" in vars(config.algorithm),
)
REFERENCE = _create_recipe_scope(
    lambda config, run: not run.is_offline or "ref_log_probs" in run.input_keys, "{recipe} has no reference model"
)
TEACHER = _create_recipe_scope(lambda config, run: not run.needs_reward, "{recipe} has no teacher")
VALUE_HEAD = _create_recipe_scope(lambda config, run: "values" in run.input_keys, "{recipe} trains no value head")
CRITIC = _create_recipe_scope(
    lambda config, run: "values" in run.input_keys and "q_values" not in run.input_keys, "{recipe} has no critic"
)
GENERATION = _create_recipe_scope(_can_generate, "a reward model generates no text")
PROMPT_LIMIT = _create_recipe_scope(_can_generate, "a reward model scores whole texts, which max_tokens limits")
ADVANTAGE = _create_recipe_scope(
    lambda config, run: config.loss or "advantage" in run.input_keys, "the loss of {recipe} reads no advantage"
)

# Custom components, which replace those that the options configure.
RECIPE_LOSS: Scope[Config] = Scope(lambda config, run: not config.loss, "loss= replaces the recipe's loss")
RECIPE_LOSS_IF_OFFLINE: Scope[Config] = Scope(
    lambda config, run: not (config.loss and run.is_offline), RECIPE_LOSS.reason
)
RECIPE_ADVANTAGE: Scope[Config] = Scope(
    lambda config, run: not config.advantage, "advantage= replaces the recipe's advantage estimator"
)
DEFAULT_ENV: Scope[Config] = Scope(_uses_default_env, "env= replaces the default environment")
DEFAULT_ENV_OR_EVAL_DATA: Scope[Config] = Scope(
    lambda config, run: _uses_default_env(config, run) or config.eval_data is not None, DEFAULT_ENV.reason
)
NO_ENV: Scope[Config] = Scope(lambda config, run: not config.env, "env= runs the episodes")
ADAPTER: Scope[Config] = Scope(
    lambda config, run: _has_adapter(config), "env is neither reasoning_gym:NAME nor openenv:URL", _is_online
)
UNWRAPPED_MODEL: Scope[Config] = Scope(lambda config, run: not run.is_model_wrapped, "the model is already wrapped")


# Episodes and evaluation.
SAMPLED_EPISODES: Scope[Config] = Scope(
    lambda config, run: not run.is_offline or config.eval_reward is not None,
    "nothing is sampled without an eval_reward",
    _can_generate,
)
AGENT: Scope[Config] = Scope(lambda config, run: config.agent or config.agent_command, "there is no agent", _is_online)
REWARD: Scope[Config] = Scope(_has_reward, "there is no reward")
MULTI_TURN: Scope[Config] = Scope(
    lambda config, run: config.tools or _has_episode_hooks(config) or not run.is_builtin_recipe,
    "without tools or transforms an episode has a single turn",
)
EVALUATION: Scope[Config] = Scope(
    lambda config, run: config.eval_data is not None or _has_adapter(config) or not run.is_training,
    "there is no eval_data",
)

# Checkpoints, adapters and back ends.
CHECKPOINTS: Scope[RunConfig] = Scope(lambda config, run: config.save_every, "save_every is 0")
LORA: Scope[Config] = Scope(lambda config, run: config.lora.rank is not None, "lora.rank is unset")
VLLM: Scope[Config] = Scope(lambda config, run: config.sampler == "vllm", "sampler is not vllm", _is_online)
RAY: Scope[Config] = Scope(lambda config, run: config.uses_ray, "nothing runs on Ray")
WORKERS: Scope[Config] = Scope(lambda config, run: config.workers, "workers is 0")
MULTIPLE_REPLICAS: Scope[Config] = Scope(lambda config, run: (config.replicas or 1) > 1, "there is one replica")
SEPARATE_SAMPLER: Scope[Config] = Scope(
    lambda config, run: config.sampler != "local" or config.uses_ray, "the sampler is the learner's own model"
)
