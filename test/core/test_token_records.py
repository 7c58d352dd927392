from itertools import chain

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from rlmods import Reply, cat_batches, load_batch, save_batch
from rlmods.collectors import Collector, ReplayBuffer
from rlmods.core.token_records import TokenRecord, join_records
from rlmods.envs import ChatEnv, Dialogue
from rlmods.testing import ScriptedSampler, tiny_policy


def to_record(entries):
    return TokenRecord(np.array(list(map(len, entries)), np.int32), np.array([*chain(*entries)], np.int32))


@given(st.lists(st.lists(st.integers(0, 99), max_size=3), max_size=8), st.integers(0, 8), st.integers(0, 3))
def test_operations_match_those_on_nested_lists(entries, split, gap):
    record = to_record(entries)
    first, second = record.slice_tokens(0, split), record.slice_tokens(split, len(entries))
    joined = join_records([(first.token_count, first), (len(entries) + gap, second)])
    assert joined == to_record(entries[:split] + [[]] * gap + entries[split:])
    padded = record.to_padded(np.arange(len(entries) + 2)[::-1], 3, np.array(-1))
    assert padded.tolist() == [row + [-1] * (3 - len(row)) for row in reversed([*entries, [], []])]


def test_records_survive_files_and_buffer_checkpoints():
    policy = tiny_policy()
    (recorded,) = Collector(ChatEnv(["a", "b"]), policy, group_size=2, max_new_tokens=3, top_k=4, top_log_probs=2)
    (unrecorded,) = Collector(ChatEnv(["c"]), policy, group_size=2, max_new_tokens=3)
    batch = cat_batches([recorded, unrecorded.set("group_id", unrecorded["group_id"] + 2)])
    save_batch(batch, "batch.jsonl")
    buffer, restored = ReplayBuffer(), ReplayBuffer()
    buffer.extend(batch)
    restored.load_state_dict(buffer.state_dict())
    for key in "sample_candidates", "sample_top_tokens":
        assert list(load_batch("batch.jsonl")[key]) == [*recorded[key], None, None]
    (drained,), (expected,) = restored.drain(), buffer.drain()
    assert list(drained["sample_candidates"]) == list(expected["sample_candidates"])
    assert policy.log_probs(drained).allclose(drained["sample_log_probs"], atol=1e-4)


class RoutingSampler(ScriptedSampler):
    """Reports each input token as its own expert."""

    async def sample(self, prompt, sampling) -> Reply:
        completion = await super().sample(prompt, sampling)
        inputs = np.array([*prompt, *completion.tokens][max(sampling.recorded_length - 1, 0) : -1])
        completion.records["sample_experts"] = TokenRecord(np.ones(len(inputs), np.int32), inputs)
        return completion


def test_routing_covers_the_prompts_and_the_forced_tokens_of_all_turns():
    def reply_once(episode):
        yield
        yield "Again"

    sampler = RoutingSampler(["<think>a long thought", "No S", "abcdefghijkSTOP", "TOP here"])
    env = ChatEnv(["Why?"], [Dialogue(reply_once)], max_turns=3)
    (batch,) = Collector(env, sampler, group_size=1, max_new_tokens=40, max_reasoning_tokens=12, stop="STOP")
    assert len(sampler.prompts) == 4
    for row in batch:
        tokens = row["tokens"][row["attention_mask"]].tolist()
        assert row["sample_experts"] == to_record([[], *([token] for token in tokens[:-1])])
