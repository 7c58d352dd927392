"""The sizes of a run's models, from copies on the meta device that are built from their configs."""

import math
import re
from collections import Counter
from copy import deepcopy
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from rlmods.config.schema import Config
from rlmods.kernels.quantized_matmul import count_quantized_bytes
from rlmods.learners.optimizers import find_layer_matrices
from rlmods.models.base import ModelWrapper
from rlmods.models.cost import TokenCost
from rlmods.models.experts import get_projection_names, has_transposed_weights, is_experts_module
from rlmods.models.loading import build_empty_model
from rlmods.models.model_configs import get_context_length, load_base_quantization, load_config
from rlmods.models.patches import get_parameter_table
from rlmods.models.quantization import convert_bitsandbytes_layers, get_bitsandbytes_method
from rlmods.models.quantized_experts import find_quantizable_experts
from rlmods.models.quantized_layers import find_quantizable_layers, find_quantized_layers
from rlmods.models.quantized_weights import QuantizedWeight
from rlmods.models.source_checkpoint import is_multimodal
from rlmods.models.trainable import has_adapter, unwrap_peft_model
from rlmods.models.types import TransformersModel
from rlmods.training.model_builder import ModelSource, is_name_or_path, select_trainable_weights, unwrap_model

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_STATE_SHAPE_ATTRIBUTES = (
    ("num_v_heads", "head_k_dim", "head_v_dim"),  # Gated DeltaNet
    ("num_heads", "head_dim", "ssm_state_size"),  # Mamba-2
    ("intermediate_size", "ssm_state_size"),  # Mamba
    ("num_heads", "head_dim", "head_dim"),  # Kimi Delta Attention
)
"""Of a layer with a scan. The names of config fields differ by family, but these do not."""


@dataclass(frozen=True)
class ModelShape:
    """The sizes that determine a model's memory. Counts are numbers of weights."""

    frozen_count: int
    """Includes the weights of `quantizable_shapes`."""
    trainable_count: int
    updated_count: int
    """The trainable weights that get a gradient from text, and therefore optimizer state."""
    updated_matrix_count: int
    """Those of `updated_count` that `adamw_8bit` and `muon` update."""
    embedding_count: int
    """Of the input embeddings and the output layer."""
    trainable_embedding_count: int
    quantizable_shapes: Counter[tuple[int, int]]
    """The number of matrices of each shape, [outputs, inputs]. The experts of a layer share their matrices."""
    linear_count: int
    """The weights of all linear layers, without adapters and fused experts."""
    quantizable_linear_count: int
    stored_quantization: str | None
    has_adapter: bool
    targets_without_experts: tuple[str, ...]
    """For a mixture of experts, the names of the linear layers of attention. It is empty for any other model."""
    cost: TokenCost
    kv_values_per_token: int
    state_bytes_per_sequence: int
    """The float32 states of recurrent layers."""
    has_linear_memory: bool
    """Whether attention saves no scores."""
    context_length: int | None

    @property
    def quantizable_count(self) -> int:
        return sum(rows * columns * count for (rows, columns), count in self.quantizable_shapes.items())

    def count_frozen_bytes(self, itemsize: int, quantization: str | None) -> int:
        """Return the size of the frozen weights. `itemsize` is that of the unquantized ones."""
        if not (method := quantization or self.stored_quantization):
            return itemsize * self.frozen_count
        sizes = [count * count_quantized_bytes(*shape, method) for shape, count in self.quantizable_shapes.items()]
        return itemsize * (self.frozen_count - self.quantizable_count) + sum(sizes)


def measure_model(source: ModelSource, config: Config | None, is_classifier: bool = False) -> ModelShape:
    """Return the shape of `source` as a run with `config` trains it, or frozen if `config` is None.

    No weights are loaded or copied, and no random generator advances.
    """
    if is_name_or_path(source):
        model = build_empty_model(source, is_classifier)
        checkpoint_method = get_bitsandbytes_method(load_config(source))
        stored_quantization = checkpoint_method or load_base_quantization(source)
        has_dense_experts = bool(checkpoint_method)
    else:
        model = unwrap_model(source)
        convert_bitsandbytes_layers(model)
        stored_quantization = next((layer.matrix.method for layer in find_quantized_layers(model)), None)
        has_dense_experts = bool(stored_quantization)
    if config and (config.lora.rank or config.trainable_layers) and not isinstance(source, ModelWrapper):
        model = model if is_name_or_path(source) else _copy_to_meta_device(model)
        with torch.random.fork_rng(devices=[]), torch.device("meta"):
            model = select_trainable_weights(model, config)
    return _describe_model(model, stored_quantization, has_dense_experts, is_frozen=config is None)


def _copy_to_meta_device(model: TransformersModel) -> TransformersModel:
    copies = {id(buffer): buffer.to("meta") for buffer in model.buffers()}
    copies |= {id(weight): nn.Parameter(weight.data.to("meta"), weight.requires_grad) for weight in model.parameters()}
    return deepcopy(model, copies)


