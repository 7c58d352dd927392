"""The recipe `gym_ppo`. It trains no language model, so it shares only the options of `RunConfig`."""

from dataclasses import dataclass, field
from typing import ClassVar

from rlmods.config.fields import ValueKind, option
from rlmods.config.schema import RunConfig
from rlmods.config.scopes import Scope
from rlmods.recipes.recipe import Recipe

GYM_RECIPE = "gym_ppo"


@dataclass
class GymEnvConfig:
    """The `env` section."""

    name: str = option(
        "Pendulum-v1", "A Gymnasium id, module:id, or file.py:name of an environment factory.", kind=ValueKind.COMPONENT
    )
    options: dict[str, object] = option(
        dict, "env.options.<name>=<value>: keyword arguments of the environment.", kind=ValueKind.FREE_MAPPING
    )
    count: int = option(8, "The number of environments in the vector environment.", minimum=1)
    normalize_observations: bool = option(True, "Normalize observations by their running mean and standard deviation.")
    scale_rewards: bool = option(True, "Divide rewards by the running standard deviation of the returns.")


@dataclass
class NetworkConfig:
    """The `network` section."""

    hidden: list[int] = option(lambda: [64, 64], "The hidden layer sizes of the policy.")
    critic_hidden: list[int] | None = option(None, "The hidden layer sizes of the critic. Default: network.hidden.")


@dataclass
class GymAlgorithmConfig:
    """The `algorithm` section. Saved configs contain these defaults, so they do not follow the components'."""

    gamma: float = option(0.99, "The discount factor per frame.")
    lam: float = option(0.95, "GAE's lambda.")
    clip_low: float = option(0.2, "Clip the probability ratio at 1 - clip_low.", minimum=0)
    clip_high: float = option(0.2, "Clip the probability ratio at 1 + clip_high.", minimum=0)
    value_coef: float = option(1.0, "The coefficient of the value loss, which is half the squared error.", minimum=0)


@dataclass
class GymOptimizerConfig:
    """The `optimizer` section."""

    lr: float = option(1e-3, "Adam's learning rate.", minimum=0)
    eps: float = option(1e-5, "Adam's epsilon.", minimum=0)
    max_grad_norm: float | None = option(0.5, "The gradient clipping norm. null disables clipping.", minimum=1e-12)
    schedule: str = option("linear", "The learning rate schedule.", choices=("constant", "linear", "cosine"))


@dataclass
class GymConfig(RunConfig):
    """The options of a `gym_ppo` run."""

    summary: ClassVar[str] = "PPO on a Gymnasium environment. `rlmods train gym_ppo --help` lists its options."

    eval_every: int | None = option(
        None,
        "Steps between evaluations, in addition to the first and the last.",
        minimum=1,
        scopes=(Scope(lambda config, run: config.eval_episodes, "eval_episodes is 0"),),
        mutable_on_resume=True,
    )
    env: GymEnvConfig = field(default_factory=GymEnvConfig)
    network: NetworkConfig = field(default_factory=NetworkConfig)
    total_frames: int = option(
        300_000,
        "Environment steps over all environments, rounded up to whole horizons.",
        minimum=1,
        mutable_on_resume=True,
    )
    horizon: int = option(256, "Frames per environment per step.", minimum=2)
    minibatch_size: int = option(128, "Frames per optimizer step.", minimum=1)
    passes: int = option(10, "The number of epochs over each step's frames.", minimum=1)
    entropy_coef: float = option(0.0, "The coefficient of the entropy bonus.")
    eval_episodes: int = option(
        32,
        "Episodes per evaluation, with deterministic actions. 0 disables evaluation.",
        minimum=0,
        mutable_on_resume=True,
    )
    compile: bool | None = option(
        None, "Compile the update. Default: for runs of at least 10,000 optimizer steps.", mutable_on_resume=True
    )
    algorithm: GymAlgorithmConfig = field(default_factory=GymAlgorithmConfig)
    optimizer: GymOptimizerConfig = field(default_factory=GymOptimizerConfig)

    def build_recipe(self) -> Recipe:
        from rlmods.objectives import FrameGAE, PPOClip, PPOLoss

        algorithm = self.algorithm
        advantage = FrameGAE(gamma=algorithm.gamma, lam=algorithm.lam, scale_rewards=self.env.scale_rewards)
        loss = PPOLoss(
            surrogate=PPOClip(algorithm.clip_low, algorithm.clip_high),
            value_coef=algorithm.value_coef,
            value_clip=None,
            entropy_coef=self.entropy_coef,
        )
        return Recipe(advantage, loss)
