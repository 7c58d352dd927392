"""The config of a run. `rlmods.recipes` declares the `algorithm` section of each recipe."""

from dataclasses import dataclass, field
from typing import Self

from rlmods.config import scopes
from rlmods.config.data_options import DataOptions, EvaluationOptions, RewardOptions, SamplingOptions
from rlmods.config.fields import Names, ValueKind, option, set_option_value
from rlmods.config.hardware_options import DeviceOptions, PlacementOptions
from rlmods.config.sections import AlgorithmConfig, LoraConfig, OptimizerConfig
from rlmods.config.task_options import TaskOptions

DEFAULT_ONLINE_STEPS = 100


@dataclass
class RunConfig:
    """The options of every run, including `gym_ppo`."""

    recipe: str = option(
        "grpo",
        "A recipe name or file.py:name. Default: grpo with a reward, otherwise ilql.",
        kind=ValueKind.COMPONENT,
        commands=("prepare",),
    )
    seed: int = option(
        0, "The seed of the data order, sampling and weight initialization.", minimum=0, commands=("eval",)
    )
    eval_every: int | None = option(
        None,
        "Steps between evaluations, in addition to the first and the last.",
        minimum=1,
        scopes=(scopes.EVALUATION,),
        mutable_on_resume=True,
    )
    output_dir: str | None = option(
        None, "The run directory. Default: a new directory under runs/.", commands=("eval",), mutable_on_resume=True
    )
    save_every: int = option(
        50, "Steps between checkpoints, in addition to the last. 0 disables them.", minimum=0, mutable_on_resume=True
    )
    save_minutes: float | None = option(
        30.0,
        "Also save when the last checkpoint is this many minutes old.",
        minimum=1e-6,
        scopes=(scopes.CHECKPOINTS,),
        mutable_on_resume=True,
    )
    keep_checkpoints: int = option(
        2,
        "The number of most recent checkpoints to keep.",
        minimum=1,
        scopes=(scopes.CHECKPOINTS,),
        mutable_on_resume=True,
    )
    keep_best: str | None = option(
        None, "Also keep the model with the best value of this metric, in best/.", mutable_on_resume=True
    )
    keep_best_mode: str | None = option(
        None,
        "Whether the highest or the lowest value is best. Default: inferred from the metric's name.",
        choices=("max", "min"),
        scopes=(scopes.Scope(lambda config, run: config.keep_best, "keep_best is unset"),),
        mutable_on_resume=True,
    )
    resume: bool = option(False, "Resume from the latest checkpoint in output_dir.", mutable_on_resume=True)
    logger: list[str] | None = option(
        list,
        "A logger or a list [a,b], in addition to metrics.jsonl.",
        choices=("tensorboard", "wandb", "mlflow", "csv"),
        mutable_on_resume=True,
    )
    progress: bool = option(True, "Show each step's metrics, the time left and samples.", mutable_on_resume=True)
    callbacks: Names = option(
        None,
        "Functions of (trainer, metrics) that run after each step, as file.py:name.",
        kind=ValueKind.COMPONENT,
        mutable_on_resume=True,
    )

    def create_defaults(self) -> Self:
        """Return a config for the same recipe in which every option has its default value."""
        return type(self)()


