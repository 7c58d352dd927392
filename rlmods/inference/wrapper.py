"""`TransformersWrapper`: a `LanguageModelWrapper` that also samples, through an `EnginePool`, and receives weights."""

import asyncio
import weakref
from collections.abc import AsyncIterator, Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from copy import deepcopy
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase, ProcessorMixin
from transformers.generation.utils import GenerateOutput

from rlmods.chat.images import extract_tokenizer, get_image_tokenizer
from rlmods.core.sampler import SAMPLER_OVERRIDE, Reply, Sampling, stream_chunks
from rlmods.inference.engine import Engine
from rlmods.inference.engine_pool import EnginePool, EngineSettings
from rlmods.inference.pretrained import load_pretrained, record_end_tokens
from rlmods.inference.request import create_request
from rlmods.inference.transformers_generation import generate_with_transformers
from rlmods.inference.weight_loading import copy_policy_weights, find_state_mismatches, load_weight_files
from rlmods.kernels.layer_specs import ModelLayers
from rlmods.models.head_files import save_heads
from rlmods.models.heads import Head, LogitsProcessorFunction
from rlmods.models.language_wrapper import LanguageModelWrapper
from rlmods.models.runner import ForwardRunner
from rlmods.models.scoring import (
    select_logits_processor_heads,
)
from rlmods.models.tokenizer_loading import get_eos_token_ids
from rlmods.models.types import TransformersModel
from rlmods.weight_sync.checksums import WeightChecksums
from rlmods.weight_sync.receiver import WeightReceiver


