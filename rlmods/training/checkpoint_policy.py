"""Rebuilds the policy of a checkpoint on the CPU. No code that the checkpoint or its config names is run."""

import warnings
from collections.abc import Mapping
from pathlib import Path

import torch
import transformers
from torch import Tensor
from transformers import AutoConfig, GenerationConfig
from transformers.initialization import no_init_weights

from rlmods.config.plugins import PluginLoader
from rlmods.inference.wrapper import TransformersWrapper
from rlmods.models.base import ModelWrapper, find_wrappers
from rlmods.models.classifier import ClassifierWrapper
from rlmods.models.device_defaults import get_load_dtype
from rlmods.models.head_files import build_heads
from rlmods.models.loading import load_classifier, load_model
from rlmods.models.lora_exclusions import find_unused_encoders
from rlmods.models.model_configs import load_adapter_config
from rlmods.models.quantized_experts import expose_expert_parameters
from rlmods.models.tokenizer_loading import load_tokenizer
from rlmods.models.trainable import unwrap_peft_model
from rlmods.models.trainable_state import compute_frozen_checksum, copy_weights, get_trainable_state
from rlmods.models.types import TransformersModel
from rlmods.recipes.options import build_config, flatten_options
from rlmods.recipes.registry import build_recipe
from rlmods.runs.policy_description import PolicyDescription, read_policy_description
from rlmods.training.model_builder import ModelSources, build_models
from rlmods.training.saved_checkpoint import SavedCheckpoint
from rlmods.utils.errors import InputError

_CLASSIFIER_TYPES = ("classifier", "step_classifier")
_MODEL_OPTIONS = (
    *("lora.rank", "lora.alpha", "lora.targets", "trainable_layers", "precision", "chat_template", "image_size"),
    *("algorithm.target_rate", "algorithm.target_every", "algorithm.guidance", "algorithm.guidance_top_k"),
)
"""The options of version 0.1.0 that determine the policy."""


def load_checkpoint_policy(checkpoint: SavedCheckpoint, base: str | None = None) -> ModelWrapper:
    """Return the wrapper with its heads and critic. `base` replaces the recorded location of the frozen weights."""
    weights = checkpoint.read_weights()
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This CPU has no bf16 kernels")  # The model is only saved.
        torch.default_generator.manual_seed(checkpoint.config.get("seed", 0))  # It initialized a classifier's head.
        if checkpoint.description:
            policy = _build_described_wrapper(checkpoint.description_dir, weights, base)
        else:
            policy = _build_from_config(checkpoint, base)
    _check_frozen_weights(policy, checkpoint)
    state = get_trainable_state(policy)
    encoders = find_unused_encoders(unwrap_peft_model(policy.model))

    def is_unused(name: str) -> bool:
        """Return whether it is a weight of a custom head, or of an untrained adapter of version 0.1.0."""
        is_encoder_adapter = ".lora_" in name and any(f".{encoder}." in name for encoder in encoders)
        return name not in state and ("head_modules." in name or is_encoder_adapter)

    copy_weights(state, {name: value for name, value in weights.items() if not is_unused(name)})
    return policy


def find_legacy_model(checkpoint: SavedCheckpoint, option_name: str = "model") -> str:
    """Return the model that an option of the saved config names. A relative path is from where the run started."""
    name = checkpoint.config.get(option_name)
    if not isinstance(name, str) or name.startswith("<"):
        raise InputError(
            f"{checkpoint.directory} does not record which {option_name} it was trained from. Pass its directory or "
            "Hub id to `rlmods export` as base=."
        )
    output_dir = Path(checkpoint.config.get("output_dir") or "")
    if output_dir.parts and checkpoint.run_dir.parts[-len(output_dir.parts) :] == output_dir.parts:
        working_dir = Path(*checkpoint.run_dir.parts[: -len(output_dir.parts)])
        if (working_dir / name).is_dir():
            return str(working_dir / name)
    return name


def _build_described_wrapper(directory: Path, weights: Mapping[str, Tensor], base: str | None) -> ModelWrapper:
    description = read_policy_description(directory)
    assert description is not None
    model_weights = _select_prefix(weights, "model.")
    if description.architecture:
        model = _build_complete_model(description.architecture, directory, model_weights)
    else:
        model = _load_base_model(description, directory, base or description.base)
        for name, weight in model.named_parameters():
            weight.requires_grad_(name in model_weights)
    tokenizer = load_tokenizer(directory) if (directory / "tokenizer_config.json").exists() else None
    if description.model_type in _CLASSIFIER_TYPES:
        return ClassifierWrapper(model, tokenizer, label=0, precision=description.precision, share_prefixes=False)
    unwrap_peft_model(model).generation_config = GenerationConfig.from_pretrained(directory)
    heads = build_heads(description.heads)
    wrapper = TransformersWrapper(model, tokenizer, precision=description.precision, heads=heads, share_prefixes=False)
    wrapper.end_tokens = frozenset(description.end_tokens)
    if (directory / "critic").is_dir():
        critic_description = read_policy_description(directory / "critic")
        critic_base = base if critic_description and critic_description.base == description.base else None
        critic = _build_described_wrapper(directory / "critic", _select_prefix(weights, "critic."), critic_base)
        assert isinstance(critic, TransformersWrapper)
        wrapper.critic = critic
    return wrapper


