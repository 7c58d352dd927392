"""FSDP with one rank, in this process, where the GPU's kernels can be emulated."""

from functools import partial

import pytest
import torch
import torch.distributed as dist

from rlmods import Learner, Parallel, make_batch
from rlmods.distributed.mesh import DeviceMeshes
from rlmods.kernels.selection import Kernels
from rlmods.kernels.varlen_attention import VarlenTreeAttention
from rlmods.learners.sharded import ShardedLearner
from rlmods.objectives import SFTLoss
from rlmods.testing import tiny_policy


@pytest.fixture
def meshes():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield DeviceMeshes(Parallel(), torch.device("cpu"))
    dist.destroy_process_group()


@pytest.mark.filterwarnings("error:.*is disabled")
def test_sharded_layers_share_one_compiled_graph_that_reads_the_cached_prompt(emulated_gpu, meshes):
    emulated_gpu.kernels = Kernels(tree_attention=VarlenTreeAttention)
    batch = make_batch([list(range(3, 90))] * 2, [[5, 6, 7, 8], [9, 10, 11, 12, 13]])
    builders = [(Learner, False), *((partial(ShardedLearner, meshes, reshard_layers=x), True) for x in (True, False))]
    norms = []
    for build_learner, compiles in builders:
        policy = tiny_policy(precision="bf16", compile=compiles)
        learner = build_learner(policy, SFTLoss(), partial(torch.optim.SGD, lr=0.1), micro_batch_tokens=1)
        norms.append([learner.step(batch)["grad_norm"] for _ in range(2)])
    torch.testing.assert_close(norms[1:], [norms[0]] * 2, atol=0, rtol=0.03)
    assert len(emulated_gpu.graphs) == 1 and policy.describe_kernels()["layers"] == "compiled"
