"""The options of `Config` that define the data, the rewards, sampling and evaluation."""

from dataclasses import dataclass, field

from rlmods.config import scopes
from rlmods.config.fields import Names, ValueKind, option
from rlmods.config.sections import RewardConfig

DEFAULT_LOG_SAMPLES_EVERY = 10


@dataclass
class DataOptions:
    """The model, the data, and how rows are formatted."""

    model: str | None = option(
        None, "A Hub model name or a model directory.", kind=ValueKind.COMPONENT, commands=("eval", "prepare")
    )
    data: Names = option(
        None,
        "A data file, a glob, a directory, a list [a,b], or a Hub name[:subset][@split].",
        kind=ValueKind.DATA,
        scopes=(scopes.DEFAULT_ENV,),
        commands=("eval",),
        mutable_on_resume=True,
        per_task=True,
    )  # Files may move. A resumed run compares the data by checksum.
    eval_data: Names | dict[str, dict[str, object]] = option(
        None,
        "The evaluation data, in the same forms as data, or named sets as eval_data.<name>=<data>.",
        kind=ValueKind.DATA,
        commands=("eval",),
        mutable_on_resume=True,
        per_task=True,
    )
    columns: dict[str, Names] = option(
        dict,
        "columns.<target>=<source>, such as columns.prompt=question, a.b or [a,b].",
        kind=ValueKind.COLUMN_MAPPING,
        scopes=(scopes.DEFAULT_ENV_OR_EVAL_DATA,),
        commands=("eval", "prepare"),
        per_task=True,
    )
    image_size: int | None = option(
        None,
        "Resize images to this longest edge, in pixels. Default: the processor's size.",
        minimum=1,
        scopes=(scopes.GENERATION, scopes.UNWRAPPED_MODEL),
        commands=("eval",),
    )
    chat_template: str | None = option(
        None,
        "A Jinja file, a model whose chat template to use, or none.",
        scopes=(scopes.GENERATION, scopes.UNWRAPPED_MODEL),
        commands=("eval", "prepare"),
    )
    chat_template_kwargs: dict[str, object] = option(
        dict,
        "chat_template_kwargs.<name>=<value>: template variables, such as enable_thinking.",
        kind=ValueKind.FREE_MAPPING,
        scopes=(scopes.GENERATION, scopes.DEFAULT_ENV),
        commands=("eval", "prepare"),
        per_task=True,
    )
    chat_format: str | None = option(
        None,
        "A response template as file.json, or a ChatFormat as file.py:name.",
        scopes=(scopes.GENERATION, scopes.UNWRAPPED_MODEL),
        commands=("eval", "prepare"),
    )
    system_prompt: str | None = option(
        None,
        "The system message of every chat that has none.",
        scopes=(scopes.DEFAULT_ENV,),
        commands=("eval", "prepare"),
        per_task=True,
    )
    max_prompt_tokens: int | None = option(
        None,
        "The maximum prompt length. Default: what the context length leaves for a prompt.",
        minimum=1,
        scopes=(scopes.PROMPT_LIMIT, scopes.DEFAULT_ENV),
        commands=("eval", "prepare"),
        per_task=True,
    )
    max_tokens: int | None = option(
        None,
        "The maximum length of a row or an episode. Default: the context length.",
        minimum=2,
        scopes=(scopes.DEFAULT_ENV,),
        commands=("eval", "prepare"),
        per_task=True,
    )
    overlong: str = option(
        "error",
        "How to handle a prompt or a row that exceeds its limit.",
        choices=("error", "drop", "truncate"),
        scopes=(scopes.DEFAULT_ENV,),
        commands=("eval",),
        per_task=True,
    )
    unknown_tokens: str = option(
        "error",
        "How to handle a row with text that the tokenizer cannot encode.",
        choices=("error", "drop", "keep"),
        scopes=(scopes.DEFAULT_ENV,),
        commands=("eval", "prepare"),
        mutable_on_resume=True,
        per_task=True,
    )


@dataclass
class RewardOptions:
    """The rewards and the tools of an episode."""

    reward: Names = option(
        None,
        "math, code, format, file.py:function, a classifier, a URL, or a list [a,b].",
        kind=ValueKind.COMPONENT,
        scopes=(scopes.ONLINE,),
        commands=("eval",),
        mutable_on_resume=True,
        implies_online=True,
        per_task=True,
    )
    reward_weights: list[float] | None = option(
        None, "One weight per reward.", scopes=(scopes.ONLINE,), commands=("eval",), per_task=True
    )
    reward_timeout: float | None = option(
        900.0,
        "The timeout for scoring one group, in seconds.",
        minimum=1e-3,
        scopes=(scopes.SAMPLED_EPISODES, scopes.REWARD),
        commands=("eval",),
        mutable_on_resume=True,
        per_task=True,
    )
    invalid_references: str = option(
        "error",
        "How to handle a row whose reference answer cannot be graded.",
        choices=("error", "drop"),
        scopes=(scopes.SAMPLED_EPISODES, scopes.REWARD, scopes.DEFAULT_ENV),
        commands=("eval",),
        mutable_on_resume=True,
        per_task=True,
    )
    reward_options: RewardConfig = field(default_factory=RewardConfig)
    tools: Names = option(
        None,
        "python, file.py:name of a function, a list or a Tools, or a list [a,b].",
        kind=ValueKind.COMPONENT,
        scopes=(scopes.ONLINE,),
        commands=("eval",),
        mutable_on_resume=True,
        implies_online=True,
        per_task=True,
    )
    restrict_tools: bool = option(
        True,
        "A row's tools column selects the tools that it can call.",
        commands=("eval",),
        mutable_on_resume=True,
        per_task=True,
        legacy_default=False,
    )


