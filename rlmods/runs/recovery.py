"""The states that a checkpoint stores instead of the live ones, when a run fails or is interrupted inside a step."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import torch
from tensordict import TensorDict

from rlmods.core.protocols import StateDict, Stateful
from rlmods.core.records import load_batch, save_batch
from rlmods.runs.metrics_file import convert_to_builtin
from rlmods.utils.state_files import load_state


@dataclass(frozen=True)
class RecoveryPoint:
    """The component states from which a run can resume after `step`.

    While `step` is the last step logged and the learner's version is `learner_version`, a checkpoint stores
    `overrides` instead of the live components of the same names.
    """

    step: int
    learner_version: int
    overrides: Mapping[str, Stateful]


@dataclass
class StateSnapshot:
    """A `Stateful` that stores the state dict which a component had at an earlier time."""

    state: StateDict

    def state_dict(self) -> StateDict:
        return self.state

    def load_state_dict(self, state: StateDict) -> None:
        self.state = state


@dataclass
class PartialStep:
    """A step that has been sampled and scored. A resumed run continues it with its next optimizer step."""

    batch: TensorDict = field(default_factory=TensorDict)
    sampled: TensorDict | None = None
    """All sampled rows, if `batch` is a selection of them."""
    collector_metrics: dict[str, float] = field(default_factory=dict)
    recipe_metrics: dict[str, float] = field(default_factory=dict)
    update_metrics: list[dict[str, float]] = field(default_factory=list)
    """One entry for each finished optimizer step."""
    seconds: dict[str, float] = field(default_factory=dict)
    """The duration of each finished phase, by metric name."""

    def copy(self) -> Self:
        """Return a shallow copy that later optimizer steps do not change."""
        return replace(self, update_metrics=list(self.update_metrics))

    def state_dict(self) -> StateDict:
        """Return the metrics. `save_file` adds the batches."""
        return {
            "collector_metrics": _convert_metrics(self.collector_metrics),
            "recipe_metrics": _convert_metrics(self.recipe_metrics),
            "update_metrics": [_convert_metrics(metrics) for metrics in self.update_metrics],
            "seconds": dict(self.seconds),
        }

    def load_state_dict(self, state: StateDict) -> None:
        vars(self).update(state)

    def save_file(self, file: Path) -> None:
        """Write the metrics to `file`, and each batch to a JSONL file in the same directory."""
        torch.save(self.state_dict(), file)
        save_batch(self.batch, file.with_suffix(".batch.jsonl"))
        if self.sampled is not None:
            save_batch(self.sampled, file.with_suffix(".sampled.jsonl"))

    def load_file(self, file: Path) -> None:
        """Load the files that `save_file` wrote."""
        self.load_state_dict(load_state(file, file.stem))
        self.batch = load_batch(file.with_suffix(".batch.jsonl"))
        sampled_path = file.with_suffix(".sampled.jsonl")
        self.sampled = load_batch(sampled_path) if sampled_path.exists() else None


def _convert_metrics(metrics: Mapping[str, object]) -> dict[str, object]:
    return {name: convert_to_builtin(value) for name, value in metrics.items()}
