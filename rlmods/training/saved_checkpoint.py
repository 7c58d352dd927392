"""Reads the policy's files in a checkpoint, outside the run that saved it."""

import os
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from rlmods.core.protocols import StateDict
from rlmods.learners.distributed_checkpoint import has_shards, reshard_state
from rlmods.models.model_configs import load_adapter_config
from rlmods.runs.checkpoints import read_manifest
from rlmods.runs.policy_description import get_description_directory, read_policy_description
from rlmods.runs.run_directory import read_config
from rlmods.training.resume import SavedConfig
from rlmods.utils.errors import InputError
from rlmods.utils.state_files import load_state


def is_checkpoint(source: object) -> bool:
    """Return whether `source` is the path of a checkpoint directory."""
    return isinstance(source, str | os.PathLike) and Path(source, "checkpoint.json").expanduser().is_file()


class SavedCheckpoint:
    """The checkpoint in `directory`. Its tensors are read on first use.

    Attributes:
        config: The options of its run. It is empty if a custom loop saved none.
        description: None for a `gym_ppo` policy, and in the checkpoints of version 0.1.0.
    """

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        self.directory = Path(directory).expanduser().resolve()
        self.run_dir = self.directory.parent.parent
        names = read_manifest(self.directory)["parts"]
        files = [self.directory / f"{name}.pt" for name in names]
        learner_files = [file for file in files if file.stem == "learner"] or [
            file for file in files if get_description_directory(file).is_dir()
        ]
        if len(learner_files) != 1:
            raise InputError(f"{self.directory} must contain the state of one learner, but its components are {names}.")
        self.learner_file = learner_files[0]
        self.description_dir = get_description_directory(self.learner_file)
        self.description = read_policy_description(self.description_dir)
        self.config: SavedConfig = read_config(self.directory) or read_config(self.run_dir) or {}

    @cached_property
    def state(self) -> StateDict:
        """The learner's state, memory-mapped. Each sharded tensor is a meta tensor."""
        try:
            return load_state(self.learner_file, self.learner_file.stem, mmap=True)
        except (OSError, RuntimeError) as error:
            raise InputError(f"Cannot read {self.learner_file}: {error}") from error

    @property
    def has_adapter(self) -> bool:
        return (self.description_dir / "adapter").is_dir() or self.get_lora_rank() is not None

    def get_lora_rank(self) -> int | None:
        """Return the rank of the policy's LoRA adapter, or None if it has none."""
        weights = self.state["weights"]
        return next((len(weights[name]) for name in weights if name.startswith("model.") and ".lora_A." in name), None)

    def get_lora_alpha(self) -> float | None:
        """Return the alpha of the policy's LoRA adapter, or None if it has none."""
        rank = self.get_lora_rank()
        if rank is None:
            return None
        adapter_config = load_adapter_config(self.description_dir / "adapter") if self.description else None
        return adapter_config.lora_alpha if adapter_config else self.config.get("lora", {}).get("alpha") or 2 * rank

    def read_weights(self) -> dict[str, Tensor]:
        """Return the policy's trained weights and its buffers, unsharded. The optimizer's state is not read."""
        weights = {name: value for name, value in self.state["weights"].items() if not name.startswith("loss.")}
        buffers = {name: torch.empty_like(value, device="cpu") for name, value in weights.items() if value.is_meta}
        if buffers and not has_shards(self.learner_file):
            raise InputError(f"{self.directory} is sharded, but lacks the directory {self.learner_file.stem}/.")
        return reshard_state({"weights": buffers}, {"weights": weights}, self.learner_file)["weights"]
