"""Opening of the run directory, and the compatibility of a resumed run's config with the saved one."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import MISSING, asdict, replace
from typing import Any

from rlmods.config.fields import list_options, set_option_value
from rlmods.config.options import Options, serialize_options
from rlmods.config.schema import Config, RunConfig
from rlmods.config.table import OptionTable
from rlmods.data.columns import PROMPT_LIKE_COLUMNS
from rlmods.recipes.options import diff_configs, flatten_options
from rlmods.runs.best_model import check_best_metric
from rlmods.runs.loggers import LoggerSpec
from rlmods.runs.run import Run
from rlmods.runs.run_directory import generate_output_dir
from rlmods.utils.errors import InputError

SavedConfig = Mapping[str, Any]
"""The content of a checkpoint's config.yaml."""


@contextmanager
def open_run(config: RunConfig, logger: LoggerSpec, has_evaluation: bool) -> Iterator[Run]:
    """Open the run directory. `logger` is the value that the user passed, since `config` stores no `Logger` objects."""
    if config.keep_best:
        check_best_metric(config.keep_best, config.keep_best_mode, has_evaluation or bool(config.callbacks))
    config.output_dir = config.output_dir or generate_output_dir()
    serialized_config = serialize_options(asdict(replace(config, resume=False)))
    run = Run(config.output_dir, config=serialized_config, keep_checkpoints=config.keep_checkpoints, logger=logger)
    with run.open(config.resume):
        if run.get_checkpoint_step():
            check_resumable(config, run.read_checkpoint_config() or {})
        yield run


def check_resumable(config: RunConfig, saved_config: SavedConfig) -> None:
    """Raise `InputError` if an option that is not `mutable_on_resume` differs from its saved value."""
    table = OptionTable(list_options(config))
    for name, (saved, current) in diff_configs(config, saved_config).items():
        if not (name in table and table[name].spec.mutable_on_resume):
            raise InputError(f"Cannot resume: the run was saved with {name}={saved}, not {current}.")


def read_saved_config(config: RunConfig) -> SavedConfig:
    """Return the config of the checkpoint that the run resumes from. It is empty for a new run."""
    if not (config.resume and config.output_dir):
        return {}
    return Run(config.output_dir).read_checkpoint_config() or {}


def restore_saved_options(config: Config, options: Options, saved_config: SavedConfig) -> None:
    """Make a resumed run keep the behaviour that it had, unless the user passed the option.

    The configs of version 0.1.0 lack the options that have a `legacy_default`, and `unknown_tokens`. That version kept
    unknown tokens and ignored all prompt-like columns.
    """
    if not saved_config:
        return
    saved_values = flatten_options(saved_config)
    for name, option in list_options(config).items():
        if option.spec.legacy_default is not MISSING and name not in options:
            set_option_value(config, name, saved_values.get(name, option.spec.legacy_default))
    if config.env:
        return
    if "unknown_tokens" in saved_config:
        excluded_columns = [name for name, source in saved_config["columns"].items() if source is None]
    else:
        excluded_columns = list(PROMPT_LIKE_COLUMNS)
    config.columns = config.columns | {name: None for name in excluded_columns if name not in config.columns}
    if "unknown_tokens" not in options:
        config.unknown_tokens = saved_config.get("unknown_tokens", "keep")
