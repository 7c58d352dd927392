"""The arguments of a vLLM engine whose log-probs are valid for training."""

import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from importlib import import_module
from typing import TYPE_CHECKING

import torch

from rlmods.models.model_configs import get_context_length
from rlmods.models.source_checkpoint import is_multimodal
from rlmods.utils.errors import InputError, require_extra, suggest_closest_name
from rlmods.weight_sync.senders import get_sender_class

if TYPE_CHECKING:
    from transformers import PreTrainedConfig
    from vllm.engine.arg_utils import AsyncEngineArgs

_LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
_EXPERT_COUNT_FIELDS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_FIXED_OPTIONS = {
    "logprobs_mode": "processed_logprobs",  # Log-probs at the sampling temperature.
    "generation_config": "vllm",  # Ignore the sampling defaults in the checkpoint's generation config.
    "skip_tokenizer_init": True,
    "worker_extension_cls": "rlmods.inference.vllm.worker.WorkerExtension",
}
_RENAMED_OPTIONS = {"dtype": "precision", "tensor_parallel_size": "num_devices", "weight_transfer_config": "transfer"}
_FIT_TO_CACHE = -1  # As `max_model_len`: the longest context that the KV cache can hold.
_SHARED_GPU_MEMORY_UTILIZATION = 0.3
_DEDICATED_GPU_MEMORY_UTILIZATION = 0.9  # vLLM's default of 1 leaves no memory for a sync's buffers.
_CPU_CACHE_GB = 2.0


def import_vllm() -> None:
    """Import vLLM with defaults that keep an engine's processes on one machine and turn off usage reports."""
    defaults = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "VLLM_LOGGING_LEVEL": "ERROR"}
    # On a CPU the learner needs the same cores, and with no cores to bind the engine needs no further process.
    defaults |= {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    defaults |= {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    # A forked process cannot use CUDA after `torch.cuda.is_available()`, a call that vLLM does not detect.
    defaults |= {"VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
    os.environ.update(defaults | dict(os.environ))
    with require_extra("vllm"):
        import_module("vllm")


def has_experts(config: PreTrainedConfig) -> bool:
    return any(getattr(config.get_text_config(), name, None) for name in _EXPERT_COUNT_FIELDS)


def round_lora_rank(rank: int) -> int:
    """Return the smallest `max_lora_rank` that vLLM accepts and that holds `rank`."""
    if rank > _LORA_RANKS[-1]:
        raise InputError(f"lora_rank={rank} exceeds the maximum of {_LORA_RANKS[-1]} that vLLM supports.")
    return min(limit for limit in _LORA_RANKS if limit >= rank)


def build_engine_arguments(
    model: str,
    config: PreTrainedConfig,
    *,
    precision: str,
    num_devices: int,
    lora_rank: int | None,
    cache_gb: float | None,
    transfer: str,
    shares_gpu: bool,
    options: Mapping[str, object],
) -> AsyncEngineArgs:
    """Return the engine's arguments. `options` are vLLM's, and override the defaults. See `VLLMWrapper`."""
    import_vllm()
    from vllm.config import WeightTransferConfig
    from vllm.engine.arg_utils import AsyncEngineArgs

    _check_option_names(options, [field.name for field in fields(AsyncEngineArgs)])
    defaults: dict[str, object] = {
        "model": model,
        "dtype": {"fp32": "float32", "fp16": "float16"}.get(precision, "bfloat16"),
        "tensor_parallel_size": num_devices,
        "distributed_executor_backend": "mp" if num_devices > 1 else "uni",
        "max_model_len": _get_max_model_len(config),
        "language_model_only": is_multimodal(config),
        "enable_prefix_caching": True,
        "disable_log_stats": True,
        "max_logprobs": -1,  # Candidate replay reads the log-probs of all `top_k` tokens.
        "use_tqdm_on_load": False,
    }
    if torch.cuda.is_available():
        utilization = _SHARED_GPU_MEMORY_UTILIZATION if shares_gpu else _DEDICATED_GPU_MEMORY_UTILIZATION
        defaults |= {"enable_sleep_mode": True, "gpu_memory_utilization": utilization}
        # Routing replay. vLLM's CPU build cannot report routed experts.
        if has_experts(config) and options.get("enable_prefix_caching", True):
            defaults["enable_return_routed_experts"] = True
    else:
        defaults |= _get_cpu_defaults(config, precision)
        cache_gb = cache_gb or _CPU_CACHE_GB
    if cache_gb:
        defaults["kv_cache_memory_bytes"] = int(cache_gb * 1e9)
    if precision == "fp8":
        defaults["quantization"] = "fp8_per_tensor"
    if backend := get_sender_class(transfer).vllm_backend:
        defaults["weight_transfer_config"] = WeightTransferConfig(backend=backend)
    if lora_rank:
        defaults |= {"enable_lora": True, "max_lora_rank": round_lora_rank(lora_rank)}
    return AsyncEngineArgs(**defaults | dict(options) | _FIXED_OPTIONS)


def _check_option_names(names: Iterable[str], valid_names: Sequence[str]) -> None:
    for name in names:
        if name in _RENAMED_OPTIONS:
            raise InputError(f"vLLM's option {name} cannot be set. Set {_RENAMED_OPTIONS[name]} instead.")
        if name in _FIXED_OPTIONS:
            raise InputError(f"vLLM's option {name} cannot be set. Training requires {name}={_FIXED_OPTIONS[name]!r}.")
        if name not in valid_names:
            raise InputError(f"vLLM has no option {name!r}.{suggest_closest_name(name, valid_names)}")


def _get_max_model_len(config: PreTrainedConfig) -> int:
    """Return `max_model_len`. LongRoPE needs its exact limit, because vLLM selects the RoPE factors by that value."""
    limit = get_context_length(config)
    position_count = getattr(config.get_text_config(), "max_position_embeddings", 0)
    return limit if limit and limit < position_count else _FIT_TO_CACHE


def _get_cpu_defaults(config: PreTrainedConfig, precision: str) -> dict[str, bool | float]:
    text_config = config.get_text_config()
    has_gated_delta_net = hasattr(text_config, "linear_num_value_heads")
    if has_gated_delta_net and precision == "fp32":
        raise InputError(
            f"On a CPU, vLLM runs the linear attention of {config.model_type} only in bf16. Set precision=bf16."
        )
    return {
        "gpu_memory_utilization": 0.1,
        "enforce_eager": True,  # Compiling takes minutes.
        "enable_chunked_prefill": False,  # With it, a seeded request whose prompt is split crashes the engine.
        # Caching the state of a recurrent layer requires chunked prefill.
        "enable_prefix_caching": "linear_attention" not in (getattr(text_config, "layer_types", None) or ()),
    }
