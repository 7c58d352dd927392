"""The reference model, which computes `ref_log_probs`."""

from hashlib import blake2b

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from rlmods.core.batch import Key
from rlmods.core.protocols import HasTokenizer, StateDict
from rlmods.core.token_records import EXPERTS_KEY
from rlmods.learners.micro_batch_runner import MicroBatchRunner
from rlmods.learners.module_access import get_marked_tokens, move_module, resolve_module_key
from rlmods.models.base import ModelWrapper
from rlmods.models.teacher import PADDING_LOG_PROB, check_same_vocabulary, replace_padding_ids
from rlmods.models.trainable_state import copy_weights, get_trainable_parameters, swap_parameters
from rlmods.utils.interfaces import implements
from rlmods.utils.prefixes import unpad_rows


class ReferenceModel:
    """A separate frozen model, or the policy with a snapshot of its initial trainable weights.

    Args:
        policy: The policy that is being trained.
        model: The separate model. With None, the policy's trainable weights are copied now.
        runner: Runs the forward passes.
        log_probs_key: The output key of a plain TensorDict module.
        use_cache: Keep each row's log-probs in host memory, for data that is repeated.
    """

    def __init__(
        self, policy: nn.Module, model: nn.Module | None, runner: MicroBatchRunner, log_probs_key: Key, use_cache: bool
    ) -> None:
        if implements(policy, HasTokenizer) and implements(model, HasTokenizer):
            check_same_vocabulary(policy, model, "reference")
        self._module = (model or policy).eval()
        self._runner = runner
        self._log_probs_key = resolve_module_key(self._module, "log_probs", log_probs_key)
        # A wrapper's heads and critic do not affect its log-probs.
        self._policy_model = policy.model if isinstance(policy, ModelWrapper) else policy
        trainable_weights = {} if model else get_trainable_parameters(self._policy_model)
        self._initial_weights = {name: weight.detach().clone() for name, weight in trainable_weights.items()}
        self._cache: dict[int, Tensor] | None = {} if use_cache else None  # By row hash, for action tokens only.

    def get_log_probs(self, batch: TensorDict) -> Tensor:
        """Return the [B, T] reference log-probs, computing only the rows that are not cached."""
        if self._cache is None:
            return self.compute_log_probs(batch)
        action_mask = batch[resolve_module_key(self._module, "action_mask")].bool()
        row_hashes = self._hash_rows(batch)
        missing_rows = [index for index, row_hash in enumerate(row_hashes) if row_hash not in self._cache]
        if missing_rows:
            for index, log_probs in zip(missing_rows, self.compute_log_probs(batch[missing_rows]), strict=True):
                self._cache[row_hashes[index]] = log_probs[action_mask[index]].cpu()
        values = torch.cat([self._cache[row_hash] for row_hash in row_hashes]).to(action_mask.device)
        return values.new_zeros(action_mask.shape).masked_scatter(action_mask, values)

    def move_to(self, device: torch.device) -> None:
        move_module(self._module, device)
        self._initial_weights = {name: value.to(device) for name, value in self._initial_weights.items()}

    def state_dict(self) -> StateDict:
        cache = self._cache or {}
        return {
            "start": self._initial_weights,
            "lengths": {row_hash: len(values) for row_hash, values in cache.items()},
            "log_probs": torch.cat([torch.zeros(0), *cache.values()]),
        }

    def load_state_dict(self, state: StateDict) -> None:
        copy_weights(self._initial_weights, state["start"])
        lengths = state["lengths"]
        if self._cache is not None and lengths:
            self._cache = dict(zip(lengths, state["log_probs"].split(list(lengths.values())), strict=True))

    def compute_log_probs(self, batch: TensorDict) -> Tensor:
        """Return the [B, T] reference log-probs, without reading or filling the cache."""
        batch = batch.exclude(resolve_module_key(self._module, EXPERTS_KEY))  # The reference has its own routing.
        if not self._initial_weights:
            batch, is_padding_id = replace_padding_ids(batch, self._module)
            (log_probs,) = self._runner.compute_outputs(self._module, batch, [self._log_probs_key])
            if is_padding_id is None:
                return log_probs
            action_mask = batch[resolve_module_key(self._module, "action_mask")].bool()
            return log_probs.masked_fill(is_padding_id & action_mask, PADDING_LOG_PROB)
        with swap_parameters(self._policy_model, self._initial_weights):
            (log_probs,) = self._runner.compute_outputs(self._module, batch, [self._log_probs_key])
        if isinstance(self._module, ModelWrapper):
            self._module.backend.weights.refresh()  # Requests in flight compute with the same bf16 weights.
        return log_probs

    def _hash_rows(self, batch: TensorDict) -> list[int]:
        """Return a 63-bit hash of all the inputs of each row's log-probs."""
        attention_mask = batch[resolve_module_key(self._module, "attention_mask")]
        keys = [resolve_module_key(self._module, key) for key in ("action_mask", "encoder_mask", "temperature")]
        tensors = [get_marked_tokens(self._module, batch), *(batch[key] for key in keys if key in batch)]
        columns = [
            unpad_rows(tensor.view(len(batch), -1).expand_as(attention_mask), attention_mask) for tensor in tensors
        ]
        digests = (blake2b(b"".join(map(bytes, row)), digest_size=8).digest() for row in zip(*columns, strict=True))
        return [int.from_bytes(digest) >> 1 for digest in digests]
