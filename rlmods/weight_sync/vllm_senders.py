"""The GPU-to-GPU transports, which use vLLM's weight transfer engines."""

import pickle
import socket
import warnings
from abc import abstractmethod
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary, proxy

import torch
from torch import Tensor, nn

from rlmods.weight_sync.receiver import BUCKET_BYTES, WeightReceiver, get_transfer_dtype
from rlmods.weight_sync.senders import FileSender, WeightSender, register_sender
from rlmods.weight_sync.source import LocalWeightSource, WeightSource
from rlmods.weight_sync.vllm_worker import WeightSyncExtension

if TYPE_CHECKING:
    from vllm.distributed.weight_transfer.base import ParamMeta, TrainerInitInfo, TrainerWeightTransferEngine


@dataclass
class _Connection:
    membership: Hashable
    client: _EngineClient
    engine: TrainerWeightTransferEngine


# A connection is reused until the sampler's processes change or a sync fails.
_CONNECTIONS: WeakKeyDictionary[LocalWeightSource, _Connection] = WeakKeyDictionary()


class VLLMEngineSender(WeightSender):
    """Send from each learner rank directly to vLLM's workers. Fall back to files if the GPUs are placed otherwise."""

    def send(self, sampler: WeightReceiver, learner: WeightSource) -> None:
        sampler_gpus = sampler.run_on_engine_workers(WeightSyncExtension.rlmods_get_gpu_uuid)
        learner_gpus = set(learner.run_on_workers(_get_gpu_uuid))
        is_placed = learner_gpus.issuperset(sampler_gpus) if self.shares_gpu else learner_gpus.isdisjoint(sampler_gpus)
        is_reachable = sampler.is_remote or isinstance(learner.policy, nn.Module)
        if is_placed and is_reachable:
            learner.run_on_workers(self._send_from_rank, sampler, sampler_gpus)
            return
        warnings.warn(
            f"The learner cannot reach vLLM with transfer={sampler.transfer!r}, so it sends files instead.",
            stacklevel=1,
        )
        FileSender().send(sampler, learner)

    @abstractmethod
    def _build_init_info(self, sampler: WeightReceiver, rank: int, worker_count: int) -> TrainerInitInfo:
        """Return the settings of the transfer engine on the learner's `rank`, for `worker_count` vLLM workers."""

    def _send_from_rank(self, learner: LocalWeightSource, sampler: WeightReceiver, sampler_gpus: list[str]) -> None:
        membership = sampler.get_membership()
        connection = _CONNECTIONS.pop(learner, None)
        if connection is None or connection.membership != membership:
            if connection:
                connection.client.sampler = sampler
                connection.engine.shutdown()
            client = _EngineClient(sampler, sampler_gpus)
            connection = _Connection(membership, client, self._connect(learner, sampler, client, len(sampler_gpus)))
        connection.client.sampler = sampler
        connection.engine.send_weights()
        del connection.client.sampler  # The sampler references the learner, which must remain a weak key.
        _CONNECTIONS[learner] = connection

    def _connect(
        self, learner: LocalWeightSource, sampler: WeightReceiver, client: _EngineClient, worker_count: int
    ) -> TrainerWeightTransferEngine:
        from vllm.distributed.weight_transfer.factory import WeightTransferTrainerFactory

        rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
        return WeightTransferTrainerFactory.trainer_init(
            self._build_init_info(sampler, rank, worker_count),
            client=client,
            source=_build_vllm_source(proxy(learner), get_transfer_dtype(sampler)),
        )


@register_sender("ipc")
class IPCSender(VLLMEngineSender):
    """Send CUDA IPC handles to vLLM workers on the learner's GPUs."""

    vllm_backend = "ipc"
    shares_gpu = True

    def _build_init_info(self, sampler: WeightReceiver, rank: int, worker_count: int) -> TrainerInitInfo:
        from vllm.distributed.weight_transfer.ipc_engine import IPCTrainerInitInfo

        return IPCTrainerInitInfo(rank=rank, packed=True, packed_buffer_size_bytes=BUCKET_BYTES)


@register_sender("nccl")
class NCCLSender(VLLMEngineSender):
    """Broadcast over NCCL to vLLM workers on other GPUs."""

    vllm_backend = "nccl"

    def _build_init_info(self, sampler: WeightReceiver, rank: int, worker_count: int) -> TrainerInitInfo:
        from vllm.distributed.weight_transfer.nccl_engine import NCCLTrainerInitInfo

        host = sampler.get_host_address()
        with socket.create_server((host, 0)) as listener:
            free_port = listener.getsockname()[1]
        return NCCLTrainerInitInfo(
            master_address=host,
            master_port=free_port,
            world_size=1 + worker_count,
            rank=rank,
            packed=True,
            packed_buffer_size_bytes=BUCKET_BYTES,
        )


class _EngineClient:
    """The client interface through which vLLM's transfer engine, on the learner's rank 0, calls vLLM's workers."""

    def __init__(self, sampler: WeightReceiver, sampler_gpus: list[str]) -> None:
        self.sampler = sampler
        self._sampler_gpus = sampler_gpus

    def init_weight_transfer_engine(self, init_info: dict[str, int | str]) -> None:
        self.sampler.run_on_engine_workers(WeightSyncExtension.rlmods_init_transfer, init_info, self._sampler_gpus)

    def start_weight_update(self) -> None:
        self.sampler.run_on_engine_workers(WeightSyncExtension.rlmods_start_update)

    def update_weights(self, update_info: object) -> None:
        self.sampler.run_on_engine_workers(WeightSyncExtension.rlmods_update_weights, pickle.dumps(update_info))

    def finish_weight_update(self, weight_version: str | None = None) -> None:
        self.sampler.run_on_engine_workers(WeightSyncExtension.rlmods_finish_update)


def _get_gpu_uuid(learner: LocalWeightSource) -> str | None:
    learner.reload()
    device = next(learner.policy.parameters()).device
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None


def _build_vllm_source(learner: LocalWeightSource, dtype: torch.dtype) -> object:
    """Adapt `learner` to vLLM's `WeightSource`. The class is local because vLLM is an optional dependency."""
    from vllm.distributed.weight_transfer import base

    class LearnerSource(base.WeightSource):
        @cached_property
        def metadata(self) -> list[ParamMeta]:
            tensors = learner.iter_checkpoint_tensors(dtype, shapes_only=True)
            return [base.ParamMeta(name, tensor.dtype, tuple(tensor.shape)) for name, tensor in tensors]

        def iter_full(self) -> Iterator[tuple[str, Tensor]]:
            return ((name, tensor.contiguous()) for name, tensor in learner.iter_checkpoint_tensors(dtype))

    return LearnerSource()
