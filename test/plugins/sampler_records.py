"""Checks a sampler's candidates and top tokens against transformers' logits processors, and builds routing records."""

import numpy as np
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from rlmods.collectors import Collector
from rlmods.core.batch import stack_objects
from rlmods.core.token_records import TokenRecord
from rlmods.envs import ChatEnv, Dialogue

TEMPERATURE = 0.7


def reply_forever(episode):
    yield
    while True:
        yield "Again"


def compute_filtered_log_probs(model, row, top_k=None, top_p=1.0):
    """Return the sampling distribution at each action of `row`, [actions, vocabulary size], with gradients."""
    tokens = row["tokens"][row["attention_mask"]]
    logits = model(tokens[None]).logits[0, :-1][row["action_mask"][1 : len(tokens)]] / TEMPERATURE
    if top_k or top_p < 1:
        logits = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or 128)(None, logits))
    return logits.log_softmax(1)


def assert_records_match_model(sampler, policy, env=None, stop=(), **filters):
    """Collect episodes of several turns, and compare the sampler and `policy` with the model. Return the batch."""
    env = env or ChatEnv(["Why?"], [Dialogue(reply_forever)], max_turns=3)
    options = {"temperature": TEMPERATURE, "max_new_tokens": 8, "end_tokens": range(3, 100), "stop": stop}
    (batch,) = Collector(env, sampler, group_size=3, top_log_probs=4, **options, **filters)
    assert batch["turns"].max() > 1
    assert ("sample_candidates" in batch) == bool(filters)
    scored = policy(batch.copy(), request=["top_log_probs"])
    expected_loss = 0
    for row in scored:
        mask = row["action_mask"]
        expected = compute_filtered_log_probs(policy.model, row, **filters)
        expected_actions = expected.gather(1, row["tokens"][mask, None])[:, 0]
        expected_top = expected.topk(row["top_log_probs"].shape[1]).values
        torch.testing.assert_close(row["sample_log_probs"][mask], expected_actions, atol=1e-4, rtol=0)
        torch.testing.assert_close(row["log_probs"][mask], expected_actions, atol=1e-4, rtol=0)
        torch.testing.assert_close(row["sample_top_log_probs"][mask], expected_top, atol=1e-4, rtol=0)
        expected_top = expected_top.where(expected_top.isfinite(), 0)
        torch.testing.assert_close(row["top_log_probs"][mask], expected_top, atol=1e-4, rtol=0)
        expected_loss += expected_actions.sum() + expected_top.sum() / 4
        if filters:
            record = row["sample_candidates"]
            assert np.flatnonzero(record.counts).tolist() == mask.nonzero()[:, 0].tolist()
            assert record.counts[record.counts > 0].tolist() == expected.isfinite().sum(1).tolist()
    weights = list(policy.model.parameters())
    gradients = torch.autograd.grad(scored["log_probs"].sum() + scored["top_log_probs"].sum() / 4, weights)
    torch.testing.assert_close(gradients, torch.autograd.grad(expected_loss, weights), atol=2e-3, rtol=1e-3)
    return batch


def select_experts(tokens):
    """Return [tokens, layers, 2]: a routing that depends only on each token and its position."""
    first = (tokens + torch.arange(len(tokens)))[:, None] + torch.arange(2)
    return torch.stack([first, first + 1 + tokens[:, None] % 3], 2) % 4


def add_routing(batch):
    rows = [row["tokens"][row["attention_mask"]] for row in batch]
    records = (
        TokenRecord(np.int32([0, *[1] * (len(row) - 1)]), select_experts(row[:-1]).numpy().astype(np.uint8))
        for row in rows
    )
    return batch.set("sample_experts", stack_objects(records))
