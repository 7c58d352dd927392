"""Scores batches with a language model: selects heads by the requested keys, and applies the sampler's records."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from rlmods.chat.images import Image, get_image_tokenizer
from rlmods.core.batch import Key
from rlmods.core.token_records import (
    CANDIDATES_KEY,
    EXPERTS_KEY,
    RECORD_KEYS,
    TOP_TOKEN_DTYPE,
    TOP_TOKENS_KEY,
    TokenRecord,
    pad_records,
)
from rlmods.kernels.layer_specs import ModelLayers
from rlmods.models.base import ModelWrapper
from rlmods.models.heads import AttachableHead, Head, compute_token_log_probs, get_head_keys
from rlmods.models.prefix_cache import SharedPrefix
from rlmods.models.probe import probe_model
from rlmods.models.replay_head import NO_TOKEN, ReplayHead
from rlmods.models.runner import ForwardRunner
from rlmods.models.scoring import (
    DEFAULT_HEADS,
    ActionScorer,
    ScoringInputs,
    compute_head_contexts,
)
from rlmods.models.trainable import has_adapter
from rlmods.models.types import TransformersModel
from rlmods.models.vision import ImageEmbedder
from rlmods.utils.errors import InputError
from rlmods.utils.interfaces import check_renamed_members, implements
from rlmods.utils.prefixes import unpad_rows


class LanguageModelWrapper(ModelWrapper):
    """The scoring part of `TransformersWrapper`, which documents the arguments."""

    def __init__(
        self,
        model: TransformersModel,
        tokenizer: PreTrainedTokenizerBase | None,
        *,
        precision: str | None,
        critic: LanguageModelWrapper | None,
        gradient_checkpointing: bool | None,
        offload_activations: bool,
        share_prefixes: bool,
        compile: bool,
    ) -> None:
        if not model.can_generate():
            raise InputError(f"{type(model).__name__} is not a causal or encoder-decoder language model.")
        if has_adapter(model):
            from rlmods.models.template_tokens import use_rowwise_token_layers

            use_rowwise_token_layers(model)
        in_keys = ["tokens", "attention_mask", "action_mask"]
        super().__init__(
            model, tokenizer, in_keys, "log_probs", precision, gradient_checkpointing, compile, offload_activations
        )
        self.optional_keys = ["temperature", "encoder_mask", "images", *RECORD_KEYS]
        self.declare_keys(other_keys=[*self.optional_keys, "values", "top_log_probs", "sample_top_log_probs"])
        self.model_type = "seq2seq" if model.config.is_encoder_decoder else "causal"
        self.critic = critic
        image_tokenizer = get_image_tokenizer(tokenizer)
        self.vision = ImageEmbedder(self.backend, image_tokenizer) if image_tokenizer else None
        self._capabilities = probe_model(model)
        self._select_path(self._capabilities.layers if share_prefixes else ModelLayers())
        self._scorer = ActionScorer(self._capabilities.output_layer_type)
        self.heads: dict[str, Head] = {}
        self.head_modules = nn.ModuleDict()
        for name, head in DEFAULT_HEADS.items():
            self.add_head(name, head)

    @property
    def hidden_size(self) -> int:
        """The input size of the output layer."""
        return self.model.get_output_embeddings().weight.shape[1]

    @property
    def vocabulary_size(self) -> int:
        """The output size of the output layer, which may exceed the tokenizer's size."""
        return self.model.get_output_embeddings().weight.shape[0]

    def add_head(self, name: str, head: Head) -> None:
        """Add a head that writes the key `name`, or its `out_keys`, on request. Its weights are trained too."""
        check_renamed_members(type(head), guide="process_logits", context="compute_context")
        self._scorer.check_head(name, head, self.model)
        if implements(head, AttachableHead):
            head.attach(self)
        self.heads[name] = head
        self.declare_keys(other_keys=get_head_keys(name, head))
        if isinstance(head, nn.Module):  # The suffix avoids a collision with the method `ModuleDict.values`.
            self.head_modules[f"{name}_head"] = head.to(self.model.device)

    def write_outputs(self, batch: TensorDict, keys: Iterable[Key]) -> TensorDict:
        requested_keys = set(keys)
        values_key = self.resolve_key("values")
        if self.critic is not None and values_key in requested_keys:
            requested_keys.remove(values_key)
            batch.set(values_key, self.critic.write_outputs(self._select_shared_keys(batch), ["values"])["values"])
        needs_top_tokens = self.resolve_key("top_log_probs") in requested_keys
        if needs_top_tokens:
            requested_keys.add(self.resolve_key("log_probs"))
        heads = {
            name: head
            for name, head in self.heads.items()
            if not requested_keys.isdisjoint(map(self.resolve_key, get_head_keys(name, head)))
        }
        if not heads:
            return batch
        inputs = self._read_scoring_inputs(batch)
        contexts = compute_head_contexts(heads, partial(self._select_shared_keys, batch))
        has_candidates = heads.get("log_probs") is compute_token_log_probs and self.resolve_key(CANDIDATES_KEY) in batch
        if needs_top_tokens or has_candidates:
            heads["log_probs"] = self._build_replay_head(batch, inputs.to_cpu(), needs_top_tokens)
        outputs = self._scorer.score(self._create_runner(), inputs, heads, contexts, use_tree=self.path == "tree")
        return batch.update({self.resolve_key(name): values for name, values in outputs.items()})

    @torch.no_grad()
    def log_probs(self, batch: TensorDict) -> Tensor:
        return self(self.remap_keys(batch))[self.resolve_key("log_probs")]

    def get_marked_tokens(self, batch: TensorDict) -> Tensor:
        """Return `tokens` with distinct ids for the placeholders of distinct images, so that they share no prefix."""
        tokens = self.read(batch, "tokens").long()
        images = self.read_optional(batch, "images")
        if images is None:
            return tokens
        images_by_row = images.tolist() if hasattr(images, "tolist") else images  # A non-tensor column.
        rows = list(map(self._mark_image_tokens, tokens.cpu().numpy(), images_by_row, strict=True))
        return torch.from_numpy(np.stack(rows)).to(tokens.device)

    @contextmanager
    def use_shared_prefix(self, prefix: SharedPrefix | None) -> Iterator[None]:
        """Make scoring in the block reuse the KV cache of `prefix`. The caller must run `prefix.backward()` later."""
        previous_prefix = self._scorer.shared_prefix
        self._scorer.shared_prefix = prefix
        try:
            with self.critic.use_shared_prefix(prefix) if self.critic else nullcontext():
                yield
        finally:
            self._scorer.shared_prefix = previous_prefix

    def get_output_layer(self) -> Callable[[Tensor], Tensor]:
        """Return the function from `HeadInputs.hidden` to logits."""
        return self._scorer.get_output_layer(self._create_runner())

    def _read_scoring_inputs(self, batch: TensorDict) -> ScoringInputs:
        action_mask = self.read(batch, "action_mask").bool()
        encoder_mask = None
        if self.model_type == "seq2seq":
            encoder_mask = self.read_optional(batch, "encoder_mask")
            if encoder_mask is None:
                encoder_mask = action_mask.cumsum(1) == 0
        _, attention_mask = self._read_tokens(batch, encoder_mask)
        temperature = self.read_optional(batch, "temperature")
        experts = self._read_records(batch, EXPERTS_KEY)
        tokens = self.get_marked_tokens(batch)
        return ScoringInputs(tokens, attention_mask, action_mask, temperature, encoder_mask, experts)

    def _read_records(self, batch: TensorDict, key: str) -> list[TokenRecord | None]:
        column = self.read_optional(batch, key)
        return [None] * len(batch) if column is None else column.tolist()

    def _select_shared_keys(self, batch: TensorDict) -> TensorDict:
        """Return the inputs of a critic or a teacher, which has its own routing."""
        return self.select_standard_keys(batch).exclude(EXPERTS_KEY)

    def _build_replay_head(self, batch: TensorDict, inputs: ScoringInputs, needs_top_tokens: bool) -> ReplayHead:
        """Return the head for the records of `batch`. With `needs_top_tokens`, also write `sample_top_log_probs`."""
        positions = [np.flatnonzero(mask) for mask in unpad_rows(inputs.action_mask, inputs.attention_mask)]
        candidates = pad_records(self._read_records(batch, CANDIDATES_KEY), positions, np.array(NO_TOKEN, np.int32))
        padding = np.array((NO_TOKEN, -np.inf), TOP_TOKEN_DTYPE)
        top_tokens = np.full((len(candidates), 0), padding)
        if needs_top_tokens:
            top_tokens = pad_records(self.read(batch, TOP_TOKENS_KEY).tolist(), positions, padding, min_width=1)
            sample_top_log_probs = torch.zeros(*inputs.tokens.shape, top_tokens.shape[1])
            sample_top_log_probs[inputs.action_mask] = torch.from_numpy(top_tokens["log_prob"].copy())
            device = self.read(batch, "tokens").device
            batch.set(self.resolve_key("sample_top_log_probs"), sample_top_log_probs.to(device))
        actions = inputs.tokens[inputs.action_mask].numpy()
        return ReplayHead.from_tokens(actions, candidates, top_tokens["token"], self.vocabulary_size)

    def _create_runner(self) -> ForwardRunner:
        runner = super()._create_runner()
        runner.vision = self.vision
        return runner

    def _mark_image_tokens(self, tokens: np.ndarray, images: Sequence[Image]) -> np.ndarray:
        if images and not self.vision:
            raise InputError("This wrapper reads no images. It needs a vision-language model and its processor.")
        return self.vision.mark_image_tokens(tokens, images) if self.vision else tokens
