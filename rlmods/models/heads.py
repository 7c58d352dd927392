"""The head protocols and the built-in heads. A head maps the model's output at action positions to per-token values.

Heads that read logits run on one chunk of positions at a time, so that a batch's logits are never materialized.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Protocol, runtime_checkable

import torch
from tensordict import TensorDict
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from rlmods.utils.interfaces import implements

if TYPE_CHECKING:
    from rlmods.models.base import ModelWrapper

_CPU_CHUNK_LOGITS = 2**23
_ACCELERATOR_CHUNK_LOGITS = 2**27
_MIN_CHUNK_TOKENS = 128


@dataclass
class HeadInputs:
    """A chunk of N action tokens, with the hidden states from which the model predicts them."""

    hidden: Tensor
    """[N, hidden size], float32: the input of the output layer."""
    tokens: Tensor
    """[N]: the action tokens."""
    temperature: Tensor
    """[N]: the sampling temperature of each token's row."""
    project: Callable[[Tensor], Tensor]
    """Maps hidden states to logits."""
    contexts: Mapping[object, Tensor] = field(default_factory=dict)
    """By `ContextHead`, the result of its `compute_context` at these positions, [N, ...]."""

    @cached_property
    def log_probs(self) -> Tensor:
        """[N, vocabulary size], float32: the log-probs at `temperature`. They are computed on first use."""
        return (self.project(self.hidden).float() / self.temperature[:, None]).log_softmax(-1)


Head = Callable[[HeadInputs], Tensor | Mapping[str, Tensor]]
"""Returns [N, ...] for the key that the head is added under. A head may also implement the protocols below."""
LogitsProcessorFunction = Callable[[Tensor, Tensor], Tensor]
"""Maps hidden states, [..., hidden size], and logits, [..., vocabulary size], to the logits to sample from."""


@runtime_checkable
class MultiOutputHead(Protocol):
    """A head that returns a mapping with one tensor for each of its `out_keys`."""

    @property
    def out_keys(self) -> Sequence[str]: ...


@runtime_checkable
class AttachableHead(Protocol):
    """A head that is validated or initialized with the wrapper that it is added to."""

    def attach(self, policy: ModelWrapper, /) -> None: ...


@runtime_checkable
class ContextHead(Protocol):
    """A head that needs per-token inputs from the batch. It receives them in `HeadInputs.contexts`."""

    def compute_context(self, batch: TensorDict, /) -> Tensor:
        """Return [rows, tokens, ...]. The wrapper calls this before the forward pass."""


@runtime_checkable
class LogitsProcessorHead(Protocol):
    """A head that changes the sampling distribution."""

    def process_logits(self, hidden: Tensor, logits: Tensor, /) -> Tensor:
        """Return the logits to sample from, as a `LogitsProcessorFunction`."""


class HiddenHead(nn.Module):
    """The base class of heads that read hidden states but not logits. They get all positions in one chunk."""


def compute_token_log_probs(inputs: HeadInputs) -> Tensor:
    return inputs.log_probs.gather(1, inputs.tokens[:, None])[:, 0]


def compute_entropy(inputs: HeadInputs) -> Tensor:
    log_probs = clamp_log_probs(inputs.log_probs)
    return -(log_probs.exp() * log_probs).sum(-1)


def clamp_log_probs(log_probs: Tensor) -> Tensor:
    """Replace the `-inf` of masked tokens by a finite value, because `0 * -inf` is NaN."""
    return log_probs.clamp(min=-1e30)


def get_head_keys(name: str, head: Head) -> Sequence[str]:
    """Return the batch keys that `head` writes when it is added under `name`."""
    return head.out_keys if implements(head, MultiOutputHead) else [name]


def apply_heads(heads: Mapping[str, Head], inputs: HeadInputs) -> dict[str, Tensor]:
    """Return the outputs of all `heads` by batch key."""
    outputs: dict[str, Tensor] = {}
    for name, head in heads.items():
        output = head(inputs)
        outputs |= output if isinstance(output, Mapping) else {name: output}
    return outputs


def apply_heads_in_chunks(heads: Mapping[str, Head], inputs: HeadInputs, vocabulary_size: int) -> dict[str, Tensor]:
    """Like `apply_heads`, but hold the logits of only one chunk at a time. The backward pass recomputes them."""

    def apply_to_chunk(hidden: Tensor, rows: slice) -> dict[str, Tensor]:
        contexts = {head: context[rows] for head, context in inputs.contexts.items()}
        chunk = HeadInputs(hidden.float(), inputs.tokens[rows], inputs.temperature[rows], inputs.project, contexts)
        return apply_heads(heads, chunk)

    max_logits = _CPU_CHUNK_LOGITS if inputs.hidden.is_cpu else _ACCELERATOR_CHUNK_LOGITS
    chunk_size = max(_MIN_CHUNK_TOKENS, max_logits // vocabulary_size)
    outputs = [
        checkpoint(apply_to_chunk, hidden, slice(index * chunk_size, (index + 1) * chunk_size), use_reentrant=False)
        for index, hidden in enumerate(inputs.hidden.split(chunk_size))
    ]
    return {key: torch.cat([output[key] for output in outputs]) for key in outputs[0]}
