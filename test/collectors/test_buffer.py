import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlmods import InputError
from rlmods.collectors import ReplayBuffer
from rlmods.collectors.dynamic_sampling import mark_dropped
from rlmods.testing import random_batch


def drain_episode_ids(buffer):
    return [minibatch["episode_id"].tolist() for minibatch in buffer.drain()]


@given(st.integers(1, 20), st.integers(1, 3))
def test_drain_yields_each_complete_group_once_per_pass(batch_size, passes):
    buffer = ReplayBuffer(batch_size, passes=passes)
    buffer.extend(random_batch(5, 3)[[*range(0, 15, 2), *range(1, 15, 2)]])
    minibatches = drain_episode_ids(buffer)
    assert sorted(row for rows in minibatches for row in rows) == sorted([*range(15)] * passes)
    assert len(buffer) == 0
    assert all(len(rows) == 3 * len({row // 3 for row in rows}) <= max(batch_size, 3) for rows in minibatches)


def test_capacity_evicts_the_oldest_groups_and_sampling_keeps_them():
    buffer = ReplayBuffer(capacity=7)
    with pytest.raises(InputError, match="empty"):
        buffer.sample()
    buffer.extend(random_batch(4, 2))
    buffer.extend(random_batch(1, 3, max_length=40).set("group_id", [9, 9, 9]))
    assert sorted(buffer.sample()["group_id"].tolist()) == [2, 2, 3, 3, 9, 9, 9]
    assert len(buffer) == 7


def test_state_restores_the_rows_and_their_order():
    buffer = ReplayBuffer(4)
    restored = ReplayBuffer(4, seed=5)
    buffer.extend(random_batch(6, 2))
    restored.load_state_dict(buffer.state_dict())
    assert all((a == b).all() for a, b in zip(buffer.drain(), restored.drain(), strict=True))


def test_a_group_is_evicted_when_one_of_its_tokens_is_too_stale():
    batch = random_batch(groups=3)
    buffer = ReplayBuffer(max_version_lag=2)
    batch["policy_version"] = (batch["group_id"][:, None] + 4) * batch["action_mask"]
    batch["policy_version"][0, batch["action_mask"][0].nonzero()[0]] = 3
    buffer.extend(batch)
    assert buffer.sample()["group_id"].unique().tolist() == [1, 2]
    assert buffer.evicted == 4
    buffer.evict(8)
    assert buffer.sample()["group_id"].tolist() == [2] * 4
    assert buffer.evicted == 8


def test_groups_are_sampled_in_proportion_to_their_priority():
    buffer = ReplayBuffer(4, priority=lambda group: [1, 0, 3][group["group_id"][0]])
    buffer.extend(random_batch(groups=3).select("group_id"))
    sampled_group_ids = [int(buffer.sample()["group_id"].unique()) for _ in range(1000)]
    assert sampled_group_ids.count(1) == 0
    assert 700 < sampled_group_ids.count(2) < 800


def test_stored_groups_without_the_dropped_key_are_joined_with_new_ones():
    previous = ReplayBuffer()
    previous.extend(random_batch(groups=1))
    buffer = ReplayBuffer()
    buffer.load_state_dict(previous.state_dict())
    buffer.extend(mark_dropped(random_batch(groups=1), True))
    (minibatch,) = buffer.drain()
    assert sorted(minibatch["dropped"].tolist()) == [False] * 4 + [True] * 4
    assert minibatch["action_mask"].any(1).tolist() == (~minibatch["dropped"]).tolist()
