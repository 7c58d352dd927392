"""Runs a transformers model's forward pass with the attention function, weights and kernels of a `Backend`."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from types import MethodType
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers.modeling_outputs import BaseModelOutput
from transformers.utils import ModelOutput

from rlmods.distributed.sequence_parallel import SequenceParallel
from rlmods.kernels.attention import AttentionFunction
from rlmods.kernels.grouped_matmul import GroupedMatmul, grouped_matmul
from rlmods.kernels.recurrence import RecurrenceFunction
from rlmods.kernels.selection import Kernels
from rlmods.kernels.tree_attention import Segment
from rlmods.kernels.tree_recurrence import Branch, TreeRecurrence
from rlmods.models.attention import POSITION_OFFSETS_ARGUMENT
from rlmods.models.backend import Backend
from rlmods.models.compilation import CompiledLayers
from rlmods.models.experts import build_expert_forwards
from rlmods.models.fingerprint import compute_fingerprint
from rlmods.models.heads import LogitsProcessorFunction
from rlmods.models.linear_layers import (
    GradientBufferGetter,
    build_sampling_forwards,
    build_training_forwards,
    get_no_gradient_buffer,
)
from rlmods.models.patches import ModelPatches, are_patches_enabled, record_inputs, transform_input
from rlmods.models.recurrence import RECURRENCE_ARGUMENT, has_recurrent_layers
from rlmods.models.routing_replay import RoutingReplay, build_router_forwards
from rlmods.models.trainable import unwrap_peft_model
from rlmods.models.types import TransformersModel
from rlmods.utils.errors import InputError

if TYPE_CHECKING:
    from rlmods.models.vision import ImageEmbedder


class ForwardRunner:
    """Runs a model for one forward and backward pass, or for the decode steps between two weight updates.

    Dropout is off. `for_training` and `for_sampling` use a backend's compute weights, kernels and compiled layers.
    A runner that is constructed directly uses the model's parameters and the reference kernels, in eager mode.

    Args:
        model: A language model or a classifier.
        dtype: The compute dtype.
    """

    def __init__(self, model: TransformersModel, dtype: torch.dtype) -> None:
        self.model = model.eval()
        self.dtype = dtype
        self.device: torch.device = model.device
        can_generate = model.can_generate()
        self.output_layer: Any = model.get_output_embeddings() if can_generate else getattr(model, "score", None)
        """The language-model head, or a decoder-only classifier's `score` layer. Other classifiers have none."""
        self.has_encoder: bool = can_generate and model.config.is_encoder_decoder
        self.is_recurrent = has_recurrent_layers(model.config.get_text_config())
        """Whether a pass with an attention function also needs a `RecurrenceFunction`."""
        self.kernels = Kernels()
        self.checkpointed = False
        self.offloads_activations = False
        self.get_gradient_buffer: GradientBufferGetter = get_no_gradient_buffer
        self.vision: ImageEmbedder | None = None
        self.sequence_parallel: SequenceParallel | None = None
        self.routing_replay: RoutingReplay | None = None
        self._patches = ModelPatches(model, dtype)
        self._backend: Backend | None = None
        self._compiled_layers: CompiledLayers | None = None
        self._logits_processor: LogitsProcessorFunction | None = None

    @classmethod
    def for_training(
        cls,
        backend: Backend,
        checkpointed: bool = False,
        get_gradient_buffer: GradientBufferGetter = get_no_gradient_buffer,
    ) -> ForwardRunner:
        """Create a runner on the compute weights as of their last refresh. Gradients flow to the master weights."""
        runner = cls._from_backend(backend)
        runner.checkpointed = checkpointed
        runner.get_gradient_buffer = get_gradient_buffer
        forwards = build_training_forwards(backend.model, backend.dtype, checkpointed, get_gradient_buffer)
        if backend.layers.has_experts:
            forwards |= build_expert_forwards(backend.model, grouped_matmul, dense_only=True)
        runner._patches.set_replacements(forwards, backend.weights.bind(get_gradient_buffer))
        return runner

    @classmethod
    def for_sampling(cls, backend: Backend, logits_processor: LogitsProcessorFunction | None) -> ForwardRunner:
        """Refresh the compute weights, and create a runner that is valid until the next weight update."""
        backend.weights.refresh()
        runner = cls._from_backend(backend)
        runner._logits_processor = logits_processor
        forwards = build_sampling_forwards(backend.model, backend.dtype)
        if backend.layers.has_experts:
            forwards |= build_expert_forwards(backend.model, runner.kernels.grouped_matmul)
        runner._patches.set_replacements(forwards, backend.weights.bind())
        return runner

    @classmethod
    def for_probing_experts(cls, model: TransformersModel, matmul: GroupedMatmul) -> ForwardRunner:
        """Create a float32 runner whose only replacements are the mixtures of experts, on `matmul`."""
        runner = cls(model, torch.float32)
        runner._patches.set_replacements(build_expert_forwards(model, matmul), {})
        return runner

    @classmethod
    def _from_backend(cls, backend: Backend) -> ForwardRunner:
        runner = cls(backend.model, backend.dtype)
        backend.device = runner.device
        runner.kernels = backend.kernels
        runner._backend = backend
        runner._compiled_layers = backend.compiled_layers
        return runner

    @property
    def decoder_start_token_id(self) -> int:
        token_id = self.model.generation_config.decoder_start_token_id
        return self.model.config.decoder_start_token_id if token_id is None else token_id

    def __call__(self, tokens: Tensor, attention: AttentionFunction | None = None, **inputs: Any) -> ModelOutput:
        """Return the model's output.

        With `attention`, `tokens` is one packed row. `position_ids` are then required, and `recurrence` if the model
        `is_recurrent`. `routing` replaces the selection of experts.
        """
        routing: Tensor | None = inputs.pop("routing", None)
        recurrence: RecurrenceFunction | None = inputs.pop("recurrence", None)
        if recurrence:
            inputs[RECURRENCE_ARGUMENT] = recurrence
        if attention and self.sequence_parallel:
            attention = self.sequence_parallel.wrap_attention(attention, tokens.shape[1])
            tokens = self.sequence_parallel.shard_sequence(tokens)
            inputs["position_ids"] = self.sequence_parallel.shard_sequence(inputs["position_ids"])
            if routing is not None:
                indices = torch.arange(len(routing), device=routing.device)
                routing = routing[self.sequence_parallel.shard_sequence(indices[None])[0]]
        if attention:  # Without a mask, transformers would split the row wherever `position_ids` are not consecutive.
            inputs["attention_mask"] = torch.ones_like(tokens, dtype=torch.bool)
        if attention and self._patches.position_forwards:
            indices = torch.arange(tokens.shape[1], device=tokens.device)
            inputs[POSITION_OFFSETS_ARGUMENT] = inputs["position_ids"] - indices
        if self._backend and torch.is_grad_enabled():
            self._backend.trained_token_count += tokens.numel()
        with (
            self.vision.embed_images(tokens) if self.vision else nullcontext(tokens) as input_ids,
            self._enter_forward(attention, routing),
        ):
            return self._call_model(input_ids, **inputs)

    def run[Result](self, method: Callable[..., Result], **inputs: object) -> Result:
        """Call another of the model's methods, such as `generate`, with this runner's weights and kernels."""
        with self._enter_forward(None):
            return method(**inputs)

    def build_tree_attention(self, segments: Sequence[Segment]) -> AttentionFunction:
        return self.kernels.tree_attention(segments, self.device, self.checkpointed)

    def build_tree_recurrence(self, branches: Sequence[Branch], saved_tokens: Sequence[int] = ()) -> TreeRecurrence:
        return TreeRecurrence(branches, self.device, self.checkpointed, saved_tokens)

    def encode(self, rows: Sequence[np.ndarray]) -> dict[str, Any]:
        """Run the encoder once per distinct prompt in `rows`, and return the decoder's keyword arguments."""
        if not all(map(len, rows)):
            raise InputError("The encoder needs at least one token in each row, before the first action.")
        distinct_rows = {row.tobytes(): row for row in rows}
        index_by_content = {content: index for index, content in enumerate(distinct_rows)}
        row_indices = [index_by_content[row.tobytes()] for row in rows]
        tokens, attention_mask = pad_rows(list(distinct_rows.values()), self.device)
        output = self.run(self.model.get_encoder(), input_ids=tokens, attention_mask=attention_mask)
        return build_encoder_inputs(output.last_hidden_state, attention_mask, row_indices)

    def predict(self, tokens: Tensor, attention: AttentionFunction | None = None, **inputs: object) -> ModelOutput:
        """Return the model's output, whose `logits` are those to sample from: after any logits processor."""
        if self._logits_processor is None:
            return self(tokens, attention, **inputs)
        with record_inputs(self.output_layer) as hidden_states:
            output = self(tokens, attention, **inputs)
        output.logits = self._logits_processor(hidden_states[0].float(), output.logits)
        return output

    def limit_logits(self, position_count: int) -> AbstractContextManager[object]:
        """Within the block, the output layer computes logits only for the first `position_count` positions."""
        return transform_input(self.output_layer, lambda hidden: hidden[:, :position_count])

    def compute_hidden_states(
        self, tokens: Tensor, attention: AttentionFunction | None = None, **inputs: object
    ) -> Tensor:
        """Return the input of the output layer, [rows, tokens, hidden size], without running that layer."""
        if not are_patches_enabled():  # Only for classifiers: a language model's output layer is then "opaque".
            return self(tokens, attention, output_hidden_states=True, **inputs).hidden_states[-1]
        hidden_states = []

        def record_hidden_states(hidden: Tensor) -> Tensor:
            hidden_states.append(hidden)
            return hidden[..., :1]

        with (
            self._patches.replace_forward(self.output_layer, record_hidden_states),
            self._patches.record_base_model(unwrap_peft_model(self.model)),
        ):
            self(tokens, attention, **inputs)
        return self._gather_sequence(hidden_states[0], tokens)

    def compute_logits(self, tokens: Tensor, attention: AttentionFunction | None = None, **inputs: object) -> Tensor:
        """Return the logits of all positions, [rows, tokens, outputs]."""
        return self._gather_sequence(self(tokens, attention, **inputs).logits, tokens)

    def project(self, hidden: Tensor) -> Tensor:
        """Apply only the output layer to `hidden`, [..., hidden size]."""
        with self.autocast():
            return self._patches.call_module(self.output_layer, hidden)

    def compute_log_probs(self, hidden: Tensor, tokens: Tensor, temperature: Tensor) -> Tensor:
        """Return the log-probs of `tokens`, [N], by the fused kernel. The output layer must be an `nn.Linear`."""
        weight, bias = self._get_output_weights()
        get_weight_grad = partial(self.get_gradient_buffer, self.output_layer.weight)
        return self.kernels.output_head(hidden.to(self.dtype), weight, bias, tokens, temperature, get_weight_grad)

    def restrict_output_layer(self, tokens: Tensor) -> Callable[[Tensor], Tensor]:
        """Return the function from hidden states to the logits of `tokens`. The output layer must be an `nn.Linear`."""
        weight, bias = self._get_output_weights()
        weight = weight.index_select(0, tokens).to(self.dtype)
        bias = None if bias is None else bias.index_select(0, tokens).to(self.dtype)
        return lambda hidden: nn.functional.linear(hidden.to(self.dtype), weight, bias)

    def compute_logits_from_hidden(self, hidden: Tensor) -> Tensor:
        """Apply the output layer and the model's postprocessing, such as a soft cap, to `hidden`, [N, hidden size].

        The postprocessing is inline in the model's `forward`. So the model runs on one dummy token, with an output
        layer that returns the projection of `hidden`. After `compute_hidden_states` that run skips the transformer
        layers, which is required if they are sharded, because all ranks would have to run them together.
        """
        projected = self.project(hidden[None])
        with (
            self._patches.replace_forward(self.output_layer, lambda _: projected),
            self.autocast(),
            self._patches.apply(),
            self._patches.skip_base_model(),
        ):
            return self._call_model(torch.zeros(1, 1, dtype=torch.int64, device=self.device)).logits[0]

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32)

    @contextmanager
    def enter_inference(self) -> Iterator[None]:
        """Disable gradients, and acquire the model's lock, which must be acquired before `COMPILE_LOCK`."""
        # Inference mode is faster in eager mode, but its tensors would not share a compiled graph with scoring.
        is_inference_mode = self.device.type == "cpu" and not self._compiled_layers
        with self._patches.get_lock(), torch.inference_mode(is_inference_mode), torch.no_grad():
            yield

    def get_graph_key(self) -> Hashable:
        """Return a value that changes whenever a CUDA graph that captured this model is no longer valid."""
        guide_owner = self._logits_processor.__self__ if isinstance(self._logits_processor, MethodType) else None
        fingerprint = compute_fingerprint([self.model, guide_owner], self._patches.weights.values())
        return *fingerprint, self._logits_processor is None, self._compiled_layers is None

    def _call_model(self, tokens: Tensor, **inputs: object) -> ModelOutput:
        """Call the model. An encoder-decoder without `encoder_outputs` gets `tokens` as both of its inputs."""
        arguments = {"use_cache": False, "return_dict": True, **inputs}
        if self.has_encoder:
            arguments["decoder_input_ids"] = tokens
        if "encoder_outputs" not in inputs:
            arguments["input_ids"] = tokens
        return self.model(**arguments)

    def _get_output_weights(self) -> tuple[Tensor, Tensor | None]:
        layer = self.output_layer
        weights = self._patches.weights
        return weights.get((layer, "weight"), layer.weight), weights.get((layer, "bias"), layer.bias)

    def _gather_sequence(self, states: Tensor, tokens: Tensor) -> Tensor:
        """Under sequence parallelism, concatenate the `states` of all ranks to the length of `tokens`."""
        return self.sequence_parallel.gather_sequence(states, tokens.shape[1]) if self.sequence_parallel else states

    @contextmanager
    def _enter_forward(self, attention: AttentionFunction | None, routing: Tensor | None = None) -> Iterator[None]:
        with self.autocast(), self._patches.apply(attention):
            router_forwards = {} if routing is None else build_router_forwards(self.model, routing)
            # A recurrence has no traceable backward pass, and replayed routing is not an input of a compiled layer.
            is_eager = router_forwards or (self.is_recurrent and torch.is_grad_enabled())
            layers = None if is_eager else self._compiled_layers
            compiled_forwards = layers.get_forwards(attention) if layers and attention else {}
            with self._patches.patch_layers(
                compiled_forwards, attention, self.checkpointed, self.offloads_activations, router_forwards
            ):
                yield


def pad_rows(rows: Sequence[np.ndarray], device: torch.device) -> tuple[Tensor, Tensor]:
    """Return `rows` padded on the right, [rows, max length], and their attention mask."""
    tokens = pad_sequence([torch.from_numpy(row) for row in rows], batch_first=True)
    attention_mask = torch.arange(tokens.shape[1]) < torch.tensor([len(row) for row in rows])[:, None]
    return tokens.to(device), attention_mask.long().to(device)


def build_encoder_inputs(states: Tensor, attention_mask: Tensor, row_indices: list[int]) -> dict[str, Any]:
    """Return the keyword arguments that give a decoder these rows of the encoder's output `states`."""
    return {
        "encoder_outputs": BaseModelOutput(last_hidden_state=states[row_indices]),
        "attention_mask": attention_mask[row_indices],
    }