class TransformersWrapper(LanguageModelWrapper, WeightReceiver):
    """Scores batches with a causal or encoder-decoder language model, and samples from it.

    Args:
        model: A transformers or peft model. Its trainable weights become float32, so that small updates are not
            rounded away, and its frozen weights take the dtype of `precision`.
        tokenizer: Required for text, but not for scoring token ids. For images, pass the model's processor.
        precision: The compute dtype: "fp32", "bf16" or "fp16". The default is bf16 on a GPU that has it, else fp32.
        heads: Functions or modules from `HeadInputs` to one value per token. Each writes its key on request.
        critic: Another wrapper, with a `ValueHead`, that writes `values` and is trained along with this one.
        gradient_checkpointing: Recompute each layer in the backward pass, to save memory. With None, a `Learner`
            enables it if the activations do not fit otherwise.
        offload_activations: Use gradient checkpointing, and keep each layer's input in host memory.
        share_prefixes: False forces the padded path, "plain", instead of the prefix tree. `self.path` names the path.
        cache_gb: The maximum size of the KV cache. The default is 2 GB on a CPU, and a quarter of a GPU's memory.
        compile: On a GPU, compile the model's layers with `torch.compile`.

    Example:
        >>> from rlmods import TransformersWrapper
        >>> from rlmods.testing import tiny_model, tiny_tokenizer
        >>> policy = TransformersWrapper(tiny_model(), tiny_tokenizer())
        >>> batch = policy(policy.generate("Hi", samples=2, max_new_tokens=4, seed=0))
        >>> batch["log_probs"].allclose(batch["sample_log_probs"], atol=1e-4)
        True
    """

    critic: TransformersWrapper | None

    def __init__(
        self,
        model: TransformersModel,
        tokenizer: PreTrainedTokenizerBase | ProcessorMixin | None = None,
        *,
        precision: str | None = None,
        heads: Mapping[str, Head] | None = None,
        critic: TransformersWrapper | None = None,
        gradient_checkpointing: bool | None = None,
        offload_activations: bool = False,
        share_prefixes: bool = True,
        cache_gb: float | None = None,
        compile: bool = True,
    ) -> None:
        super().__init__(
            model,
            extract_tokenizer(tokenizer),
            precision=precision,
            critic=critic,
            gradient_checkpointing=gradient_checkpointing,
            offload_activations=offload_activations,
            share_prefixes=share_prefixes,
            compile=compile,
        )
        self.cache_gb = cache_gb
        self.end_tokens = get_eos_token_ids(model.generation_config, model.config.get_text_config(), self.tokenizer)
        self.cuda_graphs = self.path == "tree" and self._capabilities.supports_graph_capture
        self._engines = EnginePool()
        for name, head in (heads or {}).items():
            self.add_head(name, head)

    @classmethod
    def from_pretrained(
        cls,
        name: str | Path,
        *,
        device: str | torch.device | None = None,
        lora_rank: int | None = None,
        quantization: str | None = None,
        model_options: Mapping[str, object] | None = None,
        **options: Any,
    ) -> Self:
        """Load a model, its tokenizer and any saved heads.

        Args:
            name: A model id on the Hugging Face Hub, or a directory.
            device: The default is a GPU if there is one.
            lora_rank: Freeze the model, and add a LoRA adapter of this rank.
            quantization: "nf4" or "int8": freeze the model, and quantize its linear layers.
            model_options: Arguments of transformers' `from_pretrained`.
            **options: Arguments of the constructor.
        """
        precision = options.get("precision")
        model, tokenizer, heads = load_pretrained(name, device, precision, lora_rank, quantization, model_options)
        options["heads"] = {**heads, **(options.get("heads") or {})}
        return cls(model, tokenizer, **options)

    def save_pretrained(self, folder: str | Path, merge: bool = True, save_dtype: str | None = None) -> None:
        record_end_tokens(self.model, self.end_tokens)
        super().save_pretrained(folder, merge, save_dtype)
        if image_tokenizer := get_image_tokenizer(self.tokenizer):
            image_tokenizer.save_pretrained(folder)
        save_heads(self.heads, Path(folder))
        if self.critic is not None:
            self.critic.save_pretrained(Path(folder, "critic"), merge, save_dtype)

    # Sampling

    async def sample(self, prompt: Sequence[int], sampling: Sampling) -> Reply:
        return await self._submit(prompt, sampling)

    def stream(self, prompt: Sequence[int], sampling: Sampling) -> AsyncIterator[Reply]:
        return stream_chunks(partial(self._submit, prompt, sampling))

    def conversation(self, group: Hashable = None) -> AbstractContextManager[Hashable]:
        return self._get_engine().open_conversation()

    def pop_metrics(self) -> dict[str, float]:
        return self._engines.pop_metrics()

    def describe_kernels(self) -> dict[str, str]:
        return super().describe_kernels() | {"decode_step": self._engines.stats.decode_step}

    @property
    def guide(self) -> LogitsProcessorFunction | None:
        """The function from hidden states and logits to the logits to sample from, if a head defines one."""
        return next((head.process_logits for head in select_logits_processor_heads(self.heads).values()), None)

    def transformers_generate(self, **options: object) -> GenerateOutput | Tensor:
        """Call the model's own `generate` with `options`, and with `guide` as a logits processor if there is one."""
        return generate_with_transformers(self.model, self._create_runner, self.guide, options)

    def get_engine_settings(self) -> EngineSettings:
        layers = self.backend.layers if self.path == "tree" else ModelLayers()
        has_separate_head = self._scorer.output_layer_type != "opaque"
        return EngineSettings(self.model.device, layers, has_separate_head, self.cache_gb, self.cuda_graphs)

    def create_sampling_runner(self) -> ForwardRunner:
        runner = ForwardRunner.for_sampling(self.backend, self.guide)
        runner.vision = self.vision
        return runner

    def _submit(
        self, prompt: Sequence[int], sampling: Sampling, on_token: Callable[[Reply], None] | None = None
    ) -> asyncio.Future[Reply]:
        self.check_verified()
        tokens = np.array(prompt, dtype=np.int64)
        self._check_tokens(tokens, len(prompt) + 1)
        request = create_request(self, self._mark_image_tokens(tokens, sampling.images), sampling, on_token)
        self._get_engine().submit(request)
        return request.future

    def _get_engine(self) -> Engine:
        self.reload()
        policy, replica = SAMPLER_OVERRIDE.get() or (None, None)
        if policy is self and isinstance(replica, TransformersWrapper):
            return replica._get_engine()
        # A strong reference would be a cycle, and `del wrapper` would not free the device memory at once.
        return self._engines.acquire(weakref.proxy(self))

    # Weights and device memory

    def create_replica(self) -> TransformersWrapper:
        frozen_weights = {id(weight): weight for weight in self.model.parameters() if not weight.requires_grad}
        # The replica shares the frozen weights. It only samples, so it needs no float32 master weights.
        replica = TransformersWrapper(
            deepcopy(self.model, memo=frozen_weights).requires_grad_(False),
            self.tokenizer,
            precision=self.precision,
            heads={name: self.heads[name] for name in select_logits_processor_heads(self.heads)},
            share_prefixes=self.path == "tree",
            cache_gb=self.cache_gb,
            compile=self.backend.compile,
        )
        replica.version = self.version
        replica.end_tokens = self.end_tokens
        replica.context_length = self.context_length
        replica.cuda_graphs = self.cuda_graphs
        replica._engines.stats = self._engines.stats
        if self.vision and replica.vision:
            replica.vision.features = self.vision.features
        return replica

    def load_weights(self, policy: nn.Module) -> None:
        copy_policy_weights(self.model, policy)
        self._engines.restart()

    def find_weight_mismatches(self, expected: WeightChecksums) -> list[str]:
        return find_state_mismatches(self.state_dict(), expected, self.compute_dtype)

    def offload(self) -> None:
        if not self.is_offloaded:
            self._device = self.model.device
            self.is_offloaded = True
            self.cpu()
            self.release_device_memory()
            torch.cuda.empty_cache()

    def reload(self, cache: bool = True) -> None:
        if self.is_offloaded:
            self.to(self._device)
            self.is_offloaded = not cache

    def release_kv_cache(self) -> None:
        self._engines.release_idle()

    def _load_staged_weights(self, staging_dir: TemporaryDirectory[str] | None) -> None:
        if staging_dir:
            load_weight_files(self.state_dict(), Path(staging_dir.name))
        self._engines.restart()
