import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rlmods.core.micro_batches import partition_by_rank

SCRIPT = """
import os, sys, torch
from functools import partial
from rlmods import Learner, Run
from rlmods.collectors import Collector
from rlmods.envs import ChatEnv, Reward
from rlmods.objectives import GroupAdvantage, GRPOLoss
from rlmods.testing import random_batch, tiny_policy

rank = int(os.environ.get("RANK", 0))
world_size = int(os.environ.get("WORLD_SIZE", 1))
policy = tiny_policy()
reward_calls = []
reward = Reward(lambda completions: reward_calls.append(1) or list(map(len, completions)))
env = ChatEnv(list("abcde"), [reward])
collector = Collector(env, policy, prompts_per_step=2, group_size=4, max_new_tokens=8)
learner = Learner(policy, GRPOLoss(kl_coef=0.1), partial(torch.optim.SGD, lr=0.1), micro_batch_tokens=30)
with Run(f"run-{world_size}") as run:
    for batch in collector:
        run.log(learner.step(GroupAdvantage()(learner.score(batch))))
        collector.update_weights(learner)
    run.log(learner.step(learner.score(batch[:1].set("advantage", batch["action_mask"][:1].float()))))
    local_batch = random_batch()
    if world_size > 1:
        local_batch = local_batch[3:] if rank else local_batch[:3]
    run.log(learner.step(learner.score(local_batch)))
    run.save(learner=learner)
torch.save((run.metrics, policy.state_dict(), len(reward_calls)), f"{world_size}-{rank}.pt")
"""


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=9), min_size=1, max_size=20), st.integers(1, 5))
def test_rank_partitions_cover_the_rows_and_are_balanced(rows, world_size):
    def count_distinct_tokens(row_indices):
        return len({tuple(rows[row][:end]) for row in row_indices for end in range(1, len(rows[row]) + 1)})

    partitions = partition_by_rank(list(map(np.array, rows)), [[row] for row in range(len(rows))], world_size, True)
    partitions = [[row for (row,) in partition] for partition in partitions]
    assert len(partitions) == world_size and sorted(row for partition in partitions for row in partition) == list(
        range(len(rows))
    )
    assert max(map(count_distinct_tokens, partitions)) <= count_distinct_tokens(
        range(len(rows))
    ) / world_size + 2 * max(map(len, rows))


def test_equal_groups_are_not_split_across_ranks():
    rows = [np.array([group] * 50 + [completion_token] * 5) for completion_token in range(4) for group in range(6)]
    partitions = partition_by_rank(rows, [[row] for row in range(24)], 3, True)
    assert [sorted(int(rows[row][0]) for (row,) in partition) for partition in partitions] == [
        [group] * 4 + [group + 1] * 4 for group in (0, 2, 4)
    ]