def _describe_model(
    model: TransformersModel, stored_quantization: str | None, has_dense_experts: bool, is_frozen: bool
) -> ModelShape:
    """With `has_dense_experts`, the model is already quantized, and experts that are not stay as they are."""
    config = model.config.get_text_config()
    trainable = set() if is_frozen else {weight for weight in model.parameters() if weight.requires_grad}
    updated = trainable
    if is_multimodal(model.config):
        updated = trainable & set(unwrap_peft_model(model).get_decoder().parameters())
    dense_layers = [layer for layer in find_quantizable_layers(model) if layer.weight not in trainable]
    quantized = find_quantized_layers(model)
    shapes = [_get_matrix_shape(layer) for layer in dense_layers] + [layer.matrix[3:5] for layer in quantized]
    expert_shapes = [] if has_dense_experts else _list_expert_shapes(model, trainable)
    linear_sizes = {
        layer: math.prod(layer.dense_shape if isinstance(layer, QuantizedWeight) else layer.weight.shape)
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear | Conv1D) and "lora_" not in name
    }
    frozen = {weight for weight in model.parameters() if weight.is_floating_point()} - trainable
    embedding_layers = filter(None, [model.get_input_embeddings(), model.get_output_embeddings()])
    embeddings = {weight for layer in embedding_layers for weight in layer.parameters()}
    layer_types = _get_layer_types(config)
    return ModelShape(
        frozen_count=_count_weights(frozen) + sum(math.prod(layer.dense_shape) for layer in quantized),
        trainable_count=_count_weights(trainable),
        updated_count=_count_weights(updated),
        updated_matrix_count=_count_weights(updated & find_layer_matrices(model)),
        embedding_count=_count_weights(embeddings),
        trainable_embedding_count=_count_weights(embeddings & trainable),
        quantizable_shapes=Counter(shapes + expert_shapes),
        linear_count=sum(linear_sizes.values()),
        quantizable_linear_count=sum(linear_sizes.get(layer, 0) for layer in (*dense_layers, *quantized)),
        stored_quantization=stored_quantization,
        has_adapter=has_adapter(model),
        targets_without_experts=_list_attention_layers(model) if any(map(is_experts_module, model.modules())) else (),
        cost=TokenCost.calculate(model),
        kv_values_per_token=_count_kv_values(config, layer_types),
        state_bytes_per_sequence=_count_state_bytes(model),
        has_linear_memory=not (model.config.is_encoder_decoder or getattr(config, "attn_logit_softcapping", None)),
        context_length=get_context_length(model.config),
    )


def _get_matrix_shape(layer: nn.Linear | Conv1D) -> tuple[int, int]:
    """Return the numbers of outputs and inputs."""
    return (layer.nf, layer.nx) if isinstance(layer, Conv1D) else (layer.out_features, layer.in_features)


def _list_expert_shapes(model: TransformersModel, trainable: set[nn.Parameter]) -> list[tuple[int, int]]:
    """Return the shape of the `QuantizedMatrix` of each frozen projection of experts."""
    shapes = []
    for experts in find_quantizable_experts(model):
        for weight in {getattr(experts, name) for name in get_projection_names(experts)} - trainable:
            expert_count, output_count, input_count = (weight.mT if has_transposed_weights(experts) else weight).shape
            shapes.append((expert_count * output_count, input_count))
    return shapes


def _list_attention_layers(model: TransformersModel) -> tuple[str, ...]:
    layers = [name for name, layer in model.named_modules() if isinstance(layer, nn.Linear)]
    matches = [re.search(r"\.(?:self_attn|linear_attn|attention)\.(\w+)(?:\.base_layer)?$", name) for name in layers]
    return tuple(dict.fromkeys(match[1] for match in matches if match))


def _count_weights(weights: set[nn.Parameter]) -> int:
    return sum(weight.numel() for weight in weights)


def _get_layer_types(config: PreTrainedConfig) -> list[str]:
    layer_types = getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None)
    return layer_types or ["attention"] * getattr(config, "num_hidden_layers", 0)


def _count_kv_values(config: PreTrainedConfig, layer_types: list[str]) -> int:
    """The last `num_kv_shared_layers` read the keys of other layers. Head sizes may differ by layer, as in Gemma 4."""
    owner_types = layer_types[: len(layer_types) - getattr(config, "num_kv_shared_layers", 0)]
    return sum(
        _count_layer_kv_values(config.per_layer_config[index] if config.is_heterogeneous else config)
        for index, name in enumerate(owner_types)
        if ("attention" in name and "linear" not in name) or name.startswith("hybrid")
    )


def _count_layer_kv_values(config: PreTrainedConfig) -> int:
    if not (head_count := getattr(config, "num_attention_heads", 0)):
        return 0
    key_dim = getattr(config, "qk_head_dim", 0) or getattr(config, "head_dim", 0) or config.hidden_size // head_count
    value_dim = getattr(config, "v_head_dim", 0) or key_dim
    return (getattr(config, "num_key_value_heads", 0) or head_count) * (key_dim + value_dim)


def _count_state_bytes(model: TransformersModel) -> int:
    """Return the size of one sequence's states in all scans and short convolutions."""
    decoder = unwrap_peft_model(model).get_decoder() if is_multimodal(model.config) else model
    value_count = 0
    for module in decoder.modules():
        if isinstance(module, nn.Conv1d) and module.groups == module.in_channels:
            value_count += module.in_channels * (module.kernel_size[0] - 1)
        elif "A_log" in get_parameter_table(module):
            attributes = vars(module)
            names = next((names for names in _STATE_SHAPE_ATTRIBUTES if attributes.keys() >= {*names}), None)
            value_count += math.prod(attributes[name] for name in names) if names else 0
    return 4 * value_count
