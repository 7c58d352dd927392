"""A vLLM engine as a sampler, and as a reference or a teacher."""

import asyncio
import math
import warnings
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, cast
from weakref import proxy

import torch
from tensordict import TensorDict
from torch import Tensor
from transformers import GenerationConfig, PreTrainedTokenizerBase

from rlmods.chat.images import get_image_tokenizer
from rlmods.core.sampler import Reply, Sampling, stream_chunks
from rlmods.core.scorer import RemoteScorer
from rlmods.distributed.process_group import get_launcher_rank
from rlmods.inference.vllm.adapters import (
    check_adapter,
    export_merged_model,
    get_max_rank,
    should_merge_lora,
)
from rlmods.inference.vllm.engine_thread import EngineThread
from rlmods.inference.vllm.settings import build_engine_arguments
from rlmods.models.device_defaults import get_default_device, get_default_precision
from rlmods.models.model_configs import get_context_length, load_adapter_config, load_base_quantization, load_config
from rlmods.models.tokenizer_loading import get_eos_token_ids, load_tokenizer
from rlmods.utils.concurrency import gather
from rlmods.utils.errors import InputError, check_choice, check_context_length
from rlmods.utils.prefixes import unpad_rows
from rlmods.weight_sync.receiver import get_transfer_dtype
from rlmods.weight_sync.senders import get_sender_class, resolve_transfer
from rlmods.weight_sync.vllm_receiver import VLLMReceiver
from rlmods.weight_sync.vllm_worker import WeightSyncExtension

if TYPE_CHECKING:
    from peft import PeftConfig
    from vllm.engine.arg_utils import AsyncEngineArgs

_SLEEP_LEVEL_OFFLOAD = 1
_SLEEP_LEVEL_DISCARD = 2


