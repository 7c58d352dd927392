"""The start of a new run from checkpoints: their models, and the policy's optimizer state."""

import os
from dataclasses import dataclass
from pathlib import Path

from rlmods.config.schema import Config
from rlmods.config.validation import create_unused_option_error
from rlmods.core.protocols import LearnerProtocol, StateDict
from rlmods.learners.distributed_checkpoint import has_shards
from rlmods.learners.learner import Learner
from rlmods.models.quantization import check_not_requantized
from rlmods.recipes.recipe import Recipe
from rlmods.runs.run import Run
from rlmods.training.checkpoint_models import keeps_adapter, load_language_policy
from rlmods.training.memory_check import check_checkpoint_memory
from rlmods.training.model_builder import ModelSources, is_name_or_path
from rlmods.training.saved_checkpoint import SavedCheckpoint, is_checkpoint
from rlmods.utils.atomic_files import atomic_directory
from rlmods.utils.errors import InputError
from rlmods.utils.state_files import load_state

_SOURCE_FILE = "source.txt"
"""Names the checkpoint of an export. A run that failed to start may have left that of another one."""


@dataclass(frozen=True)
class InitialOptimizerState:
    """The optimizer state of the checkpoint that a new run starts from."""

    learner_file: Path
    is_required: bool
    """Whether `optimizer.restore_state` is true."""
    skip_reason: str | None
    """Why the run's options rule the state out, if they do."""

    def restore(self, learner: LearnerProtocol) -> str:
        """Load the state into `learner` if it applies, and return a message that says whether it did."""
        reason = self.skip_reason or learner.run_on_workers(_load_optimizer_state, self.learner_file)[0]
        if reason and self.is_required:
            raise _create_restore_error(reason)
        outcome = f"a new optimizer state, since {reason}" if reason else "its optimizer state"
        return f"The run starts from {self.learner_file.parent}, with {outcome}."


def prepare_initial_models(
    models: ModelSources, config: Config, recipe: Recipe, run: Run
) -> tuple[ModelSources, InitialOptimizerState | None]:
    """Replace each checkpoint in `models` with its export in the run's `initial_models` directory.

    A resumed run reads those exports, so it does not depend on checkpoints that their own run deletes.
    """
    is_resumed = bool(run.get_checkpoint_step())
    if not is_resumed and config.optimizer.restore_state is not None and not is_checkpoint(models.policy):
        raise create_unused_option_error("optimizer.restore_state", "model is not a checkpoint")
    optimizer_state = None
    exports: dict[str, Path] = {}
    pending_exports: list[tuple[str, bool, Path]] = []
    for role, source in vars(models).items():
        if not is_name_or_path(source):
            continue
        model_dir = run.folder.resolve() / "initial_models" / role
        source_file = model_dir / _SOURCE_FILE
        if is_resumed and source_file.exists() and source_file.read_bytes() == os.fsencode(Path(source)):
            exports[role] = model_dir
        elif is_checkpoint(source):
            checkpoint = SavedCheckpoint(source)
            merge = role in ("policy", "critic") and not keeps_adapter(checkpoint, config)
            if merge and checkpoint.has_adapter and checkpoint.description:
                check_not_requantized(source, checkpoint.description.quantization, config.quantization)
            if role == "policy":
                optimizer_state = _plan_optimizer_state(checkpoint, config, models)
            pending_exports.append((source, merge, model_dir))
            exports[role] = model_dir
    if pending_exports and not is_resumed:
        check_checkpoint_memory(config, models, recipe)
    for source, merge, model_dir in pending_exports:
        with atomic_directory(model_dir) as staging_dir:
            load_language_policy(SavedCheckpoint(source)).save_pretrained(staging_dir, merge, "fp32")
            (staging_dir / _SOURCE_FILE).write_bytes(os.fsencode(Path(source)))
    critic_parent = exports.get("policy" if models.critic is None else "critic")
    uses_critic = recipe.reads_key("values") and not recipe.reads_key("q_values")
    if uses_critic and critic_parent and (critic_parent / "critic").is_dir():
        exports["critic"] = critic_parent / "critic"
    return ModelSources(**vars(models) | {role: str(path) for role, path in exports.items()}), optimizer_state


def _plan_optimizer_state(checkpoint: SavedCheckpoint, config: Config, models: ModelSources) -> InitialOptimizerState:
    """Decide what the options alone can decide. With `optimizer.restore_state=true`, an obstacle is an error."""
    restore_state = config.optimizer.restore_state
    saved_name = checkpoint.config.get("optimizer", {}).get("name", config.optimizer.name)
    reason = None
    if restore_state is False:
        reason = "optimizer.restore_state is false"
    elif saved_name != config.optimizer.name:
        reason = f"the checkpoint has optimizer.name={saved_name}"
    elif checkpoint.has_adapter and not keeps_adapter(checkpoint, config):
        reason = "the LoRA options differ, so its adapter is merged and a new one is trained"
    elif models.critic is not None and models.critic != models.policy:
        reason = "critic is another model"
    elif restore_state is None and checkpoint.config.get("recipe") != config.recipe:
        # Adam's second moments would scale the updates by the gradients of another loss.
        reason = "the recipe differs and optimizer.restore_state is unset"
    if reason and restore_state:
        raise _create_restore_error(reason)
    return InitialOptimizerState(checkpoint.learner_file, bool(restore_state), reason)


def _create_restore_error(reason: str) -> InputError:
    return InputError(f"optimizer.restore_state=true cannot be applied, since {reason}.")


def _load_optimizer_state(learner: Learner, file: Path) -> str | None:
    """Load the moments in `file`, and keep the learner's hyperparameters. Return the reason if they do not fit."""
    if not file.exists():
        return "its run has deleted the checkpoint"
    saved_state = load_state(file, file.stem)
    state = learner.state_dict()
    mismatch = "the checkpoint's optimizer trained other weights"
    optimizer_state = _replace_hyperparameters(saved_state["optimizer"], state["optimizer"])
    if optimizer_state is None:
        return mismatch
    try:
        state |= {"weights": saved_state["weights"], "optimizer": optimizer_state}
        learner.load_state_dict(state, file if has_shards(file) else None)
    except InputError:  # The learner compares the names and shapes before it changes anything.
        return mismatch
    return None


def _replace_hyperparameters(saved: StateDict, current: StateDict) -> StateDict | None:
    """Return the optimizer state `saved` with the settings of `current`, or None if their groups do not correspond."""
    saved_parts, current_parts = (state.get("optimizers", [state]) for state in (saved, current))
    if [len(part["param_groups"]) for part in saved_parts] != [len(part["param_groups"]) for part in current_parts]:
        return None
    parts = []
    for saved_part, current_part in zip(saved_parts, current_parts, strict=True):
        group_pairs = zip(saved_part["param_groups"], current_part["param_groups"], strict=True)
        groups = [group | {"params": saved_group["params"]} for saved_group, group in group_pairs]
        parts.append(saved_part | {"param_groups": groups})
    return {"optimizers": parts} if "optimizers" in saved else parts[0]
