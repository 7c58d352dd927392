"""The checks of quantization and the other memory options. They need the model's config, but not its weights."""

from rlmods.config.schema import Config
from rlmods.kernels.quantized_matmul import import_bitsandbytes
from rlmods.models.model_configs import load_adapter_config, load_base_quantization, load_config
from rlmods.models.quantization import check_trainable, get_bitsandbytes_method, get_quantization_method
from rlmods.models.quantized_layers import find_quantized_layers
from rlmods.models.trainable import has_adapter
from rlmods.training.model_builder import ModelSource, is_name_or_path, unwrap_model
from rlmods.utils.errors import InputError


def check_memory_options(config: Config, source: ModelSource, device_type: str) -> None:
    """Raise `InputError` if the options cannot train the model `source` on a device of this type."""
    if config.offload_activations and device_type != "cuda":
        raise InputError("offload_activations would have no effect, since the model runs on a CPU.")
    if config.offload_activations and config.gradient_checkpointing is False:
        raise InputError("offload_activations=true requires gradient checkpointing, but gradient_checkpointing=false.")
    if config.optimizer.name == "adamw_8bit":
        import_bitsandbytes()
        if config.workers > 1:
            raise InputError(
                "optimizer.name=adamw_8bit cannot update sharded weights. Use adamw, or at most one worker."
            )

    if is_name_or_path(source):
        model_config = load_config(source)
        trains_adapter = bool(config.lora.rank or load_adapter_config(source))
    else:
        model = unwrap_model(source)
        model_config = model.config
        trains_adapter = bool(config.lora.rank) or has_adapter(model)
    check_trainable(model_config, is_loaded=not is_name_or_path(source))
    if (method := find_quantization(config, source)) and not trains_adapter:
        raise InputError(f"Weights that are quantized to {method} cannot be trained. Set lora.rank, such as 16.")
    if (method := get_quantization_method(model_config)) and config.sampler == "vllm" and not trains_adapter:
        raise InputError(
            f"vLLM cannot load trained weights into a model with quant_method={method!r}. "
            "Set lora.rank, or use its unquantized checkpoint."
        )
    check_quantized_placement(config, source)


def check_quantized_placement(config: Config, source: ModelSource, is_training: bool = True) -> None:
    """Raise `InputError` if the model is quantized, and vLLM would not compute the same policy.

    vLLM has no nf4 or int8 kernels. It must get dequantized, merged weights, from a sync or from a saved adapter.
    """
    if config.sampler != "vllm" or not is_name_or_path(source) or not (method := find_quantization(config, source)):
        return
    if get_bitsandbytes_method(load_config(source)):
        raise InputError(
            f"vLLM cannot load a checkpoint that bitsandbytes has quantized to {method}. "
            f"Use the unquantized checkpoint with quantization={method}, or remove sampler=vllm."
        )
    if config.vllm.get("merge_lora") is False:
        raise InputError(
            f"With vllm.merge_lora=false, vLLM would apply the adapter to other weights than the {method} ones that "
            "it is trained on. Remove that option."
        )
    if not is_training and load_base_quantization(source) != method:
        raise InputError(f"vLLM cannot quantize a model to {method}. Remove quantization or sampler=vllm.")


def find_quantization(config: Config, source: ModelSource) -> str | None:
    """Return the quantization of the run's base model. Raise `InputError` if `config` asks for another one."""
    if is_name_or_path(source):
        stored_method = get_bitsandbytes_method(load_config(source))
        method = stored_method or config.quantization or load_base_quantization(source)
    else:
        model = unwrap_model(source)
        layers = find_quantized_layers(model)
        method = layers[0].matrix.method if layers else get_bitsandbytes_method(model.config) or config.quantization
    if config.quantization not in (None, method):
        raise InputError(f"quantization={config.quantization} conflicts with the model's {method} weights. Unset it.")
    return method
