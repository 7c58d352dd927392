"""The batch contract: a plain TensorDict of size [B], padded on the right. docs/batch.md lists its keys."""

import math
from collections.abc import Iterable, Sequence
from itertools import chain

import numpy as np
import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict, is_leaf_nontensor
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rlmods.core.token_records import RECORD_KEYS
from rlmods.utils.errors import InputError

Key = str | tuple[str, ...]

TOKEN_KEYS = {
    "tokens": torch.int64,
    "attention_mask": torch.bool,
    "action_mask": torch.bool,
    "sample_log_probs": torch.float32,
    "policy_version": torch.int64,
    "token_rewards": torch.float32,
}
"""The per-token keys of an episode, with their dtypes."""
_NUMPY_DTYPES = {torch.int64: np.int64, torch.bool: np.bool_, torch.float32: np.float32}

_OPTIONAL_KEYS = ("dropped", "failed", "failure", *RECORD_KEYS)
_SAMPLER_KEYS = [
    "tokens",
    "attention_mask",
    "action_mask",
    "sample_log_probs",
    "policy_version",
    "truncated",
    "history",
]
WRITERS: dict[Key, str] = {
    **dict.fromkeys(_SAMPLER_KEYS, "a Collector or a sampler's generate()"),
    **dict.fromkeys(["group_id", "prompt_id", "episode_id", "token_rewards", "info"], "a Collector"),
    "dropped": "a Collector with keep=",
    **dict.fromkeys(["old_log_probs", "ref_log_probs", "mismatched_log_ratio"], "learner.score(batch)"),
    "log_probs": "the wrapper: policy(batch)",
    "sample_top_tokens": "a Collector with top_log_probs=",
    **dict.fromkeys(["top_log_probs", "sample_top_log_probs"], "the wrapper: policy(batch, request=['top_log_probs'])"),
    "entropy": "the wrapper on request: policy(batch, request=['entropy'])",
    "values": "a wrapper with a ValueHead or a critic, in learner.score(batch) and policy(batch, request=['values'])",
    **dict.fromkeys(["returns", "old_values"], "GAE"),
    **dict.fromkeys(["q_values", "target_q", "q_log_probs"], "a wrapper with ILQLHeads, on request"),
    "teacher_kl": "a wrapper with a TeacherKL head, on request",
    "scores": "a ClassifierWrapper",
    "step_labels": "a DatasetCollector of stepwise data",
    "advantage": "an advantage estimator, such as GroupAdvantage",
    **dict.fromkeys(["reward", "rewards"], "a reward transform, such as Reward"),
}
"""The component that writes each standard key, for error messages."""


def build_missing_key_error(reader: str, key: Key, standard_key: Key) -> InputError:
    """Return the error for a batch without `key`, which is `standard_key` unless `set_keys` renamed it."""
    hint = f" It is written by {WRITERS[standard_key]}." if standard_key in WRITERS else ""
    return InputError(f"{reader} needs the key {key!r}, which the batch lacks.{hint}")


def get_leaf_keys(batch: TensorDict) -> list[Key]:
    """Return every key that holds a tensor or Python objects, including nested keys."""
    return list(batch.keys(include_nested=True, leaves_only=True, is_leaf=is_leaf_nontensor))


def stack_objects(values: Iterable[object]) -> NonTensorStack:
    """Return a column of one Python object per row. A TensorDict would convert bare lists and dicts to tensors."""
    return NonTensorStack(*map(NonTensorData, values))


def stack_rows(rows: Sequence[TensorDict]) -> TensorDict:
    """Stack unbatched rows of any length into a right-padded batch."""
    leaves_by_row = [_get_leaves(row) for row in rows]
    columns = {}
    for key in dict.fromkeys(chain.from_iterable(leaves_by_row)):
        values: list[Tensor | NonTensorData] = [leaves.get(key) for leaves in leaves_by_row]
        if _are_stackable(key, values):
            columns[key] = torch.stack(values) if values[0].ndim == 0 else pad_sequence(values, batch_first=True)
        elif any(isinstance(value, Tensor) for value in values):
            batched_values = [None if value is None else value[None] for value in values]
            columns[key] = _cat_padded(key, batched_values, [1] * len(rows))
        else:
            columns[key] = stack_objects(None if value is None else value.data for value in values)
    return TensorDict(columns, batch_size=[len(rows)])


