"""Hypothesis strategies for batches and histories."""

import torch
from hypothesis import strategies as st
from tensordict import TensorDict

from rlmods.chat.history import History
from rlmods.core.batch import append_tokens, create_empty_row, stack_rows


@st.composite
def batches(draw: st.DrawFn, max_rows: int = 8, max_branch: int = 12, vocabulary: int = 16) -> TensorDict:
    """Generate a batch whose rows form a random prefix tree.

    A row may be a duplicate or a prefix of another. Any token except the first may be an action.

    Args:
        draw: Supplied by Hypothesis.
        max_rows: The maximum number of rows.
        max_branch: The maximum number of tokens that a row appends to a prefix of an earlier row.
        vocabulary: The number of distinct token ids.
    """
    suffixes = st.lists(st.integers(0, vocabulary - 1), max_size=max_branch)
    sequences: list[list[int]] = []
    rows = []
    for _ in range(draw(st.integers(1, max_rows))):
        parent = draw(st.sampled_from([[], *sequences]))
        prefix_length = len(parent) - draw(st.integers(0, len(parent)))
        tokens = (parent[:prefix_length] + draw(suffixes)) or [0]
        sequences.append(tokens)
        # Hypothesis shrinks booleans to False, so a minimal example has actions.
        context_mask = draw(st.lists(st.booleans(), min_size=len(tokens) - 1, max_size=len(tokens) - 1))
        row = create_empty_row().select("tokens", "attention_mask", "action_mask")
        append_tokens(row, tokens, action_mask=[False, *(not is_context for is_context in context_mask)])
        row["group_id"] = draw(st.integers(0, 2))
        row["reward"] = torch.tensor(draw(st.floats(-8, 8, width=32)))
        rows.append(row)
    return stack_rows(rows)


@st.composite
def histories(draw: st.DrawFn, max_turns: int = 3) -> History:
    """Generate an optional system message and 1 to `max_turns` pairs of user and assistant messages in Unicode."""
    text = st.text(st.characters(codec="utf-8", exclude_categories=["Co", "Cs"], exclude_characters="<"), max_size=20)
    roles = ["system"] * draw(st.booleans()) + ["user", "assistant"] * draw(st.integers(1, max_turns))
    return History({"role": role, "content": draw(text)} for role in roles)
