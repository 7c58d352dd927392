"""Loading and wrapping of a run's models."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self, TypeGuard

import torch

from rlmods.chat.images import extract_tokenizer, get_image_tokenizer
from rlmods.config.options import Options
from rlmods.config.schema import Config
from rlmods.config.validation import check_default
from rlmods.inference.wrapper import TransformersWrapper
from rlmods.models.base import ModelWrapper
from rlmods.models.classifier import ClassifierWrapper
from rlmods.models.device_defaults import get_default_device, get_load_dtype
from rlmods.models.external_kernels import use_kernels
from rlmods.models.head_files import load_heads
from rlmods.models.loading import load_classifier, load_model
from rlmods.models.model_configs import read_task_type
from rlmods.models.quantization import convert_bitsandbytes_layers
from rlmods.models.quantized_layers import quantize_layers
from rlmods.models.teacher import TeacherKL, check_same_vocabulary
from rlmods.models.tokenizer_loading import load_tokenizer
from rlmods.models.trainable import add_lora, freeze_lower_layers, has_adapter
from rlmods.models.value_heads import ValueHead
from rlmods.recipes.recipe import HeadFactory, Recipe
from rlmods.training.chat_options import apply_chat_options
from rlmods.utils.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

type ModelSource = str | os.PathLike[str] | PreTrainedModel | ModelWrapper
"""A Hub name, a model directory, a loaded model or a wrapper."""


@dataclass(frozen=True)
class ModelSources:
    """The models of a run as the user passed them. The config stores only their names."""

    policy: ModelSource
    tokenizer: PreTrainedTokenizerBase | None = None
    reference: ModelSource | None = None
    teacher: ModelSource | None = None
    critic: ModelSource | None = None

    @classmethod
    def from_options(cls, options: Options, tokenizer: PreTrainedTokenizerBase | None = None) -> Self:
        return cls(options["model"], tokenizer, options.get("reference"), options.get("teacher"), options.get("critic"))


def build_models(
    models: ModelSources, config: Config, recipe: Recipe
) -> tuple[ModelWrapper, TransformersWrapper | None]:
    """Return the policy with the heads that `recipe` needs, and the model for `ref_log_probs` if it is separate."""
    for source in (models.policy, models.reference, models.teacher, models.critic):
        if is_name_or_path(source):
            read_task_type(source)  # Reject a wrong name before any weights load.
    policy = _build_policy(models, config, recipe)
    if not isinstance(policy, TransformersWrapper):
        use_kernels(policy, config.kernels)
        return policy, None

    _add_heads(policy, recipe.heads, models.policy)
    _add_critic(policy, models, config, recipe)
    if policy.guide and not recipe.form:
        raise InputError("The ILQL heads of this wrapper guide its sampling, so an online recipe cannot train it.")
    use_kernels(policy, config.kernels)

    role, source = ("teacher", models.teacher) if config.teacher else ("reference", models.reference)
    frozen_model = None if source is None else _build_frozen_model(source, policy, role)
    if frozen_model and recipe.reads_key("teacher_kl"):
        policy.add_head("teacher_kl", TeacherKL(frozen_model))
        return policy, None
    return policy, frozen_model


def build_sampler(models: ModelSources, config: Config, heads: Mapping[str, HeadFactory] | None) -> TransformersWrapper:
    """Build a frozen copy of the policy for sampling. If `heads` is None, it has the heads saved with the model."""
    if isinstance(models.policy, TransformersWrapper):
        return models.policy
    sampler = _build_language_model(models.policy, models.tokenizer, config, is_sampler=True)
    if heads is None:
        for name, head in load_heads(str(models.policy)).items():
            sampler.add_head(name, head)
    else:
        _add_heads(sampler, heads, models.policy)
    return sampler


def prepare_tokenizer(
    source: ModelSource, tokenizer: PreTrainedTokenizerBase | None, config: Config
) -> PreTrainedTokenizerBase:
    """Return `tokenizer`, or else that of `source`, with the image and chat options applied."""
    tokenizer = extract_tokenizer(tokenizer or _load_model_tokenizer(source))
    if image_tokenizer := get_image_tokenizer(tokenizer):
        image_tokenizer.set_longest_edge(config.image_size)
    else:
        check_default(config, "image_size", "the model takes no images")
    apply_chat_options(tokenizer, config)
    return tokenizer


def resolve_device(name: str | None) -> torch.device:
    """Return the device `name` with its index, or the default device. Raise `InputError` if it is unavailable."""
    try:
        return torch.empty(0, device=name or get_default_device()).device
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"Cannot use the device {name!r}: {error}") from error


def is_name_or_path(source: object) -> TypeGuard[str]:
    return isinstance(source, str | os.PathLike)


def unwrap_model(source: ModelSource) -> PreTrainedModel:
    """Return the transformers or peft model of a source that is not a name or a path."""
    return source.model if isinstance(source, ModelWrapper) else source


def _build_policy(models: ModelSources, config: Config, recipe: Recipe) -> ModelWrapper:
    is_classifier = recipe.reads_key("scores")
    if not isinstance(models.policy, ModelWrapper):
        if is_classifier:
            return _build_classifier(models.policy, models.tokenizer, config, per_step=recipe.reads_key("step_labels"))
        return _build_language_model(models.policy, models.tokenizer, config)
    if models.tokenizer not in (None, models.policy.tokenizer):
        raise InputError("tokenizer would have no effect, since the model is already wrapped with its own.")
    if not isinstance(models.policy, ClassifierWrapper if is_classifier else TransformersWrapper):
        raise InputError(f"{config.recipe} cannot train a {type(models.policy).__name__}.")
    return models.policy


def _add_critic(policy: TransformersWrapper, models: ModelSources, config: Config, recipe: Recipe) -> None:
    """Attach the separate critic, if any. Add a value head to it, or to the policy, if `recipe` needs one."""
    critic = models.critic
    if critic is not None:
        if not isinstance(critic, TransformersWrapper):
            critic = _build_language_model(critic, _get_fallback_tokenizer(critic, policy), config, body_only=True)
        check_same_vocabulary(policy, critic, "critic")
        policy.critic = critic
    if recipe.reads_key("values") and not recipe.reads_key("q_values"):
        source = models.policy if models.critic is None else models.critic
        _add_heads(policy.critic or policy, {"values": lambda wrapper: ValueHead(wrapper.hidden_size)}, source)


def _add_heads(wrapper: TransformersWrapper, factories: Mapping[str, HeadFactory], source: ModelSource) -> None:
    """Add the missing heads. A head has this run's settings, and the weights that were saved with `source`, if any."""
    saved_heads = load_heads(source) if factories and is_name_or_path(source) else {}
    for name, build_head in factories.items():
        if name in wrapper.heads:
            continue
        head = build_head(wrapper)
        wrapper.add_head(name, head)
        if name in saved_heads:
            head.load_state_dict(saved_heads[name].state_dict())


