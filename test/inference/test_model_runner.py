"""The model runner alone, driven by a scheduler with no event loop."""

import random
from concurrent.futures import Future
from dataclasses import replace

import numpy as np
import pytest
import torch
from hybrid_models import HYBRID_FAMILIES, build_hybrid_policy
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime import interpreter

from rlmods import Sampling
from rlmods.core.stopping import StopConditions
from rlmods.inference import model_runner
from rlmods.inference.model_runner import PagedModelRunner, build_sampling_inputs
from rlmods.inference.request import Request
from rlmods.inference.scheduler import Scheduler, SchedulerConfig
from rlmods.kernels.tree_attention import BlockedTreeAttention
from rlmods.testing import tiny_policy

HOST_READS = {"_local_scalar_dense", "nonzero", "masked_select", "is_nonzero", "equal", "_unique2"}


class OperatorTrace(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        self.calls.append((operator.overloadpacket.__name__, describe_arguments((args, kwargs, result))))
        return result


def describe_arguments(arguments):
    return [tuple(leaf.shape) if isinstance(leaf, torch.Tensor) else leaf for leaf in tree_leaves(arguments)]


def build_request(prompt, max_new_tokens=8, **options):
    sampling = Sampling(max_new_tokens=max_new_tokens, **options)
    return Request(np.array(prompt), sampling, StopConditions(sampling, (), None), Future())


def build_runner(policy, use_cuda_graphs=False):
    runner = PagedModelRunner(policy.create_sampling_runner, policy.backend.layers, 1000, True, use_cuda_graphs)
    runner.load_weights()
    return runner


def test_consecutive_schedules_run_without_reading_their_tokens():
    policy = tiny_policy("qwen2")
    prompt = list(range(5, 20))
    runner = build_runner(policy)
    scheduler = Scheduler(SchedulerConfig(1000, max_prefill_tokens=6, decode_steps=16))
    scheduler.add(build_request(prompt, 12, temperature=0))
    outputs = [runner.execute(scheduler.schedule()) for _ in range(5)]
    expected = policy.model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=12)[0, 15:]
    assert [len(output) for output in outputs] == [0, 0, 4, 4, 4]
    assert torch.cat([output[:, 0, 0] for output in outputs[2:]]).tolist() == expected.tolist()


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2", "qwen3_next", "llama4_text"])
def test_a_decode_step_has_fixed_shapes_and_no_host_read(emulated_gpu, family, monkeypatch):
    """Steps of different rows, lengths and sampling settings must issue the same operators and kernel launches."""
    traces = []

    def fail_on_host_read(*_, **__):
        raise AssertionError("A decode step read a tensor on the host.")

    class TracingGraphs:
        def __init__(self, device):
            self.clear = lambda: None

        def run(self, function, inputs, variant):
            assert variant == (family == "gpt2") * (128 + 8)

            def record_launch(kernel, *args, grid, warmup, **kwargs):
                trace.calls.append((kernel.fn.__name__, describe_arguments((grid, args, kwargs))))

            with monkeypatch.context() as patch, OperatorTrace() as trace:
                patch.setattr(interpreter.InterpretedFunction, "run", record_launch)
                for method in "tolist", "numpy", "cpu":
                    patch.setattr(torch.Tensor, method, fail_on_host_read)
                patch.setattr(torch.Tensor, "new_empty", torch.Tensor.new_zeros)  # No kernel fills them.
                output = function(inputs)
            traces.append(trace.calls)
            return output

    monkeypatch.setattr(model_runner, "CUDAGraphCache", TracingGraphs)
    emulated_gpu.kernels = replace(emulated_gpu.kernels, tree_attention=BlockedTreeAttention)
    build_policy = build_hybrid_policy if family in HYBRID_FAMILIES else tiny_policy
    policy = build_policy(family, compile=False)
    runner = build_runner(policy, use_cuda_graphs=True)
    scheduler = Scheduler(SchedulerConfig(1000, decode_steps=16, state_size=len(policy.backend.layers.states)))
    scheduler.add(build_request(range(3, 40), 8))
    nucleus = {"top_p": 0.9, "replay_candidates": family == "gpt2"}
    for length, options in [(1, {}), (8, nucleus), (6, {"temperature": 0})]:
        scheduler.add(build_request([length] * length, length, **options))
    for _ in range(2):
        runner.execute(scheduler.schedule())
    names = [name for name, _ in traces[0]]
    assert len(traces) == 7 and all(trace == traces[0] for trace in traces)
    assert not HOST_READS.intersection(names)
    launch_counts = [names.count(f"{name}_kernel") for name in ("decode_attention", "decode_scan", "grouped_matmul")]
    assert launch_counts == {"qwen3_next": [1, 2, 6], "llama4_text": [2, 0, 4]}.get(family, [2, 0, 0])
    assert names.count("sample_tokens_kernel") == 1 and "_grouped_mm" not in names


def test_the_uniform_samples_are_those_of_the_requests_own_generator():
    requests = [build_request([1], seed=seed) for seed in (0, 2**62 + 1)]
    inputs = [build_sampling_inputs(requests, [3, 2], row_count=4) for _ in range(2)]
    for row, (request, count) in enumerate(zip(requests, [3, 2], strict=True)):
        generator = random.Random(request.sampling.seed)
        expected = np.float32([generator.random() for _ in range(2 * count)])
        assert np.concatenate([step_inputs[:count, 0, row] for step_inputs in inputs]).tolist() == expected.tolist()