@dataclass
class SamplingOptions:
    """The sampling parameters and the limits of an episode."""

    max_new_tokens: int = option(
        256,
        "The maximum length of a completion.",
        minimum=1,
        scopes=(scopes.GENERATION,),
        commands=("eval", "prepare"),
        per_task=True,
    )
    max_reasoning_tokens: int | None = option(
        None,
        "Close the reasoning of a completion after this many tokens.",
        minimum=1,
        scopes=(scopes.GENERATION,),
        commands=("eval",),
        per_task=True,
    )
    max_turns: int = option(
        16,
        "The maximum number of completions per episode.",
        minimum=1,
        scopes=(scopes.ONLINE, scopes.MULTI_TURN, scopes.DEFAULT_ENV),
        commands=("eval",),
        per_task=True,
    )
    max_seconds: float | None = option(
        None,
        "The maximum total time that an episode waits for its tools, in seconds.",
        minimum=1e-3,
        scopes=(scopes.ONLINE, scopes.MULTI_TURN, scopes.DEFAULT_ENV),
        commands=("eval",),
        mutable_on_resume=True,
        per_task=True,
    )
    temperature: float = option(
        1.0, "The sampling temperature.", minimum=1e-3, scopes=(scopes.GENERATION,), commands=("eval",)
    )
    top_k: int | None = option(
        None, "Sample from the k most likely tokens.", minimum=1, scopes=(scopes.GENERATION,), commands=("eval",)
    )
    top_p: float = option(
        1.0, "The cumulative probability of nucleus sampling.", scopes=(scopes.GENERATION,), commands=("eval",)
    )
    replay_candidates: bool = option(
        True,
        "Normalize training log-probs over the tokens that top_k and top_p leave. top_k then defaults to 128.",
        scopes=(scopes.ONLINE,),
        legacy_default=False,
    )
    top_log_probs: int = option(
        8,
        "The number of the sampler's most likely tokens for score centering.",
        minimum=1,
        scopes=(scopes.TOP_LOG_PROBS,),
    )
    stop: list[str] = option(list, "The stop strings.", scopes=(scopes.GENERATION,), commands=("eval",), per_task=True)


@dataclass
class EvaluationOptions:
    """Evaluation by sampling, and the saving of rollouts."""

    eval_samples: int = option(
        1,
        "The number of completions per evaluation prompt, for pass@k.",
        minimum=1,
        scopes=(scopes.SAMPLED_EPISODES, scopes.EVALUATION),
        commands=("eval",),
        mutable_on_resume=True,
        per_task=True,
    )
    eval_temperature: float | None = option(
        None,
        "The evaluation temperature. 0 is greedy. Default: temperature.",
        minimum=0,
        scopes=(scopes.SAMPLED_EPISODES, scopes.EVALUATION),
        commands=("eval",),
        mutable_on_resume=True,
        per_task=True,
    )
    pass_reward: str | None = option(
        None,
        "The name of the reward that pass@k reads, if there are several.",
        scopes=(scopes.SAMPLED_EPISODES, scopes.EVALUATION),
        commands=("eval",),
        mutable_on_resume=True,
        per_task=True,
    )
    pass_threshold: float = option(
        1.0,
        "The minimum reward of a correct completion in pass@k.",
        scopes=(scopes.SAMPLED_EPISODES, scopes.EVALUATION),
        commands=("eval",),
        mutable_on_resume=True,
        per_task=True,
    )
    eval_reward: Names = option(
        None,
        "The evaluation rewards. Default: the training rewards, or the loss if offline.",
        kind=ValueKind.COMPONENT,
        scopes=(scopes.GENERATION, scopes.EVALUATION),
        mutable_on_resume=True,
        per_task=True,
    )
    save_rollouts: bool = option(True, "Save every sampled episode.", mutable_on_resume=True)
    log_samples_every: int = option(
        DEFAULT_LOG_SAMPLES_EVERY,
        "Steps between the samples that the console shows and W&B receives. 0 disables them.",
        minimum=0,
        scopes=(scopes.GENERATION,),
        mutable_on_resume=True,
    )
