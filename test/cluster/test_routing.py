from collections import Counter
from contextlib import ExitStack

import pytest

from rlmods.cluster.routing import RoutedConversation, Router

ALL_REPLICAS = [0, 1, 2, 3]


@pytest.fixture
def start_request():
    with ExitStack() as requests:
        yield lambda router, prompt, live_indices=ALL_REPLICAS: requests.enter_context(
            router.route_request(prompt, 10, None, live_indices)
        )


def test_each_group_uses_one_replica_and_groups_are_balanced(start_request):
    router = Router("prefix", 4)
    replicas = [{start_request(router, [group]) for _ in range(8)} for group in range(8)]
    assert all(len(indices) == 1 for indices in replicas)
    assert Counter(min(indices) for indices in replicas) == dict.fromkeys(ALL_REPLICAS, 2)


def test_a_group_uses_one_replica_when_its_prompts_differ():
    router = Router("prefix", 4)
    conversations = [RoutedConversation(episode // 4) for episode in range(8)]
    for episode, conversation in enumerate(conversations):
        with router.route_request([1, 2, episode], 10, conversation, ALL_REPLICAS) as replica:
            assert replica == episode // 4


def test_identical_prompts_still_use_every_replica(start_request):
    router = Router("prefix", 4)
    counts = Counter(start_request(router, [7]) for _ in range(1024))
    assert len(counts) == 4
    assert max(counts.values()) <= 256 + 64


def test_turns_use_one_replica_until_it_dies():
    router = Router("prefix", 4)
    conversation = RoutedConversation()

    def route_turn(prompt, live_indices):
        with router.route_request(prompt, 10, conversation, live_indices) as replica:
            return replica

    assert [route_turn([1] * length, ALL_REPLICAS) for length in (1, 2, 3)] == [0, 0, 0]
    assert [route_turn([1] * length, [1, 2]) for length in (4, 5)] == [1, 1]


@pytest.mark.parametrize(
    ("strategy", "expected"), [("requests", [0, 1, 0, 1]), ("round_robin", [0, 1, 0, 1]), ("cache", [0, 1, 1, 1])]
)
def test_load_based_strategies(strategy, expected, start_request):
    router = Router(strategy, 2)
    assert [start_request(router, [1] * length, [0, 1]) for length in (100, 5, 5, 5)] == expected
