"""Converts checkpoints to model directories, which transformers, vLLM and Ray workers all load."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from rlmods.config.schema import Config
from rlmods.models.actor_critic import ActorCritic
from rlmods.models.base import DTYPES, ModelWrapper
from rlmods.recipes.gym import GYM_RECIPE
from rlmods.runs.checkpoints import list_checkpoints
from rlmods.runs.run_directory import check_empty_directory
from rlmods.training.checkpoint_policy import find_legacy_model, load_checkpoint_policy
from rlmods.training.model_builder import ModelSources, is_name_or_path
from rlmods.training.saved_checkpoint import SavedCheckpoint, is_checkpoint
from rlmods.utils.atomic_files import atomic_directory
from rlmods.utils.errors import InputError, check_choice

_ACTOR_CRITIC_FILE = "policy.safetensors"


def export_checkpoint(
    checkpoint: str | os.PathLike[str],
    output_dir: str | os.PathLike[str],
    *,
    merge: bool = True,
    save_dtype: str | None = None,
    base: str | os.PathLike[str] | None = None,
) -> Path:
    """Write the model of a checkpoint, as its run would have written `model/` at that step.

    Args:
        checkpoint: A checkpoint directory, sharded or not. A run directory selects its latest checkpoint.
        output_dir: A new or empty directory.
        merge: Merge a LoRA adapter into its base model. False writes only the adapter.
        save_dtype: "fp32", "bf16" or "fp16". Defaults to the run's `save_dtype`, and otherwise to its precision.
        base: The directory or Hub id of the model that has the frozen weights, if it has moved since the run.

    Returns:
        The directory of the checkpoint that was exported.
    """
    output_path = Path(output_dir).expanduser()
    check_empty_directory(output_path)
    check_choice("save_dtype", save_dtype or "fp32", DTYPES)
    saved = SavedCheckpoint(_find_checkpoint(Path(checkpoint).expanduser()))
    if not (merge or saved.has_adapter):
        raise InputError(f"merge=false exports a LoRA adapter, but {saved.directory} has none.")
    if _has_actor_critic(saved) and (save_dtype or base):
        raise InputError("save_dtype and base would have no effect, since the checkpoint has no language model.")
    try:
        with atomic_directory(output_path.resolve()) as staging_dir:
            if _has_actor_critic(saved):
                _load_actor_critic(saved).save_pretrained(staging_dir)
            else:
                policy = load_checkpoint_policy(saved, str(Path(base).expanduser()) if base else None)
                policy.save_pretrained(staging_dir, merge, save_dtype or saved.config.get("save_dtype"))
    except OSError as error:
        raise InputError(f"Cannot export {saved.directory} to {output_path}: {error}") from error
    return saved.directory


@contextmanager
def open_model[Source](source: Source, merge: bool = False, parent_dir: Path | None = None) -> Iterator[Source | str]:
    """Yield `source`, or if it is a checkpoint, a temporary directory in `parent_dir` that has its model.

    The weights are not rounded, and an adapter stays separate. With `merge`, the model is that of `export_checkpoint`.
    """
    if not is_checkpoint(source):
        yield source
        return
    checkpoint = SavedCheckpoint(str(source))
    with TemporaryDirectory(prefix="rlmods-model-", dir=parent_dir) as model_dir:
        save_dtype = None if merge else "fp32"
        load_language_policy(checkpoint).save_pretrained(model_dir, merge, save_dtype)
        yield str(Path(model_dir).resolve())


def find_config_source(name: str) -> str:
    """Return `name`, or if it is a checkpoint, a directory or Hub id that has its model's config and tokenizer."""
    if not is_checkpoint(name):
        return name
    checkpoint = SavedCheckpoint(name)
    if not checkpoint.description:
        return find_legacy_model(checkpoint)
    return str(checkpoint.description_dir / "adapter" if checkpoint.has_adapter else checkpoint.description_dir)


def find_config_sources(models: ModelSources, config: Config) -> tuple[ModelSources, Config]:
    """Return models that are not checkpoints, and a config, whose memory plan is that of `models` and `config`."""
    sources = {}
    for role, source in vars(models).items():
        if not (is_name_or_path(source) and is_checkpoint(source)):
            continue
        checkpoint = SavedCheckpoint(source)
        _check_language_model(checkpoint)
        is_merged = role in ("policy", "critic") and not keeps_adapter(checkpoint, config)
        sources[role] = (
            str(checkpoint.description_dir) if is_merged and checkpoint.description else find_config_source(source)
        )
        if role == "policy" and not (checkpoint.description or is_merged):  # Version 0.1.0 saved no adapter config.
            targets = checkpoint.config.get("lora", {}).get("targets")
            config = replace(config, lora=replace(config.lora, rank=checkpoint.get_lora_rank(), targets=targets))
    return replace(models, **sources), config


def keeps_adapter(checkpoint: SavedCheckpoint, config: Config) -> bool:
    """Return whether the run continues the checkpoint's adapter, instead of merging it and adding a new one."""
    lora = config.lora
    if not (checkpoint.has_adapter and lora.rank):
        return checkpoint.has_adapter
    saved_settings = checkpoint.get_lora_rank(), checkpoint.get_lora_alpha()
    has_same_targets = lora.targets == checkpoint.config.get("lora", {}).get("targets")
    return (lora.rank, lora.alpha or 2 * lora.rank) == saved_settings and has_same_targets


def load_language_policy(checkpoint: SavedCheckpoint) -> ModelWrapper:
    """Return the checkpoint's policy. Raise `InputError` unless it is a language model or a classifier."""
    _check_language_model(checkpoint)
    return load_checkpoint_policy(checkpoint)


def _check_language_model(checkpoint: SavedCheckpoint) -> None:
    if _has_actor_critic(checkpoint):
        raise InputError(f"{checkpoint.directory} is a checkpoint of {GYM_RECIPE}, not of a language model.")


def _find_checkpoint(path: Path) -> Path:
    if is_checkpoint(path):
        return path
    if checkpoints := list_checkpoints(path):
        return checkpoints[-1]
    raise InputError(
        f"{path} is neither a checkpoint, such as RUN/checkpoints/step-000050, nor a run directory that has one."
    )


def _has_actor_critic(checkpoint: SavedCheckpoint) -> bool:
    return checkpoint.config.get("recipe") == GYM_RECIPE or (checkpoint.description_dir / _ACTOR_CRITIC_FILE).exists()


def _load_actor_critic(checkpoint: SavedCheckpoint) -> ActorCritic:
    """Load the policy of `gym_ppo`. Version 0.1.0 saved its layer sizes only with the final model."""
    has_description = checkpoint.description_dir.is_dir()
    policy = ActorCritic.from_pretrained(
        checkpoint.description_dir if has_description else checkpoint.run_dir / "model"
    )
    policy.load_state_dict(checkpoint.read_weights())
    return policy
