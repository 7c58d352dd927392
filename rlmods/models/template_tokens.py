"""Trains the embedding rows of a chat template's tokens with a LoRA adapter, if the model has not learned them."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from peft.tuners.trainable_tokens import TrainableTokensLayer
from torch import Tensor, nn
from torch.nn.functional import linear

from rlmods.chat.format import get_chat_format
from rlmods.chat.probing import find_template_token_ids
from rlmods.models.patches import install_subclass
from rlmods.models.tokenizer_loading import get_eos_token_ids
from rlmods.models.types import TransformersModel

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

_MIN_TRAINED_NORM_RATIO = 0.1
_MAX_TRAINED_SIMILARITY = 0.99


def find_untrained_token_ids(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Return the template's tokens that `model` has not been trained on.

    If the template's stop token is not one of the model's EOS tokens, the model is a base model, and those are all
    of them. Otherwise they are the tokens whose input or output row still looks as it was initialized.
    """
    if not tokenizer.chat_template or not model.can_generate() or model.config.is_encoder_decoder:
        return []
    chat_format = get_chat_format(tokenizer)
    weights: set[Tensor] = {model.get_input_embeddings().weight, model.get_output_embeddings().weight}
    token_ids = sorted({*find_template_token_ids(chat_format.renderer), *chat_format.stop_token_ids})
    token_ids = [token_id for token_id in token_ids if token_id < min(map(len, weights))]
    model_eos_ids = get_eos_token_ids(model.generation_config, model.config.get_text_config())
    if not token_ids or not model_eos_ids.issuperset(chat_format.stop_token_ids[:1]):
        return token_ids
    is_untrained = torch.stack([_detect_untrained_rows(weight, token_ids) for weight in weights]).any(0).tolist()
    return [token_id for token_id, flag in zip(token_ids, is_untrained, strict=True) if flag]


@torch.no_grad()
def _detect_untrained_rows(weight: Tensor, token_ids: list[int]) -> Tensor:
    """Return a mask over `token_ids`. An unused row decays to zero, resembles other unused rows, or is the mean row."""
    norms = torch.linalg.vector_norm(weight, dim=1).float().clamp(min=1e-30)
    rows = weight[token_ids]
    similarities = (rows @ weight.T).float() / norms / norms[token_ids, None]
    similarities[range(len(token_ids)), token_ids] = torch.cosine_similarity(rows.float(), weight.mean(0).float()[None])
    is_small = norms[token_ids] < _MIN_TRAINED_NORM_RATIO * norms.median()
    return is_small | (similarities.amax(1) > _MAX_TRAINED_SIMILARITY)


def build_trainable_token_indices(model: PreTrainedModel, token_ids: list[int]) -> list[int] | dict[str, list[int]]:
    """Return peft's `trainable_token_indices`. Given a list, peft adapts an output layer only if it is tied."""
    layers = [model.get_input_embeddings(), model.get_output_embeddings()]
    if layers[0].weight is layers[1].weight:
        return token_ids
    return {name: token_ids for name, module in model.named_modules() if module in layers}


class _RowwiseTokensLayer(TrainableTokensLayer):
    """Recomputes only the trainable rows.

    The base class copies the whole matrix and a list of indices in each call, which a CUDA graph cannot capture.
    """

    token_ids: Tensor
    adapter_name: str

    def forward_adapters(self, x: Tensor, active_adapters: Sequence[str], *args: object, **kwargs: object) -> Tensor:
        if self.disable_adapters or self.merged or list(active_adapters) != [self.adapter_name]:
            return super().forward_adapters(x, active_adapters, *args, **kwargs)
        base_layer = self.base_layer
        output = base_layer(x)
        rows = self.trainable_tokens_delta[self.adapter_name]
        if isinstance(base_layer, nn.Linear):
            bias = None if base_layer.bias is None else base_layer.bias[self.token_ids].to(x.dtype)
            return output.index_copy(-1, self.token_ids, linear(x, rows.to(x.dtype), bias).to(output.dtype))
        is_trainable, row_indices = (x[..., None] == self.token_ids).max(-1)
        embeddings = nn.functional.embedding(row_indices, rows).to(output.dtype)
        # Private API: the base class scales embeddings this way, as Gemma does. It can go with this subclass, when
        # peft's layer stops copying the matrix.
        if (scale := self._get_embed_scale()) is not None:
            embeddings = embeddings * scale.to(output.dtype)
        return torch.where(is_trainable[..., None], embeddings, output)


def use_rowwise_token_layers(model: TransformersModel) -> None:
    """Make each of peft's trainable-token layers that has one adapter a `_RowwiseTokensLayer`."""
    for layer in model.modules():
        if type(layer) is TrainableTokensLayer and len(layer.token_indices) == 1:
            ((adapter_name, token_ids),) = layer.token_indices.items()
            device = layer.trainable_tokens_delta[adapter_name].device
            buffers = {"token_ids": torch.tensor(token_ids, device=device)}
            install_subclass(layer, _RowwiseTokensLayer, {"adapter_name": adapter_name}, buffers)
