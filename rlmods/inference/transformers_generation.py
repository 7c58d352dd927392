"""Generation through transformers' own `generate`, for options that the engine lacks, such as beam search."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from transformers import LogitsProcessorList

from rlmods.models.heads import LogitsProcessorFunction
from rlmods.models.patches import record_inputs
from rlmods.models.runner import ForwardRunner
from rlmods.models.types import TransformersModel

if TYPE_CHECKING:
    from transformers.generation.utils import GenerateOutput


@torch.no_grad()
def generate_with_transformers(
    model: TransformersModel,
    create_runner: Callable[[], ForwardRunner],
    logits_processor: LogitsProcessorFunction | None,
    options: Mapping[str, object],
) -> GenerateOutput | Tensor:
    """Return `model.generate(**options)`, with `logits_processor` applied before any other one."""
    # Transformers alone cannot run a model whose frozen and trainable layers differ in dtype.
    has_mixed_dtypes = len({weight.dtype for weight in model.parameters()}) > 1
    generate = partial(create_runner().run, model.generate) if has_mixed_dtypes else model.generate
    if logits_processor is None:
        return generate(**options)
    with record_inputs(model.get_output_embeddings()) as hidden_states:

        def apply_logits_processor(input_ids: Tensor, logits: Tensor) -> Tensor:
            return logits_processor(hidden_states.pop()[:, -1].float(), logits)

        processors = options.get("logits_processor", ())
        if not isinstance(processors, Iterable):
            raise TypeError(f"logits_processor must be a list of processors, not {processors!r}.")
        return generate(**{**options, "logits_processor": LogitsProcessorList([apply_logits_processor, *processors])})