class VLLMWrapper(RemoteScorer, VLLMReceiver):
    """A sampler that runs a causal language model on its own vLLM engine. Called on a batch, it writes `log_probs`.

    Args:
        model: A hub name or a directory, which may hold a LoRA adapter. Of a multimodal model such as Gemma 3, only
            the language model is loaded.
        tokenizer: By default, that of `model`.
        precision: "fp32", "bf16", "fp16" or "fp8". By default bf16 on a GPU and fp32 on a CPU.
        num_devices: The tensor parallel size.
        lora_rank: The rank of the policy's adapter. If it is set, a sync sends only the adapter.
        merge_lora: Send full weights with the adapter merged in, so that vLLM needs no LoRA support. By default
            true for an unquantized mixture of experts.
        cache_gb: The size of the KV cache. By default 2 GB on a CPU, and chosen by vLLM on a GPU.
        transfer: The weight transport: "ipc" from a learner on the same GPUs, "nccl" from one on other GPUs, or
            "files". The default `gpu_memory_utilization` is 0.3 with "ipc", and otherwise 0.9.
        seed: The seed for requests that have none.
        **engine_options: vLLM's engine arguments, such as `gpu_memory_utilization`.

    Example:
        >>> from rlmods import VLLMWrapper
        >>> from rlmods.testing import tiny_model, tiny_tokenizer
        >>> tiny_model(hidden_size=128).save_pretrained("tiny")
        >>> with VLLMWrapper("tiny", tiny_tokenizer(), cache_gb=0.05) as sampler:
        ...     batch = sampler.generate("Hello", samples=2, max_new_tokens=1)
        >>> batch["action_mask"].sum(1).tolist()
        [1, 1]
    """

    returns_unfiltered_log_probs = False

    def __init__(
        self,
        model: str | Path,
        tokenizer: PreTrainedTokenizerBase | None = None,
        *,
        precision: str | None = None,
        num_devices: int = 1,
        lora_rank: int | None = None,
        merge_lora: bool | None = None,
        cache_gb: float | None = None,
        transfer: str = "ipc",
        seed: int = 0,
        **engine_options: object,
    ) -> None:
        if get_launcher_rank() is not None:
            raise InputError("vLLM cannot run under torchrun. Start one process, with AsyncVLLM and a RayLearner.")
        super().__init__()
        self.precision = precision or get_default_precision(get_default_device().type)
        check_choice("precision", self.precision, ["fp32", "bf16", "fp16", *["fp8"] * torch.cuda.is_available()])
        shares_gpu = get_sender_class(transfer).shares_gpu
        config = self._model_config = load_config(model)
        self.tokenizer = tokenizer or load_tokenizer(model)
        if config.is_encoder_decoder or get_image_tokenizer(self.tokenizer):
            raise InputError(
                f"vLLM supports only causal models with text input, unlike model={str(model)!r}. Set sampler=local."
            )
        adapter_config = load_adapter_config(model)
        self._base_model = adapter_config.base_model_name_or_path if adapter_config else str(model)
        generation_config = _load_generation_config(self._base_model)
        self.end_tokens = get_eos_token_ids(generation_config, config.get_text_config(), self.tokenizer)

        if adapter_config and (quantization := load_base_quantization(model)):
            if merge_lora is False:
                raise InputError(
                    f"The adapter {str(model)!r} was trained on a base model with quantization={quantization}, which "
                    "vLLM would not apply. Remove merge_lora=False, so that it is merged into the dequantized weights."
                )
            merge_lora = True
        elif merge_lora is None:
            merge_lora = should_merge_lora(config)
        if adapter_config and merge_lora:
            self._merged_directory = export_merged_model(str(model), get_transfer_dtype(self))
            self._base_model = self._merged_directory.name
        elif adapter_config:
            check_adapter(adapter_config)
            lora_rank = get_max_rank(adapter_config)
        self._lora_rank = None if merge_lora else lora_rank
        self.weight_format = "adapter" if self._lora_rank else "checkpoint"
        self.transfer = resolve_transfer(transfer, self.weight_format)

        arguments = build_engine_arguments(
            self._base_model,
            config,
            precision=self.precision,
            num_devices=num_devices,
            lora_rank=self._lora_rank,
            cache_gb=cache_gb,
            transfer=self.transfer,
            shares_gpu=shares_gpu,
            options={"seed": seed, **engine_options},
        )
        self._start_engine(arguments)
        self._prepare_verification()
        self.context_length = self._engine.llm.model_config.max_model_len
        if "max_model_len" not in engine_options:
            self._limit_context_length(get_context_length(config))
        self._has_weights_only = False  # Whether the weights are reloaded, but not the KV cache.
        if adapter_config and not merge_lora:
            self._load_adapter(str(model))

    @classmethod
    def from_pretrained(cls, model: str | Path, **options: Any) -> Self:
        """Start an engine for `model`. `options` are the constructor's."""
        return cls(model, **options)

    @property
    def tokens_prefilled(self) -> int:
        """The number of prompt tokens computed so far, excluding prefix cache hits."""
        return self._engine.tokens_prefilled

    async def sample(self, prompt: Sequence[int], sampling: Sampling) -> Reply:
        return await self._submit_request(prompt, sampling)

    def stream(self, prompt: Sequence[int], sampling: Sampling) -> AsyncIterator[Reply]:
        caller_loop = asyncio.get_running_loop()

        def submit_request(on_chunk: Callable[[Reply], None]) -> asyncio.Future[Reply]:
            return self._submit_request(
                prompt, sampling, lambda chunk: caller_loop.call_soon_threadsafe(on_chunk, chunk)
            )

        return stream_chunks(submit_request)

    def log_probs(self, batch: TensorDict) -> Tensor:
        if (batch.get("temperature", torch.ones(1)) != 1).any():
            raise InputError("vLLM scores tokens at temperature 1 only. For other values, use a TransformersWrapper.")
        attention_mask = batch["attention_mask"].bool()
        rows = [row.tolist() for row in unpad_rows(batch["tokens"], attention_mask)]
        self._prepare_request(max(map(len, rows)))
        row_log_probs = self._thread.run(gather(map(self._engine.score_tokens, rows)))
        # The first token of a row has no log-prob.
        packed = torch.tensor([value for row in row_log_probs for value in (0.0, *row)], device=attention_mask.device)
        padded = packed.new_zeros(attention_mask.shape).masked_scatter(attention_mask, packed)
        return padded * batch["action_mask"].bool()

    def pause(self) -> None:
        super().pause()
        self._thread.run(self._engine.pause())

    def resume(self, verified: bool = True) -> None:
        super().resume(verified)
        self._thread.run(self._engine.resume())

    def run_on_engine_workers[*Args, R](
        self, method: Callable[[WeightSyncExtension, *Args], R], *args: *Args
    ) -> list[R]:
        return self._thread.run(self._engine.llm.collective_rpc(method.__name__, args=args))

    def offload(self) -> None:
        self._sleep_engine(_SLEEP_LEVEL_OFFLOAD)

    def discard(self) -> None:
        self._sleep_engine(_SLEEP_LEVEL_DISCARD)

    def reload(self, cache: bool = True) -> None:
        if self.is_offloaded and (cache or not self._has_weights_only):
            self._thread.run(self._engine.llm.wake_up(None if cache else ["weights"]))
            self.is_offloaded = self._has_weights_only = not cache

    def recover(self) -> None:
        """Raise `RuntimeError` if the engine has died, because an engine outside Ray does not restart."""
        if self._engine.llm.errored:
            raise RuntimeError(self._engine.crash_message)

    def close(self) -> None:
        """Shut down the engine and its processes."""
        self._thread.close()

    def _start_engine(self, arguments: AsyncEngineArgs) -> None:
        # A strong reference from the engine would prevent garbage collection.
        weak_self = cast("VLLMWrapper", proxy(self))
        self._thread = EngineThread(arguments, self.tokenizer, lambda: weak_self._get_verified_version())
        self._engine = self._thread.engine

    def _get_verified_version(self) -> int:
        self.check_verified()
        return self.version

    def _sleep_engine(self, level: int) -> None:
        if not self.is_offloaded:
            self._thread.run(self._engine.llm.sleep(level))
            self.is_offloaded = True
            self._is_discarded |= level == _SLEEP_LEVEL_DISCARD

    def _limit_context_length(self, model_limit: int | None) -> None:
        """Cap the context at `model_limit`, which vLLM exceeds under RoPE scaling. Warn if the KV cache holds less."""
        if model_limit and self.context_length and self.context_length < model_limit:
            warnings.warn(
                f"vLLM's KV cache limits the context to {self.context_length:,} of the model's {model_limit:,} tokens. "
                "For more, raise cache_gb or gpu_memory_utilization. To silence this warning, set max_model_len.",
                stacklevel=3,
            )
        else:
            self.context_length = model_limit or self.context_length

    def _check_adapter(self, adapter_config: PeftConfig) -> None:
        check_adapter(adapter_config, self._lora_rank)

    def _set_engine_adapter(self, directory: str | None) -> None:
        self._thread.run(self._engine.set_adapter(directory))

    def _submit_request(
        self, prompt: Sequence[int], sampling: Sampling, on_token: Callable[[Reply], object] | None = None
    ) -> asyncio.Future[Reply]:
        self._prepare_request(len(prompt))
        if sampling.images:
            raise InputError("The vLLM sampler does not support images. Set sampler=local.")
        remaining_tokens = (self.context_length or math.inf) - len(prompt)
        sampling = replace(
            sampling,
            max_new_tokens=int(min(sampling.max_new_tokens, remaining_tokens)),
            end_tokens=[*self.end_tokens, *sampling.end_tokens],
        )
        return asyncio.wrap_future(self._thread.submit(self._engine.sample(list(prompt), sampling, on_token)))

    def _prepare_request(self, input_length: int) -> None:
        """Check that the engine can serve `input_length` tokens, and reload it if it is offloaded."""
        if self._is_discarded:
            raise InputError(
                "The sampler's weights were discarded. Call collector.update_weights(learner) before sampling."
            )
        check_context_length(input_length, input_length + 1, self.context_length)
        self.reload()


def _load_generation_config(model: str) -> GenerationConfig | None:
    with suppress(OSError):
        return GenerationConfig.from_pretrained(model)
    return None