EDGE_CASE_SCRIPT = """
import os, random, torch
from contextlib import suppress
from functools import partial
from pathlib import Path
from torch.distributed import barrier
from rlmods import Learner, Run
from rlmods.collectors import Collector
from rlmods.envs import ChatEnv, Reward
from rlmods.objectives import ConstantLength, GroupAdvantage, GRPOLoss, SequenceMean, TokenMean
from rlmods.testing import random_batch, tiny_policy

rank = int(os.environ["RANK"])

def run_step(loss, batch):
    policy = tiny_policy("gpt2")
    learner = Learner(policy, loss, partial(torch.optim.SGD, lr=1.0), max_grad_norm=None, micro_batch_tokens=30)
    policy.train()
    return learner.step(batch), list(policy.parameters())

unpadded = random_batch().rename_key_("advantage", "custom_advantage")
unpadded["reward"][4] = torch.nan
padded = unpadded.apply(lambda values: torch.nn.functional.pad(values, (5, 0)) if values.ndim == 2 else values)
padded["custom_advantage"] = padded["custom_advantage"].where(padded["action_mask"], torch.nan)
for reducer in TokenMean(), SequenceMean(), ConstantLength(12):
    loss = GRPOLoss(reducer=reducer, kl_coef=0.1, drop_truncated=True).set_keys(advantage="custom_advantage")
    direct_policy = tiny_policy("gpt2")
    loss(direct_policy(unpadded.copy()))["loss"].backward()
    expected = [weight - weight.grad for weight in direct_policy.parameters()]
    for local_batch in padded, [padded[:1], padded[1:]][rank], [padded[:0], padded][rank], padded[rank::2]:
        torch.testing.assert_close(run_step(loss, local_batch)[1], expected, atol=1e-5, rtol=0)
padded["action_mask"].zero_()
metrics, _ = run_step(loss, padded)
assert metrics["loss"] == metrics["grad_norm"] == 0

class FullDisk:
    def state_dict(self):
        raise OSError("disk full")

def train(run_dir, stop_step=None):
    policy = tiny_policy()
    random.seed(rank)
    reward = Reward(lambda completions: [sum(text.encode()) * random.random() for text in completions])
    env = ChatEnv(list("abcdefgh"), [reward])
    collector = Collector(env, policy, prompts_per_step=2, group_size=2, max_new_tokens=4, epochs=2)
    learner = Learner(policy, GRPOLoss(), partial(torch.optim.AdamW, lr=1e-2))
    with Run(run_dir, keep_checkpoints=1) as run:
        run.resume(collector=collector, learner=learner)
        for batch in collector:
            run.log(learner.step(GroupAdvantage()(batch)) | {"prompts": batch["prompt_id"]})
            collector.update_weights(learner)
            if run.step == stop_step:
                break
        run.save(collector=collector, learner=learner)
        run.log({})
        with suppress(OSError):
            run.save(learner=learner, disk=FullDisk())
    barrier()
    return run.metrics, policy.state_dict()

uninterrupted = train("uninterrupted")
assert [train("interrupted", stop_step)[0][-1]["step"] for stop_step in (3, 4)] == [4, 5]
assert Path("interrupted/checkpoints/step-000004").exists()
torch.testing.assert_close(train("interrupted"), uninterrupted, atol=0, rtol=0)
Path(f"passed-{rank}").touch()
barrier()

env = ChatEnv(list("ab"), [Reward(lambda completions: [1 / (1 - rank)] * len(completions))])
list(Collector(env, tiny_policy(), max_new_tokens=2))
"""

LAUNCHERS = {
    # Without --multi_gpu, accelerate starts only one process on a CPU. With it, it calls torchrun's API.
    "accelerate": ["launch", "--multi_gpu", "--num_processes=2", "--main_process_port=0"],
    "torchrun": ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"],
}


@pytest.fixture(scope="module", params=["accelerate", pytest.param("torchrun", marks=pytest.mark.slow)])
def launch(request, tmp_path_factory):
    """Run both scripts on two ranks. Return the output directory and the finished launcher."""
    directory = tmp_path_factory.mktemp(request.param)
    (directory / "script.py").write_text(SCRIPT + EDGE_CASE_SCRIPT)
    command = [Path(sys.executable).with_name(request.param), *LAUNCHERS[request.param], "script.py"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True, timeout=300)
    return directory, result


def test_a_plain_script_under_a_launcher_gives_the_weights_of_one_process(launch):
    directory, result = launch
    assert (directory / "2-0.pt").exists(), result.stderr
    exec(SCRIPT, {})
    single_process = torch.load("1-0.pt")
    ranks = [torch.load(directory / f"2-{rank}.pt") for rank in range(2)]
    for rank in ranks:
        torch.testing.assert_close(rank[:2], single_process[:2], atol=1e-5, rtol=1e-4)
    assert [rank[2] for rank in (single_process, *ranks)] == [5, 3, 2]  # Each group is sampled once.
    assert len((directory / "run-2/metrics.jsonl").read_text().splitlines()) == 5


def test_under_a_launcher_uneven_batches_and_resumes_are_exact_and_errors_propagate(launch):
    directory, result = launch
    assert (directory / "passed-0").exists() and (directory / "passed-1").exists(), result.stderr
    assert result.returncode and "raised ZeroDivisionError" in result.stderr
