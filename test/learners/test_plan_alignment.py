import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rlmods.learners.micro_batch_plan import MicroBatch, assign_shared_prefixes
from rlmods.learners.plan_alignment import align_plan, get_plan_shape
from rlmods.models.prefix_cache import DummyPrefix

PROMPTS = st.lists(st.lists(st.integers(1, 3), min_size=1, max_size=3), max_size=8).map(sorted)


def build_plan(prompts):
    plan = [MicroBatch([index]) for index in range(len(prompts))]
    assign_shared_prefixes(plan, [np.repeat(prompt, 50) for prompt in prompts], torch.device("cpu"))
    return plan


def list_prefixes(prefix):
    return [*list_prefixes(prefix.parent), prefix] if prefix else []


def list_passes(plan):
    """Return the kinds of the passes that `plan` runs, and check that prefixes finish innermost first."""
    passes, open_prefixes = [], []
    for micro_batch in plan:
        prefixes = list_prefixes(micro_batch.prefix)
        assert prefixes[: len(open_prefixes)] == open_prefixes
        passes += ["prefix forward"] * (len(prefixes) - len(open_prefixes)) + ["micro-batch"]
        open_prefixes = prefixes
        for prefix in micro_batch.finished_prefixes:
            assert open_prefixes.pop() is prefix
            passes.append("prefix backward")
    assert not open_prefixes
    return passes


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(PROMPTS, min_size=1, max_size=4))
def test_all_ranks_run_the_same_passes_and_each_keeps_its_rows_and_prefixes(prompts_by_rank):
    plans = list(map(build_plan, prompts_by_rank))
    shapes = list(map(get_plan_shape, plans))
    aligned_plans = [align_plan(plan, shapes, dummy_rows=[0]) for plan in plans]
    for plan, aligned_plan in zip(plans, aligned_plans, strict=True):
        assert list_passes(aligned_plan) == list_passes(aligned_plans[0])
        real_batches = sorted((item for item in aligned_plan if not item.is_dummy), key=lambda item: item.row_indices)
        for actual, expected in zip(real_batches, plan, strict=True):
            assert actual.row_indices == expected.row_indices
            prefixes = [item.tokens.tolist() for item in list_prefixes(actual.prefix) if type(item) is not DummyPrefix]
            assert expected.prefix is None or expected.prefix.tokens.tolist() in prefixes
    if len(plans) == 1:
        assert len(aligned_plans[0]) == len(plans[0])