def _build_language_model(
    source: ModelSource,
    tokenizer: PreTrainedTokenizerBase | None,
    config: Config,
    body_only: bool = False,
    is_sampler: bool = False,
) -> TransformersWrapper:
    tokenizer = prepare_tokenizer(source, tokenizer, config)
    model = source
    if is_name_or_path(source):
        model = load_model(os.fspath(source), body_only=body_only, **_get_load_options(config))
    trains_template_tokens = config.lora.train_template_tokens and not body_only
    model = _prepare_for_training(model, config, tokenizer if trains_template_tokens else None)
    if is_sampler:
        model.requires_grad_(False)  # Frozen weights have no float32 master copy.
    return TransformersWrapper(
        model,
        tokenizer,
        precision=config.precision,
        gradient_checkpointing=config.gradient_checkpointing,
        offload_activations=config.offload_activations,
        cache_gb=config.cache_gb,
        compile=config.compile,
    )


def _build_classifier(
    source: ModelSource, tokenizer: PreTrainedTokenizerBase | None, config: Config, per_step: bool
) -> ClassifierWrapper:
    model, saved_tokenizer = source, None
    if is_name_or_path(source):
        model, saved_tokenizer = load_classifier(os.fspath(source), per_step, **_get_load_options(config))
    return ClassifierWrapper(
        _prepare_for_training(model, config),
        tokenizer or saved_tokenizer or _load_model_tokenizer(source),
        precision=config.precision,
        gradient_checkpointing=config.gradient_checkpointing,
        offload_activations=config.offload_activations,
        compile=config.compile,
    )


