"""Computes per-token outputs, such as log-probs, for the action tokens of a batch.

Shared prefixes run through the model once, and equal predictions run through the heads once.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, TypedDict

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from rlmods.core.token_records import TokenRecord
from rlmods.kernels.attention import AttentionFunction
from rlmods.kernels.recurrence import RecurrenceFunction
from rlmods.kernels.transfer import copy_to_device
from rlmods.models.heads import (
    ContextHead,
    Head,
    HeadInputs,
    HiddenHead,
    LogitsProcessorHead,
    apply_heads,
    apply_heads_in_chunks,
    compute_entropy,
    compute_token_log_probs,
)
from rlmods.models.patches import check_patches_enabled
from rlmods.models.prefix_cache import SharedPrefix, SharedPrefixCache
from rlmods.models.prefix_tree import PrefixTree
from rlmods.models.replay_head import ReplayHead
from rlmods.models.routing_replay import RoutingReplay
from rlmods.models.runner import ForwardRunner, pad_rows
from rlmods.utils.errors import InputError
from rlmods.utils.interfaces import implements
from rlmods.utils.prefixes import unpad_rows

OutputLayerType = Literal["linear", "layer", "postprocessed", "opaque"]
"""What maps hidden states to logits.

- "linear": an `nn.Linear`.
- "layer": another module, such as a layer with an adapter.
- "postprocessed": a module followed by code in the model's `forward`, such as a soft cap.
- "opaque": nothing that can run separately from the model.
"""
DEFAULT_HEADS: Mapping[str, Head] = {"log_probs": compute_token_log_probs, "entropy": compute_entropy}


@dataclass
class ScoringInputs:
    """The entries of a batch that scoring reads. `temperature` and `experts` are [B], and the others [B, T]."""

    tokens: Tensor
    attention_mask: Tensor
    action_mask: Tensor
    temperature: Tensor | None
    encoder_mask: Tensor | None
    experts: Sequence[TokenRecord | None] = ()

    def to_cpu(self) -> ScoringInputs:
        temperature, encoder_mask = (
            None if value is None else value.cpu() for value in (self.temperature, self.encoder_mask)
        )
        masks = self.attention_mask.cpu(), self.action_mask.cpu()
        return ScoringInputs(self.tokens.cpu(), *masks, temperature, encoder_mask, self.experts)


class ModelInputs(TypedDict, total=False):
    """The arguments of a forward pass: a packed row with `attention` and `position_ids`, or padded rows."""

    tokens: Tensor
    attention: AttentionFunction
    recurrence: RecurrenceFunction
    position_ids: Tensor
    attention_mask: Tensor
    routing: Tensor | None


class ActionScorer:
    """Runs a language model on a batch, and applies heads at the positions that predict its action tokens.

    Args:
        output_layer_type: Whether and how the model's output layer can run separately, from `probe_model`.

    Attributes:
        shared_prefix: If set, passes reuse its KV cache, or that of its longest ancestor that starts all their rows.
    """

    def __init__(self, output_layer_type: OutputLayerType) -> None:
        self.output_layer_type = output_layer_type
        self.shared_prefix: SharedPrefix | None = None

    def check_head(self, name: str, head: Head, model: torch.nn.Module) -> None:
        """Raise `InputError` if `head` reads hidden states that `model` does not expose."""
        if not isinstance(head, HiddenHead):
            return
        check_patches_enabled(f"The head {name!r}")
        if self.output_layer_type == "opaque":
            raise InputError(f"{type(model).__name__} gives no hidden states that the head {name!r} could read.")

    def score(
        self,
        runner: ForwardRunner,
        inputs: ScoringInputs,
        heads: Mapping[str, Head],
        contexts: Mapping[str, Tensor],
        use_tree: bool,
    ) -> dict[str, Tensor]:
        """Return each head's [B, T, ...] output, on the device of the tokens, with zeros outside `action_mask`.

        Args:
            runner: Runs the model.
            inputs: The batch.
            heads: The heads to apply, by name.
            contexts: The [B, T, ...] result of `compute_context` for each head that has that method.
            use_tree: Whether to pack the rows into a prefix tree instead of padding them.
        """
        output_device = inputs.tokens.device
        inputs = inputs.to_cpu()
        encoder_inputs = {}
        if inputs.encoder_mask is not None:
            encoder_inputs = runner.encode(unpad_rows(inputs.tokens, inputs.attention_mask & inputs.encoder_mask))
        rows, positions = _prepare_decoder_rows(runner, inputs)
        if any(inputs.experts):
            runner.routing_replay = RoutingReplay(rows, inputs.experts, runner.device)
        prefix_cache = self._find_prefix_cache(runner, rows, positions)
        model_inputs, output_indices = build_model_inputs(runner, rows, use_tree, prefix_cache)
        if replay := runner.routing_replay:
            model_inputs["routing"] = replay.gather_experts(
                dict(enumerate(output_indices)), model_inputs["tokens"].numel()
            )
        forward = runner.compute_logits if self.output_layer_type == "opaque" else runner.compute_hidden_states
        states = forward(**model_inputs, **encoder_inputs)

        # From here on the host does not wait for the device, which is running the forward pass.
        action_indices = np.flatnonzero(inputs.action_mask.numpy())
        state_indices = np.concatenate(
            [indices[row_positions] for indices, row_positions in zip(output_indices, positions, strict=True)]
        )
        temperatures = torch.ones(len(rows)) if inputs.temperature is None else inputs.temperature.float()
        predictions, first_indices, inverse = _deduplicate_predictions(
            state_indices,
            targets=inputs.tokens.numpy().ravel()[action_indices],
            temperatures=temperatures.numpy(),
            row_indices=action_indices // inputs.tokens.shape[1],
            merges=not any(isinstance(head, ReplayHead) for head in heads.values()),
        )
        unique_state_indices, targets, temperature_bits = copy_to_device(predictions, runner.device)
        context_indices = action_indices[first_indices] if len(action_indices) else np.zeros(1, dtype=np.int64)
        head_inputs = HeadInputs(
            states.flatten(0, 1).index_select(0, unique_state_indices),
            targets,
            temperature_bits.int().view(torch.float32),
            self.get_output_layer(runner),
            {
                heads[name]: context.flatten(0, 1)[torch.from_numpy(context_indices)].to(runner.device)
                for name, context in contexts.items()
            },
        )
        sources, destinations = copy_to_device(np.stack([inverse, action_indices]), output_device)

        def scatter_to_batch(values: Tensor) -> Tensor:
            values = values.to(output_device).index_select(0, sources)
            output = values.new_zeros(inputs.tokens.numel(), *values.shape[1:]).index_copy(0, destinations, values)
            return output.unflatten(0, inputs.tokens.shape)

        outputs = self._apply_heads(runner, head_inputs, heads)
        return {key: scatter_to_batch(values) for key, values in outputs.items()}

    def get_output_layer(self, runner: ForwardRunner) -> Callable[[Tensor], Tensor]:
        """Return the function from `HeadInputs.hidden` to logits."""
        if self.output_layer_type == "opaque":  # The model's states are already logits.
            return torch.nn.Identity()
        return runner.compute_logits_from_hidden if self.output_layer_type == "postprocessed" else runner.project

    def _find_prefix_cache(
        self, runner: ForwardRunner, rows: list[np.ndarray], positions: list[np.ndarray]
    ) -> SharedPrefixCache | None:
        if self.shared_prefix is None or runner.checkpointed or self.output_layer_type == "opaque":
            return None
        first_position = min((row_positions[0] for row_positions in positions if len(row_positions)), default=0)
        return self.shared_prefix.find_cache(self, runner, rows, first_position)

    def _apply_heads(self, runner: ForwardRunner, inputs: HeadInputs, heads: Mapping[str, Head]) -> dict[str, Tensor]:
        logit_heads = {name: head for name, head in heads.items() if not isinstance(head, HiddenHead)}
        hidden_heads = {name: head for name, head in heads.items() if name not in logit_heads}
        outputs = apply_heads(hidden_heads, replace(inputs, hidden=inputs.hidden.float())) if hidden_heads else {}
        vocabulary_size = runner.model.config.get_text_config().vocab_size
        if isinstance(replay := logit_heads.get("log_probs"), ReplayHead):
            if self.output_layer_type == "linear" and len(logit_heads) == 1 and not replay.needs_whole_vocabulary:
                tokens = copy_to_device(replay.restrict_vocabulary(), runner.device)
                inputs = replace(inputs, project=runner.restrict_output_layer(tokens))
                vocabulary_size = len(tokens)
            contexts = {**inputs.contexts, replay: copy_to_device(replay.token_table, runner.device)}
            inputs = replace(inputs, contexts=contexts)
        if self.output_layer_type == "linear" and list(logit_heads.values()) == [compute_token_log_probs]:
            log_probs = runner.compute_log_probs(inputs.hidden, inputs.tokens, inputs.temperature)
            return outputs | dict.fromkeys(logit_heads, log_probs)
        return outputs | apply_heads_in_chunks(logit_heads, inputs, vocabulary_size)


def compute_head_contexts(heads: Mapping[str, object], get_batch: Callable[[], TensorDict]) -> dict[str, Tensor]:
    """Return the context of each `ContextHead`. A head may write to its batch, so each calls `get_batch` anew."""
    return {name: head.compute_context(get_batch()) for name, head in heads.items() if implements(head, ContextHead)}


def select_logits_processor_heads(heads: Mapping[str, object]) -> dict[str, LogitsProcessorHead]:
    return {name: head for name, head in heads.items() if implements(head, LogitsProcessorHead)}


def build_model_inputs(
    runner: ForwardRunner, rows: list[np.ndarray], use_tree: bool, prefix_cache: SharedPrefixCache | None = None
) -> tuple[ModelInputs, list[np.ndarray]]:
    """Return the runner's keyword arguments, and for each row the indices of its tokens in the flattened output."""
    if use_tree:
        tree = PrefixTree(rows, runner.device, len(prefix_cache.tokens) if prefix_cache else 0)
        attention = runner.build_tree_attention(tree.segments)
        if prefix_cache:
            attention = prefix_cache.prepend_to(runner, attention)
        packed: ModelInputs = {
            "tokens": tree.tokens[None],
            "attention": attention,
            "position_ids": tree.positions[None],
        }
        if runner.is_recurrent:
            recurrence = runner.build_tree_recurrence(tree.build_branches())
            packed["recurrence"] = prefix_cache.resume(recurrence) if prefix_cache else recurrence
        return packed, tree.paths
    tokens, mask = pad_rows(rows, runner.device)
    # An encoder-decoder's `attention_mask` is its encoder's. Its causal decoder needs none for right padding.
    inputs: ModelInputs = {"tokens": tokens} if runner.has_encoder else {"tokens": tokens, "attention_mask": mask}
    return inputs, list(np.arange(tokens.numel()).reshape(tokens.shape))