def _build_complete_model(architecture: str, directory: Path, weights: Mapping[str, Tensor]) -> TransformersModel:
    """Build a model of which `weights` has every parameter, so that it does not depend on any other files."""
    with no_init_weights():
        model = getattr(transformers, architecture)(AutoConfig.from_pretrained(directory))
    model.load_state_dict(weights, strict=False, assign=True)  # A tied weight is saved once.
    model.tie_weights()
    return model.eval()


def _load_base_model(description: PolicyDescription, directory: Path, base: str | None) -> TransformersModel:
    """Load the model that has the frozen weights, and add an untrained adapter if the policy had one."""
    if base is None or (Path(base).is_absolute() and not Path(base).is_dir()):
        problem = f"{base} does not exist" if base else "the model was built in memory"
        raise InputError(
            f"The checkpoint needs the frozen weights of its base model, but {problem}. Pass that model's directory "
            "or Hub id to `rlmods export` as base=."
        )
    dtype = get_load_dtype(description.precision, "cpu")
    if description.model_type in _CLASSIFIER_TYPES:
        per_step = description.model_type == "step_classifier"
        has_standard_head = AutoConfig.from_pretrained(directory).num_labels == (2 if per_step else 1)
        model, _ = load_classifier(
            base, per_step if has_standard_head else None, dtype, quantization=description.quantization
        )
    else:
        model = load_model(
            base, body_only=directory.name == "critic", dtype=dtype, quantization=description.quantization
        )
    if not (directory / "adapter").is_dir():
        return model
    from peft import get_peft_model

    adapter_config = load_adapter_config(directory / "adapter")
    assert adapter_config is not None
    adapter_config.base_model_name_or_path = None  # peft sets it to that of `model`.
    with expose_expert_parameters(model):
        return get_peft_model(model, adapter_config)


def _build_from_config(checkpoint: SavedCheckpoint, base: str | None) -> ModelWrapper:
    """Build the policy as its run did, with a built-in recipe that has the same heads."""
    saved_options = flatten_options(checkpoint.config)
    options = {name: saved_options[name] for name in _MODEL_OPTIONS if saved_options.get(name) is not None}
    recipe_name = _infer_recipe(checkpoint.state["weights"])
    trains_tokens = any("trainable_tokens" in name for name in checkpoint.state["weights"])
    options |= {"recipe": recipe_name, "device": "cpu", "lora.train_template_tokens": trains_tokens}
    config = build_config(options)
    critic = find_legacy_model(checkpoint, "critic") if saved_options.get("critic") else None
    models = ModelSources(base or find_legacy_model(checkpoint), critic=critic)
    return build_models(models, config, build_recipe(config, options, PluginLoader()))[0]


def _infer_recipe(weights: Mapping[str, Tensor]) -> str:
    if any(name.startswith("head_modules.ilql_head.") for name in weights):
        return "ilql"
    if any("head_modules.values_head." in name for name in weights):
        return "ppo"
    label_counts = [len(value) for name, value in weights.items() if {"score", "classifier"} & set(name.split("."))]
    if not label_counts:
        return "sft"
    return "reward_model" if min(label_counts) == 1 else "prm"


def _check_frozen_weights(policy: ModelWrapper, checkpoint: SavedCheckpoint) -> None:
    if compute_frozen_checksum(policy) == checkpoint.state["frozen"]:
        return
    bases = " or ".join(repr(unwrap_peft_model(wrapper.model).name_or_path) for wrapper in find_wrappers(policy))
    if isinstance(policy, ClassifierWrapper) and policy.has_adapter:  # The checksum includes a random, unused head.
        warnings.warn(f"Cannot verify that {checkpoint.directory} was trained from {bases}.", stacklevel=1)
        return
    raise InputError(
        f"The weights of {bases} differ from the frozen weights that {checkpoint.directory} was trained with. "
        "Pass the original model's directory or Hub id to `rlmods export` as base=."
    )


def _select_prefix(weights: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): value for name, value in weights.items() if name.startswith(prefix)}
