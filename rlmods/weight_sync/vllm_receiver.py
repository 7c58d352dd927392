"""Loading received checkpoints and LoRA adapters into a vLLM engine."""

import json
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from safetensors.torch import save_file
from torch import Tensor

from rlmods.models.model_configs import load_adapter_config
from rlmods.models.source_checkpoint import is_multimodal
from rlmods.weight_sync.checksums import WeightChecksums, find_mismatched_names, sum_checksums
from rlmods.weight_sync.receiver import WeightReceiver, get_transfer_dtype
from rlmods.weight_sync.vllm_verification import KernelVerifier, find_adapter_mismatches
from rlmods.weight_sync.vllm_worker import WeightSyncExtension

if TYPE_CHECKING:
    from peft import PeftConfig
    from transformers import PreTrainedConfig

_PEFT_PREFIX = "base_model.model."
_TOKEN_ROWS_SUFFIX = ".token_adapter.trainable_tokens_delta"


@dataclass
class ConvertedAdapter:
    """A PEFT adapter in the files that vLLM loads."""

    directory: TemporaryDirectory[str]
    """Holds the low-rank matrices. vLLM reads it again after it has evicted the adapter."""
    token_ids: dict[str, list[int]]
    """The adapter's `trainable_token_indices`, by embedding layer. vLLM's LoRA has no equivalent."""

    @property
    def token_rows_path(self) -> Path:
        """The file with the embedding rows for `token_ids`, under the same keys."""
        return Path(self.directory.name, "token_rows.safetensors")


class VLLMReceiver(WeightReceiver):
    """The receiver for one vLLM engine. The subclass sets `_base_model` and `_model_config`.

    It calls `_prepare_verification` once the engine has started.
    """

    _base_model: str
    """The hub name or directory of the weights that an adapter applies to."""
    _model_config: PreTrainedConfig
    _adapter: ConvertedAdapter | None = None
    _is_discarded = False
    """Whether the engine has freed its weights without a copy in host memory."""
    _kernel_verifier: KernelVerifier

    def find_weight_mismatches(self, expected: WeightChecksums) -> list[str]:
        run_on_workers = self.run_on_engine_workers
        matrices = {name: checksum for name, checksum in expected.items() if ".lora_" in name}
        active_slots = run_on_workers(WeightSyncExtension.rlmods_compute_adapter_checksums)
        mismatches = find_adapter_mismatches(matrices, active_slots, self._model_config)
        if matrices:
            mismatches += self._find_token_row_mismatches(expected)
        else:
            for received in run_on_workers(WeightSyncExtension.rlmods_get_received_checksums):
                mismatches += find_mismatched_names(expected, received)
            parameters = run_on_workers(WeightSyncExtension.rlmods_compute_parameter_checksums)
            mismatches += self._kernel_verifier.find_mismatches(expected, parameters)
        for layer_names in run_on_workers(WeightSyncExtension.rlmods_find_stale_packed_layers):
            mismatches += [f"the packed copy of {name}" for name in layer_names]
        return list(dict.fromkeys(mismatches))

    def _prepare_verification(self) -> None:
        self.run_on_engine_workers(WeightSyncExtension.rlmods_record_received)
        parameters = self.run_on_engine_workers(WeightSyncExtension.rlmods_compute_parameter_checksums)
        dtype = get_transfer_dtype(self)
        self._kernel_verifier = KernelVerifier(self._base_model, self._model_config, dtype, parameters)

    def _find_token_row_mismatches(self, expected: WeightChecksums) -> Iterator[str]:
        compute_checksum = WeightSyncExtension.rlmods_compute_token_row_checksum
        for name, checksum in expected.items():
            if name.endswith(_TOKEN_ROWS_SUFFIX):
                layer_name = name.removesuffix(_TOKEN_ROWS_SUFFIX).rpartition(".")[2]
                token_ids = self._adapter.token_ids.get(layer_name) if self._adapter else None
                shards = self.run_on_engine_workers(compute_checksum, layer_name, token_ids) if token_ids else []
                if sum_checksums(shards) != sum_checksums([checksum.value]):
                    yield f"the trained token rows of {layer_name}"

    def _load_staged_weights(self, staging_dir: TemporaryDirectory[str] | None) -> None:
        if staging_dir and Path(staging_dir.name, "adapter_config.json").exists():
            self._load_adapter(staging_dir.name)
        elif staging_dir:
            self.run_on_engine_workers(WeightSyncExtension.rlmods_load_checkpoint, staging_dir.name, True)
            self._replace_adapter(None)
        self._is_discarded = False

    def _load_adapter(self, source: str) -> None:
        """Activate the adapter at the hub name or directory `source`."""
        adapter_config = load_adapter_config(source)
        assert adapter_config is not None
        self._check_adapter(adapter_config)
        adapter = _convert_adapter(source, adapter_config, self._model_config)
        previous_token_ids = self._adapter.token_ids if self._adapter else {}
        has_stale_rows = bool(previous_token_ids) and previous_token_ids != adapter.token_ids
        if self._is_discarded or has_stale_rows:  # The learner has no checksums of the frozen base model.
            self.run_on_engine_workers(WeightSyncExtension.rlmods_load_checkpoint, self._base_model, False)
        if adapter.token_ids:
            rows_path = str(adapter.token_rows_path)
            self.run_on_engine_workers(WeightSyncExtension.rlmods_set_token_rows, rows_path, adapter.token_ids)
        self._replace_adapter(adapter)

    def _replace_adapter(self, adapter: ConvertedAdapter | None) -> None:
        self._set_engine_adapter(adapter.directory.name if adapter else None)
        self._adapter = adapter

    @abstractmethod
    def _check_adapter(self, adapter_config: PeftConfig) -> None:
        """Raise `InputError` unless the engine can apply the adapter."""

    @abstractmethod
    def _set_engine_adapter(self, directory: str | None) -> None:
        """Apply the adapter in `directory`, or no adapter, to subsequent requests."""