@dataclass
class TrainingOptions:
    """The length of a run, its batch sizes, the objective and the trained parameters."""

    steps: int | None = option(
        None,
        f"The number of steps. Default: determined by epochs, or else {DEFAULT_ONLINE_STEPS} online.",
        minimum=1,
        mutable_on_resume=True,
    )
    epochs: int | None = option(
        None,
        "The number of passes over the data. Default: 1 offline, if steps is unset.",
        minimum=1,
        mutable_on_resume=True,
    )
    batch_size: int = option(
        16, "Offline: data rows per step. A preference pair is one row.", minimum=1, scopes=(scopes.OFFLINE,)
    )
    streaming: bool = option(False, "Offline: stream the data instead of loading it first.", scopes=(scopes.OFFLINE,))
    prompts_per_step: int = option(
        8, "The number of prompts per step.", minimum=1, scopes=(scopes.ONLINE,), implies_online=True
    )
    group_size: int = option(
        8, "The number of completions per prompt.", minimum=1, scopes=(scopes.ONLINE,), implies_online=True
    )
    max_staleness: int = option(
        0, "Above 0, sample asynchronously, at most this many steps ahead.", minimum=0, scopes=(scopes.ONLINE,)
    )
    minibatch_size: int | None = option(
        None, "Completions per optimizer step. Default: the whole batch.", minimum=1, scopes=(scopes.ONLINE,)
    )
    passes: int = option(1, "The number of epochs over each step's batch.", minimum=1, scopes=(scopes.ONLINE,))
    kl_coef: float = option(
        0.0,
        "The coefficient of the KL divergence to the reference model.",
        minimum=0,
        scopes=(scopes.ONLINE, scopes.KL_TERM),
    )
    reference: str | None = option(
        None, "The reference model. Default: the initial policy.", kind=ValueKind.COMPONENT, scopes=(scopes.REFERENCE,)
    )
    teacher: str | None = option(
        None, "distill: the teacher model.", kind=ValueKind.COMPONENT, scopes=(scopes.TEACHER,)
    )
    critic: str | None = option(
        None,
        "ppo: a separate value model. Default: a value head on the policy.",
        kind=ValueKind.COMPONENT,
        scopes=(scopes.CRITIC,),
    )
    entropy_coef: float = option(
        0.0, "The coefficient of the entropy bonus.", scopes=(scopes.ONLINE, scopes.ENTROPY_TERM, scopes.RECIPE_LOSS)
    )
    algorithm: AlgorithmConfig = field(default_factory=AlgorithmConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    lora: LoraConfig = field(default_factory=LoraConfig)
    trainable_layers: int | None = option(
        None, "Train only this many of the top layers.", minimum=1, scopes=(scopes.UNWRAPPED_MODEL,)
    )


@dataclass
class HubOptions:
    """The upload of the final model."""

    push_to_hub: str | None = option(
        None, "Upload the final model to this Hugging Face Hub repository, as namespace/name.", mutable_on_resume=True
    )
    hub_private: bool = option(
        True,
        "Require a private repository. false creates a public one.",
        scopes=(scopes.Scope(lambda config, run: config.push_to_hub, "push_to_hub is unset"),),
        mutable_on_resume=True,
    )


@dataclass
class ComponentOptions:
    """Custom components."""

    env: str | None = option(
        None,
        "reasoning_gym:NAME, openenv:URL, or a custom ChatEnv as file.py:name.",
        kind=ValueKind.COMPONENT,
        scopes=(scopes.ONLINE,),
        commands=("eval",),
        mutable_on_resume=True,
        implies_online=True,
        per_task=True,
    )
    transforms: Names = option(
        None,
        "Custom transforms, as file.py:name or a list [a,b].",
        kind=ValueKind.COMPONENT,
        scopes=(scopes.ONLINE,),
        commands=("eval",),
        mutable_on_resume=True,
        implies_online=True,
        per_task=True,
    )
    advantage: str | None = option(
        None, "A custom advantage estimator, as file.py:name.", kind=ValueKind.COMPONENT, scopes=(scopes.ADVANTAGE,)
    )
    loss: str | None = option(None, "A custom loss, as file.py:name.", kind=ValueKind.COMPONENT)


@dataclass
class Config(
    HubOptions,
    ComponentOptions,
    EvaluationOptions,
    PlacementOptions,
    DeviceOptions,
    TrainingOptions,
    SamplingOptions,
    TaskOptions,
    RewardOptions,
    DataOptions,
    RunConfig,
):
    """The options of a language model run. Dataclass fields are ordered from the last base class to the first."""

    def create_defaults(self) -> Self:
        defaults = type(self)(algorithm=type(self.algorithm)())
        for name, value in self.algorithm.shared_defaults.items():
            set_option_value(defaults, name, value)
        return defaults