def _prepare_decoder_rows(runner: ForwardRunner, inputs: ScoringInputs) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Return each row's tokens before its last action, and the positions in them that predict its actions."""
    decoder_mask = inputs.attention_mask
    start_tokens = np.zeros(0, dtype=np.int64)
    if inputs.encoder_mask is not None:
        decoder_mask = inputs.attention_mask & ~inputs.encoder_mask
        start_tokens = np.array([runner.decoder_start_token_id])
    if (inputs.action_mask & ~decoder_mask).any():
        raise InputError(
            "action_mask selects padding: every action must be inside attention_mask and outside encoder_mask."
        )
    positions = [np.flatnonzero(mask) + len(start_tokens) - 1 for mask in unpad_rows(inputs.action_mask, decoder_mask)]
    if any(len(row_positions) and row_positions[0] < 0 for row_positions in positions):
        raise InputError("action_mask selects a row's first token, which has no context to be predicted from.")
    # A row with no action keeps one token, so that even a batch of such rows has a gradient, of zero.
    rows = [
        np.concatenate([start_tokens, row])[: row_positions.max(initial=0) + 1]
        for row, row_positions in zip(unpad_rows(inputs.tokens, decoder_mask), positions, strict=True)
    ]
    return rows, positions


def _deduplicate_predictions(
    state_indices: np.ndarray, targets: np.ndarray, temperatures: np.ndarray, row_indices: np.ndarray, merges: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Merge the actions that have the same state, target and temperature, as in completions with a common prefix.

    `temperatures` has one entry per row, and the other arrays have one per action. Without `merges`, every
    action is kept, in order: equal actions may have been sampled from different candidates.

    Returns:
        The [3, unique] state indices, targets and temperature bits, then the index and the inverse of `np.unique`.
    """
    if not len(state_indices):  # Not every kernel accepts an empty matrix.
        return np.array([[0], [0], [np.float32(1).view(np.int32)]]), state_indices, state_indices
    unique_temperatures, temperature_indices = np.unique(temperatures, return_inverse=True)
    keys = (state_indices * (targets.max() + 1) + targets) * len(unique_temperatures) + temperature_indices[row_indices]
    _, first_indices, inverse = np.unique(
        keys if merges else np.arange(len(keys)), return_index=True, return_inverse=True
    )
    temperature_bits = temperatures.view(np.int32)[row_indices[first_indices]]
    return np.stack([state_indices[first_indices], targets[first_indices], temperature_bits]), first_indices, inverse