def _get_load_options(config: Config) -> dict[str, Any]:
    device = resolve_device(config.device)
    return {"dtype": get_load_dtype(config.precision, device), "quantization": config.quantization, "device": device}


def _build_frozen_model(source: ModelSource, policy: TransformersWrapper, role: str) -> TransformersWrapper:
    """Build the reference or the teacher, which `role` names in error messages."""
    wrapper = source if isinstance(source, TransformersWrapper) else _wrap_like_policy(source, policy)
    check_same_vocabulary(policy, wrapper, role)
    return wrapper


def _wrap_like_policy(source: ModelSource, policy: TransformersWrapper) -> TransformersWrapper:
    """Wrap a model with the device, the precision and the image processor of `policy`."""
    model: PreTrainedModel = source
    if is_name_or_path(source):
        dtype = get_load_dtype(policy.precision, policy.model.device)
        model = load_model(os.fspath(source), dtype=dtype, device=policy.model.device)
        model.requires_grad_(False)  # Frozen weights have no float32 master copy.
    tokenizer = _get_fallback_tokenizer(source, policy) or _load_model_tokenizer(source)
    image_tokenizer = get_image_tokenizer(tokenizer)
    policy_image_tokenizer = get_image_tokenizer(policy.tokenizer)
    if image_tokenizer and policy_image_tokenizer:  # The model scores the image tokens that the policy produced.
        image_tokenizer.processor.image_processor = policy_image_tokenizer.processor.image_processor
    model = model.to(policy.model.device)
    return TransformersWrapper(model, tokenizer, precision=policy.precision, compile=policy.backend.compile)


def _prepare_for_training(
    model: PreTrainedModel, config: Config, tokenizer: PreTrainedTokenizerBase | None = None
) -> PreTrainedModel:
    """Move `model` to its device and select its trainable weights. With `tokenizer`, LoRA trains template tokens."""
    device = resolve_device(config.device)
    convert_bitsandbytes_layers(model)
    if config.quantization:
        quantize_layers(model, config.quantization, device)
    return select_trainable_weights(model.to(device), config, tokenizer)


def select_trainable_weights(
    model: PreTrainedModel, config: Config, tokenizer: PreTrainedTokenizerBase | None = None
) -> PreTrainedModel:
    """Apply the options `lora` and `trainable_layers`."""
    if config.lora.rank and not _has_configured_adapter(model, config):
        model = add_lora(model, config.lora.rank, config.lora.alpha, config.lora.targets, tokenizer)
    if config.trainable_layers:
        freeze_lower_layers(model, config.trainable_layers)
    return model


def _has_configured_adapter(model: PreTrainedModel, config: Config) -> bool:
    """Return whether `model` already has the adapter that `config.lora` describes, as a checkpoint's model does."""
    if not has_adapter(model):
        return False
    adapter, lora = model.active_peft_config, config.lora
    has_same_targets = lora.targets in (None, ["all-linear"]) or set(lora.targets or ()) == set(adapter.target_modules)
    return getattr(adapter, "r", None) == lora.rank and lora.alpha in (None, adapter.lora_alpha) and has_same_targets


def _get_origin(source: ModelSource) -> str | None:
    """Return the Hub name or the directory of `source`, or None for a model that was built in memory."""
    return source if is_name_or_path(source) else getattr(source, "name_or_path", None) or None


def _load_model_tokenizer(source: ModelSource) -> PreTrainedTokenizerBase:
    origin = _get_origin(source)
    if origin is None:
        raise InputError("This model was not loaded from the Hub or a directory, so pass its tokenizer= too.")
    return load_tokenizer(origin)


def _get_fallback_tokenizer(source: PreTrainedModel, policy: TransformersWrapper) -> PreTrainedTokenizerBase | None:
    """Return the policy's tokenizer for a model that was built in memory, and None for one that has its own."""
    if _get_origin(source) is not None:
        return None
    vocabulary_size = len(source.get_input_embeddings().weight)
    if vocabulary_size < len(policy.tokenizer):
        raise InputError(
            f"A model with {vocabulary_size:,} tokens has another vocabulary than the policy, "
            f"whose tokenizer has {len(policy.tokenizer):,}."
        )
    return policy.tokenizer
