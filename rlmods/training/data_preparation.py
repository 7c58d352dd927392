"""The work of `rlmods prepare`: validation of a dataset with a model's tokenizer, and its conversion to Parquet."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from rlmods.config.parsing import parse_data_paths
from rlmods.config.schema import Config
from rlmods.data.arrow import save_parquet
from rlmods.data.encoding import SampleEncoder
from rlmods.data.loading import load_rows
from rlmods.data.offline_formats import infer_format
from rlmods.data.row import Row
from rlmods.data.truncation import LengthLimiter
from rlmods.data.unknown_tokens import warn_unknown_tokens
from rlmods.models.tokenizer_loading import load_sample_encoder
from rlmods.recipes.base import RecipeConfig
from rlmods.training.chat_options import apply_chat_options
from rlmods.training.checkpoint_models import find_config_source
from rlmods.training.env_builder import build_examples
from rlmods.training.task_builder import build_chat_env
from rlmods.utils.data_paths import is_glob, strip_compression_suffix
from rlmods.utils.errors import InputError


@dataclass
class LengthStatistics:
    """The token counts of a dataset."""

    lengths: dict[str, list[int]]
    """One count per row, by the label of the report's line."""
    violations: list[str] = field(default_factory=list)
    """One message per overlong row."""


def prepare_data(data: str, output: str | None, config: Config, has_recipe: bool) -> list[str]:
    """Validate `data`, write it to `output`, and return the lines of a report.

    The dataset format is that of `config.recipe` if `has_recipe` is set, and is otherwise inferred from the first row.
    """
    source = parse_data_paths("data", data)
    if source is None:
        raise InputError("data must name a file, a directory or a Hub dataset, not null.")
    output_path = Path(output) if output else _get_default_output(source)
    if output_path.suffix != ".parquet" or output_path.exists():
        raise InputError(f"The output must be a new file that ends in .parquet, not {output_path}.")
    if config.model is None:
        raise InputError("Counting tokens needs a tokenizer: model=<Hub name or directory>.")
    rows = load_rows(source, config.columns)
    form = _get_recipe_format(config) if has_recipe else _infer_offline_format(rows[0])
    is_classifier = form == "stepwise" or config.recipe == "reward_model"
    encoder = load_sample_encoder(
        find_config_source(config.model), per_step=form == "stepwise" if is_classifier else None
    )
    apply_chat_options(encoder.tokenizer, config)
    statistics = _measure_examples(source, form, encoder, config) if form else _measure_prompts(source, encoder, config)
    save_parquet(rows, output_path)
    summary = f"{data}: {len(rows):,} rows of {f'{form} data' if form else 'prompts'}, all valid."
    return [summary, *_format_statistics(statistics), f"Wrote every row to {output_path}"]


def _get_default_output(source: str | list[str]) -> Path:
    if isinstance(source, list) or (is_glob(source) and not Path(source).exists()):
        raise InputError("Name the output for a list or a glob: rlmods prepare DATA OUTPUT.parquet.")
    return Path(strip_compression_suffix(Path(source).absolute()).name).with_suffix(".parquet")


def _get_recipe_format(config: Config) -> str | None:
    return config.algorithm.form if isinstance(config.algorithm, RecipeConfig) else None


def _infer_offline_format(row: Row) -> str | None:
    """Return the dataset format of `row`, or None if it contains only a prompt."""
    target_columns = row.keys() & {"completion", "messages", "chosen", "completions", "text"}
    if row.get("messages") == row.get("prompt"):  # The conversation does not end with an assistant message.
        target_columns.discard("messages")
    return infer_format(row) if target_columns else None


def _measure_examples(data: str | list[str], form: str, encoder: SampleEncoder, config: Config) -> LengthStatistics:
    examples = build_examples(data, form, config)
    examples.compute_reward_scale()  # It validates the rewards.
    limiter = LengthLimiter(encoder, config.max_tokens, config.max_prompt_tokens, "error", config.unknown_tokens)
    statistics = LengthStatistics({"tokens": [], "tokens trained on": []})
    unknown_count = 0
    for row_index, row in enumerate(examples.rows):
        samples = examples.parse_row(row_index, row)
        with examples.row_error_context(row_index):
            unknown_count += limiter.check_unknown_tokens(samples)
            segments = [segment for sample_segments in limiter.encode(samples) for segment in sample_segments]
        statistics.lengths["tokens"].append(max(map(len, segments)))
        statistics.lengths["tokens trained on"].append(max(int(segment.target_mask.sum()) for segment in segments))
        if violation := limiter.describe_length_violation(segments):
            statistics.violations.append(f"Row {row_index + 1}: {violation}")
    if unknown_count:
        warn_unknown_tokens(f"{examples.source}: {unknown_count} of {examples.rows_description}", config.unknown_tokens)
    return statistics


def _measure_prompts(data: str | list[str], encoder: SampleEncoder, config: Config) -> LengthStatistics:
    env = build_chat_env(data, config)
    env.check_unused_columns()
    env.check_chat_format(encoder.tokenizer)
    env.check_unknown_tokens(encoder.tokenizer)
    lengths = [len(env.get_history(row_index).prompt_tokens(encoder.tokenizer)) for row_index in range(len(env))]
    limit = env.get_prompt_limit(encoder.context_length, config.max_new_tokens) or max(lengths)
    violations = [
        f"Row {row_number} has {length} tokens, over the limit of {limit}."
        for row_number, length in enumerate(lengths, 1)
        if length > limit
    ]
    return LengthStatistics({"tokens": lengths}, violations)


def _format_statistics(statistics: LengthStatistics) -> list[str]:
    lines = [f"{'':<18}" + "".join(f"{title:>10}" for title in ("min", "median", "95%", "max", "total"))]
    for label, lengths in statistics.lengths.items():
        values = [*np.percentile(lengths, [0, 50, 95, 100]).round(), sum(lengths)]
        lines.append(f"{label:<18}" + "".join(f"{int(value):>10,}" for value in values))
    if violations := statistics.violations:
        lines.append(f"{len(violations):,} rows are overlong, and need overlong=drop or truncate. {violations[0]}")
    return lines
