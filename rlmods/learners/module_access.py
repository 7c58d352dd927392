"""Uniform access to the modules that a learner runs: wrappers, remote scorers and plain TensorDict modules."""

from collections.abc import Iterable, Sequence

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from rlmods.core.batch import Key
from rlmods.core.protocols import TeacherHead
from rlmods.core.scorer import RemoteScorer
from rlmods.inference.wrapper import TransformersWrapper
from rlmods.models.base import ModelWrapper, find_wrappers


def resolve_module_key(module: nn.Module, standard_key: Key, default: Key | None = None) -> Key:
    """Return the module's name for `standard_key`. A plain module uses `default`, or else the standard name."""
    if isinstance(module, ModelWrapper | RemoteScorer):
        return module.resolve_key(standard_key)
    return default or standard_key


def get_marked_tokens(module: nn.Module, batch: TensorDict) -> Tensor:
    """Return the [B, T] ids by which rows are compared for common prefixes. Distinct images have distinct ids."""
    if isinstance(module, TransformersWrapper):
        return module.get_marked_tokens(batch)
    return batch[resolve_module_key(module, "tokens")]


def uses_prefix_tree(module: nn.Module) -> bool:
    return isinstance(module, ModelWrapper) and module.path == "tree"


def write_outputs(module: nn.Module, batch: TensorDict, keys: Sequence[Key]) -> TensorDict:
    """Run the module on `batch`. A wrapper computes only `keys`."""
    return module.write_outputs(batch, keys) if isinstance(module, ModelWrapper) else batch.update(module(batch))


def find_teachers(policy: nn.Module) -> list[nn.Module]:
    """Return the teacher models that the heads of `policy` run. They are not its submodules."""
    heads: Iterable[object] = policy.heads.values() if isinstance(policy, TransformersWrapper) else ()
    return [head.teacher for head in heads if isinstance(head, TeacherHead)]


def move_module(module: nn.Module, device: torch.device) -> None:
    """Move the module's weights, and free the caches that its wrappers keep on the previous device."""
    module.to(device)
    for wrapper in find_wrappers(module):
        wrapper.release_device_memory()