def _convert_adapter(source: str, adapter_config: PeftConfig, model_config: PreTrainedConfig) -> ConvertedAdapter:
    from peft import load_peft_weights

    tensors = load_peft_weights(source, device="cpu")
    matrices = {name: tensor for name, tensor in tensors.items() if ".lora_" in name}
    if is_multimodal(model_config):
        matrices = _select_language_model(matrices)
    adapter = ConvertedAdapter(TemporaryDirectory(prefix="rlmods-adapter-"), {})
    token_rows = {}
    for name, tensor in tensors.items():
        if name.endswith(_TOKEN_ROWS_SUFFIX):
            layer_path = name.removesuffix(_TOKEN_ROWS_SUFFIX)
            layer_name = layer_path.rpartition(".")[2]
            adapter.token_ids[layer_name] = _get_trainable_token_ids(adapter_config, layer_path)
            token_rows[layer_name] = tensor
    directory = Path(adapter.directory.name)
    (directory / "adapter_config.json").write_text(json.dumps(adapter_config.to_dict(), default=list))
    save_file(matrices, directory / "adapter_model.safetensors")
    save_file(token_rows, adapter.token_rows_path)
    return adapter


def _get_trainable_token_ids(adapter_config: PeftConfig, layer_path: str) -> list[int]:
    token_ids = adapter_config.trainable_token_indices
    if isinstance(token_ids, dict):
        token_ids = next(ids for target, ids in token_ids.items() if layer_path.endswith(target))
    return list(token_ids)


def _select_language_model(matrices: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the language model's matrices, under names that vLLM maps to its multimodal model."""
    paths = {name: name.removeprefix(_PEFT_PREFIX) for name in matrices}
    if not any("language_model." in name for name in paths):
        # The adapter was trained on the extracted language model. vLLM would silently ignore its names.
        return {f"{_PEFT_PREFIX}language_model.{path}": matrices[name] for name, path in paths.items()}
    return {name: matrices[name] for name, path in paths.items() if "language_model." in path or "lm_head." in path}
