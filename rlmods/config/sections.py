"""The nested sections of `Config`, whose options have dotted names such as `optimizer.lr`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from rlmods.config import scopes
from rlmods.config.fields import ValueKind, option
from rlmods.utils.errors import InputError

REFERENCE_LORA_ALPHA = 32


@dataclass
class AlgorithmConfig:
    """The base class of the `algorithm` section. Each recipe in `rlmods.recipes` adds its options in a subclass."""

    shared_defaults: ClassVar[Mapping[str, object]] = {}
    """The recipe's defaults for options outside this section, by dotted name."""
    lora_lr: ClassVar[float] = 2e-5
    """The recipe's default `optimizer.lr` for a LoRA adapter whose alpha is `REFERENCE_LORA_ALPHA`."""
    needs_reward: ClassVar[bool] = True
    """The value of `Recipe.needs_reward`."""
    input_keys: ClassVar[frozenset[str]] = frozenset()
    """Which of `scopes.SCOPED_KEYS` the recipe's components can read. `--help` does not build those."""

    own: dict[str, object] = option(
        dict,
        "algorithm.own.<name>=<value>: additional keyword arguments of a custom recipe.",
        kind=ValueKind.FREE_MAPPING,
    )


@dataclass
class OptimizerConfig:
    """The `optimizer` section."""

    name: str = option(
        "adamw",
        "adamw_8bit and muon update the layers' weight matrices, and AdamW the other weights.",
        choices=("adamw", "adamw_8bit", "muon"),
    )
    lr: float = option(
        1e-6, "The learning rate. With LoRA, the default is higher and depends on lora.alpha.", minimum=0
    )
    head_lr: float = option(1e-4, "The learning rate of value and Q heads.", minimum=0, scopes=(scopes.VALUE_HEAD,))
    weight_decay: float = option(0.0, "Decoupled weight decay.", minimum=0)
    betas: list[float] = option(lambda: [0.9, 0.999], "AdamW's betas.")
    eps: float = option(1e-8, "AdamW's epsilon.", minimum=0)
    max_grad_norm: float | None = option(1.0, "The gradient clipping norm. null disables clipping.", minimum=1e-12)
    schedule: str = option(
        "constant", "The learning rate schedule after warmup.", choices=("constant", "linear", "cosine")
    )
    warmup_steps: int = option(0, "The number of learning rate warmup steps.", minimum=0)
    warmup_ratio: float = option(0.0, "The warmup as a fraction of all steps, instead of warmup_steps.", minimum=0)
    restore_state: bool | None = option(
        None,
        "With model=CHECKPOINT, start from its optimizer state. Default: if the recipe and trained weights match.",
        mutable_on_resume=True,
    )

    def count_warmup_steps(self, total_steps: int | None) -> int:
        """Return the length of the warmup in a run of `total_steps`, which is None for a stream of unknown length."""
        if not self.warmup_ratio:
            return self.warmup_steps
        if self.warmup_steps:
            raise InputError("Set either optimizer.warmup_ratio or optimizer.warmup_steps, not both.")
        if self.warmup_ratio > 1:
            raise InputError(f"optimizer.warmup_ratio must be between 0 and 1, not {self.warmup_ratio}.")
        if total_steps is None:
            raise InputError("optimizer.warmup_ratio needs steps, since the length of a stream is unknown.")
        return math.ceil(round(self.warmup_ratio * total_steps, 9))  # In floating point, 0.07 * 100 exceeds 7.


@dataclass
class LoraConfig:
    """The `lora` section."""

    rank: int | None = option(
        None, "Train LoRA adapters of this rank instead of all weights.", minimum=1, scopes=(scopes.UNWRAPPED_MODEL,)
    )
    alpha: float | None = option(None, "LoRA's alpha. Default: 2 * rank.", minimum=1e-12, scopes=(scopes.LORA,))
    targets: list[str] | None = option(None, "The target modules. Default: all linear layers.", scopes=(scopes.LORA,))
    train_template_tokens: bool = option(
        True, "Also train the embeddings of untrained chat template tokens.", legacy_default=False
    )


@dataclass
class ParallelConfig:
    """The `parallel` section."""

    tensor: int = option(1, "The tensor parallel size.", minimum=1, scopes=(scopes.WORKERS,), mutable_on_resume=True)
    sequence: int = option(
        1, "The sequence parallel size.", minimum=1, scopes=(scopes.WORKERS,), mutable_on_resume=True
    )
    expert: int = option(1, "The expert parallel size.", minimum=1, scopes=(scopes.WORKERS,), mutable_on_resume=True)


@dataclass
class RewardConfig:
    """The `reward_options` section, for rewards given as a model name or a URL. None selects the reward's default."""

    template: str | None = option(
        None,
        "The template of the scored text, with {prompt}, {completion} and {chat}.",
        commands=("eval",),
        mutable_on_resume=True,
        per_task=True,
    )
    label: str | None = option(
        None,
        "Reward model: the class whose probability is the reward.",
        commands=("eval",),
        mutable_on_resume=True,
        per_task=True,
    )
    truncate: bool | None = option(
        None,
        "Reward model: truncate an overlong text instead of leaving it unscored.",
        commands=("eval",),
        mutable_on_resume=True,
        per_task=True,
    )
    batch_size: int | None = option(
        None, "URL: the maximum number of texts per request.", commands=("eval",), mutable_on_resume=True, per_task=True
    )
    concurrency: int | None = option(
        None,
        "URL: the maximum number of concurrent requests.",
        commands=("eval",),
        mutable_on_resume=True,
        per_task=True,
    )
    headers: dict[str, str] = option(
        dict,
        "URL: HTTP headers, as headers.<name>=<value>. Values are never saved.",
        kind=ValueKind.SECRET_MAPPING,
        commands=("eval",),
        mutable_on_resume=True,
        per_task=True,
    )
    timeout: float | None = option(
        None, "URL: the timeout of each attempt, in seconds.", commands=("eval",), mutable_on_resume=True, per_task=True
    )
    retries: int | None = option(
        None,
        "URL: the number of retries of a failed request.",
        commands=("eval",),
        mutable_on_resume=True,
        per_task=True,
    )
    backoff: float | None = option(
        None,
        "URL: the delay before the first retry, in seconds. It doubles per retry.",
        commands=("eval",),
        mutable_on_resume=True,
        per_task=True,
    )
    max_failures: int | None = option(
        None,
        "URL: the number of consecutive failed requests that stops the run.",
        commands=("eval",),
        mutable_on_resume=True,
        per_task=True,
    )
