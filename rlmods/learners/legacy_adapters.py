"""Loads the checkpoints of version 0.1.0, whose LoRA adapters also covered the unused encoders of Gemma 3."""

from collections.abc import Mapping, Sequence

from torch import Tensor, nn

from rlmods.core.protocols import StateDict
from rlmods.models.base import find_wrappers
from rlmods.models.lora_exclusions import find_unused_encoders
from rlmods.models.trainable import unwrap_peft_model


def drop_encoder_adapters(state: StateDict, policy: nn.Module, group_names: Sequence[str]) -> StateDict:
    """Return `state` without those adapters, if `policy` has none. They never received a gradient.

    `group_names` are the weights in the optimizer's first parameter group, which held those adapters too. The
    remaining parameters keep their indices.
    """
    encoders = [
        name for wrapper in find_wrappers(policy) for name in find_unused_encoders(unwrap_peft_model(wrapper.model))
    ]

    def is_encoder_adapter(name: str) -> bool:
        return ".lora_" in name and any(f".{encoder}." in name for encoder in encoders)

    def filter_weights(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: value for name, value in weights.items() if not is_encoder_adapter(name)}

    if any(map(is_encoder_adapter, group_names)) or not any(map(is_encoder_adapter, state["weights"])):
        return state
    first_optimizer, *other_optimizers = _list_optimizers(state)
    first_group, *other_groups = first_optimizer["param_groups"]
    saved_names = [name for name in state["weights"] if name in group_names or is_encoder_adapter(name)]
    if len(saved_names) != len(first_group["params"]):
        return state
    dropped = {
        index for index, name in zip(first_group["params"], saved_names, strict=True) if is_encoder_adapter(name)
    }
    first_group = first_group | {"params": [index for index in first_group["params"] if index not in dropped]}
    optimizer = {
        "state": {index: value for index, value in first_optimizer["state"].items() if index not in dropped},
        "param_groups": [first_group, *other_groups],
    }
    reference = state["reference"] and state["reference"] | {"start": filter_weights(state["reference"]["start"])}
    state = _replace_optimizers(state, [optimizer, *other_optimizers])
    return {**state, "weights": filter_weights(state["weights"]), "reference": reference}


def match_optimizer_indices(state: StateDict, saved_state: StateDict) -> StateDict:
    """Return `state` with the parameter indices of `saved_state`, since shards on disk are keyed by them."""
    optimizer, *other_optimizers = _list_optimizers(state)
    indices = _list_parameter_indices(optimizer)
    saved_indices = _list_parameter_indices(_list_optimizers(saved_state)[0])
    if indices == saved_indices or len(indices) != len(saved_indices):
        return state
    moments = {saved_indices[indices.index(index)]: value for index, value in optimizer["state"].items()}
    return _replace_optimizers(state, [optimizer | {"state": moments}, *other_optimizers])


def _list_parameter_indices(optimizer: StateDict) -> list[int]:
    return [index for group in optimizer.get("param_groups", ()) for index in group["params"]]


def _list_optimizers(state: StateDict) -> list[StateDict]:
    return state["optimizer"].get("optimizers", [state["optimizer"]])


def _replace_optimizers(state: StateDict, optimizers: list[StateDict]) -> StateDict:
    return {**state, "optimizer": {"optimizers": optimizers} if "optimizers" in state["optimizer"] else optimizers[0]}