def cat_batches(batches: Sequence[TensorDict]) -> TensorDict:
    """Concatenate batches, and pad them on the right to the longest sequence length.

    Args:
        batches: They must have the same keys, so that no log-prob or advantage is filled in. Only rewards and
            metrics, which become NaN, and `dropped`, `failed`, `failure` and the sampler's records, which become
            False or None, may be missing from some.
    """
    if len(batches) == 1:
        return batches[0].copy()
    row_counts = [len(batch) for batch in batches]
    columns = {}
    for key in dict.fromkeys(chain.from_iterable(map(get_leaf_keys, batches))):
        values = [batch.get(key, None) for batch in batches]
        if any(value is None for value in values) and not (_may_be_missing(key) or key in _OPTIONAL_KEYS):
            raise InputError(f"Cannot concatenate batches of which only some have the key {key!r}.")
        if any(isinstance(value, Tensor) for value in values):
            columns[key] = _cat_padded(key, values, row_counts)
        else:
            lists = (
                [None] * count if value is None else value.tolist()
                for value, count in zip(values, row_counts, strict=True)
            )
            columns[key] = stack_objects(chain.from_iterable(lists))
    return TensorDict(columns, batch_size=[sum(row_counts)])


def make_batch(prompts: Sequence[Sequence[int]], replies: Sequence[Sequence[int]], **columns: object) -> TensorDict:
    """Build a batch from token ids.

    Args:
        prompts: The prompt of each row.
        replies: The completion of each row. `action_mask` selects these tokens.
        **columns: Further keys, each with one entry per row.
    """
    rows = []
    for prompt, completion in zip(prompts, replies, strict=True):
        row = create_empty_row().select("tokens", "attention_mask", "action_mask")
        append_tokens(row, prompt)
        append_tokens(row, completion, action_mask=True)
        rows.append(row)
    return stack_rows(rows).update({key: torch.as_tensor(column) for key, column in columns.items()})


def create_empty_row() -> TensorDict:
    """Return an unbatched row with all `TOKEN_KEYS` and no tokens."""
    return TensorDict({key: torch.empty(0, dtype=dtype) for key, dtype in TOKEN_KEYS.items()})


def append_tokens(row: TensorDict, tokens: Sequence[int], **values: int | Sequence[float]) -> None:
    """Append `tokens` to an unbatched row. `values` has a constant or a sequence per key, and other keys get zeros."""
    values = {"tokens": tokens, "attention_mask": True, **values}
    extended = {}
    for key, previous in row.items():
        if key in TOKEN_KEYS:  # numpy converts a list several times faster than torch.
            start = previous.shape[0]
            added = values.get(key, 0)
            array = np.empty(start + len(tokens), _NUMPY_DTYPES[TOKEN_KEYS[key]])
            array[start:] = added if isinstance(added, int) else np.fromiter(added, array.dtype, len(added))
            if start:
                array[:start] = previous.numpy()
            extended[key] = torch.from_numpy(array)
    row.update(extended)


def to_scalar_tensors(**values: float) -> dict[str, Tensor]:
    """Convert Python scalars as a TensorDict would, in a quarter of its time."""
    return {key: torch.full((), value) for key, value in values.items()}


def group_rows_by_id(ids: Tensor) -> list[list[int]]:
    """Return the row indices of each distinct value of `ids` [B], in order of first appearance."""
    row_indices: dict[int, list[int]] = {}
    for row_index, value in enumerate(ids.tolist()):
        row_indices.setdefault(value, []).append(row_index)
    return list(row_indices.values())


