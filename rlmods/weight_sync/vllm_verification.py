"""Comparison of a learner's checksums with those of the tensors that vLLM's kernels read.

vLLM renames, fuses, packs and shards tensors differently for each architecture. None of that changes the sum of the
checksums in one decoder layer, so tensors are compared in groups, and no name mapping is needed.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor
from transformers import PreTrainedConfig

from rlmods.models.source_checkpoint import SourceCheckpoint, is_multimodal
from rlmods.weight_sync.checksums import WeightChecksums, compute_checksums, sum_checksums
from rlmods.weight_sync.vllm_kernel_checksums import ShardChecksum

type GroupChecksums = dict[str, int | None]
"""The checksum of each group of tensors, or None if vLLM is known to change its values."""


class KernelVerifier:
    """Compares the parameters of one engine with a learner's.

    vLLM's loader transforms some values, such as Mamba's `A_log`. So a group that differs is an error only if the
    engine started with exactly the values of that group in its checkpoint.

    Args:
        base_model: The hub name or directory that the engine started from.
        config: That model's config.
        dtype: The dtype to which all tensors are rounded.
        initial_shards: Each worker's checksums, before the first sync.

    Attributes:
        skipped_groups: The groups that the last comparison skipped, because vLLM transforms their values.
    """

    def __init__(
        self,
        base_model: str,
        config: PreTrainedConfig,
        dtype: torch.dtype,
        initial_shards: Sequence[Sequence[ShardChecksum]],
    ) -> None:
        self._checkpoint = SourceCheckpoint(base_model, config)
        self._config = config
        self._dtype = dtype
        self._initial_checksums = _sum_shards(initial_shards, config)
        self._is_preserved: dict[str, bool] = {}
        self.skipped_groups: list[str] = []

    def find_mismatches(self, expected: WeightChecksums, shards: Sequence[Sequence[ShardChecksum]]) -> list[str]:
        """Return the groups in which the workers' `shards` differ from the learner's checkpoint tensors."""
        actual = _sum_shards(shards, self._config)
        groups = _find_mismatched_groups(_sum_tensors(expected, self._config), actual)
        # Reading the checkpoint is slow, so it is done once for each group, and only after a difference.
        if new_groups := {group for group in groups if group not in self._is_preserved}:
            names = {name for name, checksum in expected.items() if _get_group(name, checksum.is_matrix) in new_groups}
            tensors = _read_tensors(self._checkpoint.find_weight_files(), names)
            stored = _sum_tensors(compute_checksums(tensors, self._dtype), self._config)
            for group in new_groups:
                self._is_preserved[group] = group in stored and stored[group] == self._initial_checksums.get(group)
        self.skipped_groups = [group for group in groups if not self._is_preserved[group]]
        self.skipped_groups += [group for group, checksum in actual.items() if checksum is None]
        return [group for group in groups if self._is_preserved[group]]


def find_adapter_mismatches(
    expected: WeightChecksums, shards: Sequence[Sequence[ShardChecksum]], config: PreTrainedConfig
) -> list[str]:
    """Return the groups in which the active LoRA slots differ from the learner's adapter, which may be empty."""
    expected_sums, actual_sums = _sum_tensors(expected, config), _sum_shards(shards, config)
    groups = _find_mismatched_groups(expected_sums, actual_sums)
    # Differences that cancel mean that vLLM numbers the layers differently from the checkpoint.
    difference = sum_checksums((actual_sums.get(group) or 0) - (expected_sums.get(group) or 0) for group in groups)
    return groups if difference else []


def _get_group(name: str, is_matrix: bool) -> str:
    """Return the description of the group of the tensor `name`, which may be a checkpoint's name or vLLM's."""
    layer = re.search(r"\.(\d+)\.", name)
    location = f"of layer {layer[1]}" if layer else "outside the decoder layers"
    if matrix := re.search(r"\.lora_(?:embedding_)?([AB])\b", name):
        return f"the lora_{matrix[1]} matrices {location}"
    return f"the {'matrices' if is_matrix else 'vectors'} {location}"


def _sum_groups(tensors: Iterable[tuple[str, bool, int | None]], config: PreTrainedConfig) -> GroupChecksums:
    tensors = list(tensors)
    if is_multimodal(config) and any("language_model." in name for name, _, _ in tensors):
        tensors = [tensor for tensor in tensors if re.search(r"language_model\.|lm_head\.", tensor[0])]
    groups: defaultdict[str, list[int | None]] = defaultdict(list)
    for name, is_matrix, checksum in tensors:
        groups[_get_group(name, is_matrix)].append(checksum)
    return {group: None if None in values else sum_checksums(filter(None, values)) for group, values in groups.items()}


def _sum_tensors(checksums: WeightChecksums, config: PreTrainedConfig) -> GroupChecksums:
    return _sum_groups(((name, checksum.is_matrix, checksum.value) for name, checksum in checksums.items()), config)


def _sum_shards(shards_by_worker: Sequence[Sequence[ShardChecksum]], config: PreTrainedConfig) -> GroupChecksums:
    """Count equal shards of one tensor once: they are replicas, on several workers or in several projections."""
    distinct_shards = {tuple(shard): shard[:3] for shards in shards_by_worker for shard in shards}
    return _sum_groups(distinct_shards.values(), config)


def _find_mismatched_groups(expected: Mapping[str, int | None], actual: Mapping[str, int | None]) -> list[str]:
    groups = {**expected, **actual}
    return [group for group in groups if actual.get(group, 0) not in (None, expected.get(group, 0))]


def _read_tensors(paths: Iterable[Path], names: Collection[str]) -> Iterator[tuple[str, Tensor]]:
    for path in paths:
        with safe_open(path, framework="pt") as file:
            yield from ((name, file.get_tensor(name)) for name in file.keys() if name in names)  # noqa: SIM118
