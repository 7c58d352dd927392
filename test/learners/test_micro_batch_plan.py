import numpy as np
import torch

from rlmods.learners.micro_batch_plan import MicroBatch, assign_shared_prefixes


def build_plan(prompts):
    plan = [MicroBatch([index]) for index in range(len(prompts))]
    assign_shared_prefixes(plan, list(map(np.array, prompts)), torch.device("cpu"))
    return plan


def test_each_prefix_finishes_after_its_last_micro_batch_and_before_its_parent():
    system_prompt = [1] * 100
    plan = build_plan([system_prompt + [2] * 60] * 2 + [system_prompt + [3] * 70] * 2)
    assert [len(micro_batch.prefix.tokens) for micro_batch in plan] == [160, 160, 170, 170]
    finished_lengths = [[len(prefix.tokens) for prefix in micro_batch.finished_prefixes] for micro_batch in plan]
    assert finished_lengths == [[], [160], [], [170, 100]]
    assert plan[0].prefix.parent is plan[3].prefix.parent is plan[3].finished_prefixes[1]


def test_a_prefix_that_saves_less_than_one_pass_is_not_cached():
    assert build_plan([[1] * 10] * 2) == [MicroBatch([0]), MicroBatch([1])]