class Episodes:
    """Maps a batch's rows to its episodes. An episode spans several rows if its context was rewritten between turns.

    Args:
        row_count: The batch size B.
        episode_id: [B]. By default each row is one episode.
        device: The device of the indices if there is no `episode_id`.

    Attributes:
        episode_index: [B]: the index of each row's episode, in order of `episode_id`.
        last_row: [episodes]: the index of each episode's last row.
    """

    def __init__(self, row_count: int, episode_id: Tensor | None = None, device: torch.device | None = None) -> None:
        ids = torch.arange(row_count, device=device) if episode_id is None else episode_id
        unique_ids, self.episode_index = ids.unique(return_inverse=True)
        row_indices = torch.arange(row_count, device=ids.device)
        self.last_row = torch.zeros_like(unique_ids).scatter_reduce(0, self.episode_index, row_indices, "amax")

    @classmethod
    def from_batch(cls, batch: TensorDict) -> Episodes:
        return cls(len(batch), batch.get("episode_id", None))

    def sum(self, per_row: Tensor) -> Tensor:
        """Sum values [B] over the rows of each episode."""
        return per_row.new_zeros(len(self.last_row)).index_add(0, self.episode_index, per_row)

    def compute_returns(self, reward: Tensor, token_rewards: Tensor | None = None) -> Tensor:
        """Return each episode's final reward plus its per-turn rewards, in float64. A missing reward gives NaN."""
        final_reward = reward.double()[self.last_row]
        return final_reward if token_rewards is None else final_reward + self.sum(token_rewards.double().sum(1))


def compute_episode_returns(batch: TensorDict) -> Tensor:
    """Compute the return of each episode of a collected batch, in order of `episode_id`."""
    if "reward" not in batch:
        raise build_missing_key_error("An episode's return", "reward", "reward")
    return Episodes.from_batch(batch).compute_returns(batch["reward"], batch.get("token_rewards", None))


def get_failed_episodes(batch: TensorDict) -> Tensor:
    """Return whether each episode has crashed or timed out, in order of `episode_id`."""
    failed = batch.get("failed", torch.zeros(len(batch), dtype=torch.bool))
    return failed[Episodes.from_batch(batch).last_row]


def _may_be_missing(key: Key) -> bool:
    return key == "reward" or key[0] in ("rewards", "metrics")


def _get_leaves(row: TensorDict) -> dict[Key, Tensor | NonTensorData]:
    """Return the entries under `get_leaf_keys`, several times faster than looking each one up."""
    leaves: dict[Key, Tensor | NonTensorData] = {}
    for name, value in row.items():
        if isinstance(value, TensorDict):
            for key, leaf in _get_leaves(value).items():
                leaves[(name, key) if isinstance(key, str) else (name, *key)] = leaf
        else:
            leaves[name] = value
    return leaves


def _are_stackable(key: Key, values: Sequence[object]) -> bool:
    """Return whether one torch call gives the result of `_cat_padded`: all are scalars or vectors of its dtype."""
    layouts = {(value.dtype, value.ndim) if isinstance(value, Tensor) else (None, 2) for value in values}
    if _may_be_missing(key):
        return layouts == {(torch.float32, 0)}
    return len(layouts) == 1 and layouts.pop()[1] < 2


def _cat_padded(key: Key, values: Sequence[Tensor | None], row_counts: Sequence[int]) -> Tensor:
    """Concatenate along dimension 0 and pad the others. Rewards and metrics are padded with NaN, other keys with 0."""
    tensors = [value for value in values if value is not None]
    dtype = max((tensor.dtype for tensor in tensors), key=lambda dtype: (dtype.is_floating_point, dtype.itemsize))
    shape = [max(lengths) for lengths in zip(*(tensor.shape[1:] for tensor in tensors), strict=True)]
    if _may_be_missing(key):
        output = tensors[0].new_full([sum(row_counts), *shape], math.nan, dtype=torch.float32)
    else:
        output = tensors[0].new_zeros([sum(row_counts), *shape], dtype=dtype)
    start = 0
    for value, row_count in zip(values, row_counts, strict=True):
        if value is not None:
            output[(slice(start, start + row_count), *map(slice, value.shape[1:]))] = value
        start += row_count
    return output
