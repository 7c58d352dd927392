"""The checkpoint that a model was loaded from, whose architecture and tensor names an export keeps.

Transformers loads only the language model of some multimodal checkpoints, such as Qwen3.5 and Llama 4.
"""

import json
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING

from safetensors import safe_open
from torch import Tensor

# Unstable API: it is what `save_pretrained` uses. It can go when transformers converts single tensors publicly.
from transformers.core_model_loading import revert_weight_conversion
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
_LANGUAGE_MODEL_PREFIX = "language_model."


@dataclass(frozen=True)
class SourceCheckpoint:
    """A multimodal checkpoint. `hub_options` are the `revision`, `token` and `subfolder` that it was loaded with."""

    name: str
    config: PreTrainedConfig
    hub_options: Mapping[str, object] = field(default_factory=dict, repr=False)

    def find_file(self, filename: str) -> Path | None:
        try:
            path = cached_file(self.name, filename, **self.hub_options)
        except OSError:
            return None
        return Path(path) if path else None

    def find_weight_files(self) -> list[Path]:
        """Return the safetensors files, or an empty list unless all of them exist."""
        if single_file := self.find_file(SAFE_WEIGHTS_NAME):
            return [single_file]
        index_file = self.find_file(SAFE_WEIGHTS_INDEX_NAME)
        filenames = sorted(set(json.loads(index_file.read_text())["weight_map"].values())) if index_file else []
        paths = [path for filename in filenames if (path := self.find_file(filename))]
        return paths if len(paths) == len(filenames) else []

    def read_unloaded_tensors(self) -> dict[str, Tensor]:
        """Return the tensors outside the language model, such as those of a vision tower."""
        tensors: dict[str, Tensor] = {}
        for path in self.find_weight_files():
            with safe_open(path, framework="pt") as file:
                names = [name for name in file.keys() if not _is_in_language_model(name)]  # noqa: SIM118
                tensors |= {name: file.get_tensor(name).clone() for name in names}  # The file may be overwritten.
        return tensors

    def copy_processor_files(self, directory: Path) -> None:
        for filename in _PROCESSOR_FILES:
            path = self.find_file(filename)
            if path and not (directory / filename).exists():
                shutil.copyfile(path, directory / filename)


def is_multimodal(config: PreTrainedConfig) -> bool:
    return "text_config" in config.sub_configs and not config.is_encoder_decoder


def set_source_checkpoint(model: PreTrainedModel, source: SourceCheckpoint) -> None:
    model.source_checkpoint = source


def get_source_checkpoint(model: PreTrainedModel) -> SourceCheckpoint | None:
    """Return None unless rlmods loaded `model` from a multimodal checkpoint."""
    return vars(model).get("source_checkpoint")


def is_extracted(model: PreTrainedModel) -> bool:
    """Return whether `model` is only the language model of its source checkpoint."""
    return get_source_checkpoint(model) is not None and not is_multimodal(model.config)


def convert_to_checkpoint_format(
    model: PreTrainedModel, tensors: Iterable[tuple[str, Tensor]]
) -> Iterator[tuple[str, Tensor]]:
    """Give `model`'s tensors the names and layout of its checkpoint. It consumes `tensors` one layer at a time."""
    # Transformers strips this prefix while loading, without recording a conversion that it could revert.
    has_prefix = is_extracted(model) and f"{model.base_model_prefix}." == _LANGUAGE_MODEL_PREFIX
    for _, layer in groupby(tensors, key=lambda item: re.sub(r"(\.\d+)\..*", r"\1", item[0])):
        for name, tensor in revert_weight_conversion(model, dict(layer)).items():
            yield _LANGUAGE_MODEL_PREFIX + name.removeprefix(_LANGUAGE_MODEL_PREFIX) if has_prefix else name, tensor


def _is_in_language_model(name: str) -> bool:
    pattern = r"(model\.)?(language_model|text_model)\.|lm_head\.|model\.(layers|embed_tokens|norm)\."
    return re.match(pattern, name) is not None
