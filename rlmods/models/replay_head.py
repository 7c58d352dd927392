"""Log-probs over the tokens that the sampler recorded: its candidates under top-k and top-p, and its top tokens."""

from typing import Self

import numpy as np
import torch
from torch import Tensor

from rlmods.models.heads import HeadInputs

NO_TOKEN = -1


class ReplayHead:
    """Computes `log_probs`, and `top_log_probs` if there are top tokens, normalized over each action's candidates.

    An action without candidates is normalized over the whole vocabulary. The head's context is `token_table`.

    Args:
        token_table: [actions, width], padded with `NO_TOKEN`: each action, its candidates, and its top tokens.
        candidate_width: The number of columns for candidates.
    """

    def __init__(self, token_table: np.ndarray, candidate_width: int) -> None:
        self.token_table = token_table
        self._candidate_width = candidate_width

    @classmethod
    def from_tokens(
        cls, actions: np.ndarray, candidates: np.ndarray, top_tokens: np.ndarray, vocabulary_size: int
    ) -> Self:
        """Build the table. A teacher's vocabulary may lack ids that the sampler's has, which are then omitted."""
        token_table = np.concatenate([actions[:, None], candidates, top_tokens], axis=1, dtype=np.int64)
        token_table[token_table >= vocabulary_size] = NO_TOKEN
        if not len(token_table):  # The scorer then computes one dummy prediction.
            token_table = np.zeros((1, token_table.shape[1]), np.int64)
        return cls(token_table, candidates.shape[1])

    @property
    def needs_whole_vocabulary(self) -> bool:
        return not (self.token_table[:, 1 : 1 + self._candidate_width] != NO_TOKEN).any(1).all()

    def restrict_vocabulary(self) -> np.ndarray:
        """Return the distinct tokens of the table, and replace each in the table by its index among them."""
        is_token = self.token_table != NO_TOKEN
        is_used = np.bincount(self.token_table[is_token]) > 0
        self.token_table = np.where(is_token, is_used.cumsum()[self.token_table] - 1, NO_TOKEN)
        return np.flatnonzero(is_used)

    def __call__(self, inputs: HeadInputs) -> dict[str, Tensor]:
        token_table = inputs.contexts[self]
        is_token = token_table != NO_TOKEN
        log_probs = inputs.log_probs.gather(1, token_table.clamp(min=0))
        end = 1 + self._candidate_width
        # The action counts once. It is missing from the candidates only if it is outside a teacher's vocabulary.
        is_counted = is_token[:, :end] & (token_table[:, :end] != token_table[:, :1])
        is_counted[:, 0] = True
        normalizer = log_probs[:, :end].masked_fill(~is_counted, -torch.inf).logsumexp(1, keepdim=True)
        log_probs = (log_probs - normalizer * is_token[:, 1:end].any(1, keepdim=True)).where(is_token, 0)
        top_log_probs = {"top_log_probs": log_probs[:, end:]} if log_probs.shape[1] > end else {}
        return {"log_probs": log_probs[:, 0], **top_log_probs}
