"""The default learning rate, which depends on whether the run trains a LoRA adapter."""

import math

from rlmods.config.options import Options
from rlmods.config.schema import Config
from rlmods.config.sections import REFERENCE_LORA_ALPHA
from rlmods.models.base import ModelWrapper
from rlmods.models.model_configs import load_adapter_config, read_task_type
from rlmods.models.trainable import has_adapter
from rlmods.models.types import TransformersModel
from rlmods.training.model_builder import ModelSource, is_name_or_path
from rlmods.training.resume import SavedConfig
from rlmods.training.saved_checkpoint import SavedCheckpoint, is_checkpoint


def set_default_learning_rate(config: Config, options: Options, saved_config: SavedConfig, model: ModelSource) -> None:
    """Set `config.optimizer.lr` unless it is in `options`. A resumed run keeps the rate of `saved_config`."""
    if "optimizer.lr" in options:
        return
    if saved_config:
        config.optimizer.lr = saved_config["optimizer"]["lr"]
    elif alpha := _find_lora_alpha(config, model):
        # The first updates of a merged weight are proportional to lr * alpha, and later ones depend less on alpha.
        learning_rate = config.algorithm.lora_lr * math.sqrt(REFERENCE_LORA_ALPHA / alpha)
        config.optimizer.lr = float(f"{learning_rate:.2g}")


def _find_lora_alpha(config: Config, model: ModelSource) -> float | None:
    """Return the alpha of the adapter that the run trains, or None if it trains no LoRA adapter."""
    if config.lora.rank:
        return config.lora.alpha or 2 * config.lora.rank
    if is_name_or_path(model):
        if is_checkpoint(model):
            return SavedCheckpoint(model).get_lora_alpha()
        read_task_type(model)  # It raises `InputError` for a model that cannot be loaded.
        adapter_config = load_adapter_config(model)
    else:
        loaded_model: TransformersModel = model.model if isinstance(model, ModelWrapper) else model
        adapter_config = loaded_model.active_peft_config if has_adapter(loaded_model) else None
    return getattr(adapter_config, "lora_alpha", None)
