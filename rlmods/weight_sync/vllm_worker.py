"""Methods that load and verify weights. vLLM mixes them into its worker class, hence their prefix."""

import pickle
from typing import TYPE_CHECKING

import torch
from safetensors.torch import load_file
from torch import Tensor

from rlmods.weight_sync import vllm_kernel_checksums as kernel_checksums
from rlmods.weight_sync.checksums import compute_checksum
from rlmods.weight_sync.vllm_kernel_checksums import ChecksumRecorder, ShardChecksum

if TYPE_CHECKING:
    from vllm.v1.worker.gpu_worker import Worker
else:
    Worker = object


class WeightSyncExtension(Worker):
    """Call these methods through `WeightReceiver.run_on_engine_workers`."""

    _rlmods_recorder: ChecksumRecorder

    def rlmods_load_checkpoint(self, directory: str, records_checksums: bool) -> None:
        """Replace all weights by those of the checkpoint in `directory`."""
        self._rlmods_recorder.reset(records_checksums)
        self.reload_weights(weights_path=directory)
        _repack_embeddings(self)
        if self.device.type == "cpu":
            _repack_experts(self)

    @torch.no_grad()
    def rlmods_set_token_rows(self, rows_path: str, token_ids: dict[str, list[int]]) -> None:
        """Overwrite rows of the embedding layers that `token_ids` names, within this worker's vocabulary shard."""
        for name, rows in load_file(rows_path).items():
            weight, indices, is_local = _locate_token_rows(self, name, token_ids[name])
            weight.data[indices] = rows[is_local].to(weight)
        _repack_embeddings(self)

    def rlmods_record_received(self) -> None:
        """Start recording the checksums of received tensors. Call it once, before any load."""
        self._rlmods_recorder = ChecksumRecorder(self.get_model(), self.model_config.dtype, self.device)

    def rlmods_get_received_checksums(self) -> dict[str, int]:
        return {name: int(checksum) for name, checksum in self._rlmods_recorder.checksums.items()}

    def rlmods_compute_parameter_checksums(self) -> list[ShardChecksum]:
        return kernel_checksums.compute_parameter_checksums(self.get_model(), self.model_config.dtype)

    def rlmods_compute_adapter_checksums(self) -> list[ShardChecksum]:
        return kernel_checksums.compute_adapter_checksums(self.get_model(), self.model_config.dtype)

    def rlmods_compute_token_row_checksum(self, layer_name: str, token_ids: list[int]) -> int:
        """Return the checksum of those rows for `token_ids` that are in this worker's vocabulary shard."""
        weight, indices, _ = _locate_token_rows(self, layer_name, token_ids)
        return int(compute_checksum(weight[indices], self.model_config.dtype))

    def rlmods_find_stale_packed_layers(self) -> list[str]:
        return kernel_checksums.find_stale_packed_layers(self.get_model())

    def rlmods_get_gpu_uuid(self) -> str:
        return str(torch.cuda.get_device_properties(self.device).uuid)

    def rlmods_init_transfer(self, init_info: dict[str, int | str], gpu_uuids: list[str]) -> None:
        """Join the transfer group, which has one worker for each of `gpu_uuids`."""
        # Private API: vLLM has no public way to abort the update that an interrupted sync leaves active.
        if self._weight_update_active:
            self._end_weight_update(refresh=False)
        if "rank_offset" in init_info:
            # Each replica numbers its workers from 0, but the group spans all replicas.
            replica_offset = gpu_uuids.index(self.rlmods_get_gpu_uuid()) - self.rank
            init_info = init_info | {"rank_offset": init_info["rank_offset"] + replica_offset}
        self.init_weight_transfer_engine(init_info)

    def rlmods_start_update(self) -> None:
        self._rlmods_recorder.reset()
        self.start_weight_update()

    def rlmods_update_weights(self, pickled_update: bytes) -> None:
        """Apply one bucket from the parent process. It is pickled because vLLM's encoding lacks CUDA IPC handles."""
        self.update_weights(pickle.loads(pickled_update))

    def rlmods_finish_update(self) -> None:
        self.finish_weight_update()


def _locate_token_rows(worker: Worker, layer_name: str, token_ids: list[int]) -> tuple[Tensor, Tensor, Tensor]:
    """Return an embedding layer's shard, the row indices of `token_ids` in it, and a mask of the ids that it has."""
    layers = {
        name.removesuffix(".base_layer").rpartition(".")[2]: layer
        for name, layer in worker.get_model().named_modules(remove_duplicate=False)
        if hasattr(layer, "shard_indices")
    }
    if layer_name not in layers:
        raise ValueError(f"The adapter trains tokens of {layer_name!r}, but vLLM's model has only {list(layers)}.")
    shard = layers[layer_name].shard_indices
    indices = torch.tensor(token_ids) - shard.org_vocab_start_index
    is_local = (indices >= 0) & (indices < shard.num_org_elements)
    return layers[layer_name].weight, indices[is_local], is_local


def _repack_embeddings(worker: Worker) -> None:
    """Rebuild the packed copy of the output layer that CPU kernels read. A write to the weight makes it stale."""
    for layer in list(worker.get_model().modules()):
        if hasattr(layer, "cpu_linear") and hasattr(layer, "num_embeddings"):
            layer.quant_method.process_weights_after_loading(layer)


def _repack_experts(worker: Worker) -> None:
    """Pack the expert weights for the CPU kernels. A reload leaves them unpacked."""
    for layer in worker.get_model().modules():
        if hasattr(layer, "w13_weight"):
            layer.quant_method.moe_kernel.fused_experts.process_weights_after_loading(layer)
