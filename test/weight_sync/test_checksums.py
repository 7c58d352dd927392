"""The checksum, and its comparison across the layouts of vLLM's tensor parallelism and loaders."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch import nn
from transformers import LlamaConfig

from rlmods.weight_sync.checksums import compute_checksum, compute_checksums, sum_checksums
from rlmods.weight_sync.vllm_kernel_checksums import (
    ChecksumRecorder,
    compute_parameter_checksums,
    find_stale_packed_layers,
    record_cpu_packing,
)
from rlmods.weight_sync.vllm_verification import KernelVerifier

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
PREFIX = "model.layers.0."


@given(st.lists(st.floats(width=32, allow_nan=False), max_size=20), st.sampled_from(DTYPES))
def test_the_checksum_equals_exact_integer_arithmetic(values, dtype):
    tensor = torch.tensor(values)
    patterns = tensor.to(dtype).view(torch.int32 if dtype == torch.float32 else torch.int16).tolist()
    expected = sum((bits ^ bits >> 16 if dtype == torch.float32 else bits) ** 3 for bits in patterns)
    assert int(compute_checksum(tensor, dtype)) % 2**32 == expected % 2**32


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_checksum_ignores_the_layout_but_not_opposite_changes_of_one_bit(dtype):
    weight = torch.randn(600, 500, generator=torch.Generator().manual_seed(0)).abs().to(dtype)
    checksum = sum_checksums([int(compute_checksum(weight, dtype))])
    shards = nn.functional.pad(weight.T.float(), (0, 8)).chunk(3, 1)
    assert sum_checksums(int(compute_checksum(shard, dtype)) for shard in shards) == checksum
    weight[-1, :2] = weight[-1, :2].nextafter(torch.tensor([0, 9], dtype=dtype))
    assert sum_checksums([int(compute_checksum(weight, dtype))]) != checksum


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_gpu_and_a_cpu_compute_the_same_checksum(dtype):
    weight = torch.randn(3000, 3000, generator=torch.Generator().manual_seed(0))
    assert int(compute_checksum(weight.cuda(), dtype)) == int(compute_checksum(weight, dtype))


def test_a_load_without_recording_computes_no_checksum():
    model, weights = SimpleNamespace(load_weights=dict), {"weight": torch.ones(3)}
    recorder = ChecksumRecorder(model, torch.bfloat16, torch.device("cpu"))
    for is_enabled in (True, False, True):
        recorder.reset(is_enabled)
        assert model.load_weights(weights.items())["weight"] is weights["weight"]
        assert recorder.checksums == ({"weight": compute_checksum(torch.ones(3), torch.bfloat16)} if is_enabled else {})


def load_two_workers(weights):
    """Imitate vLLM: shard queries, replicate keys and norms, transform `A_log`, and quantize layer 1."""
    shards = []
    for queries in weights[f"{PREFIX}q_proj.weight"].chunk(2):
        fused = nn.ParameterDict({"weight": torch.cat([queries, weights[f"{PREFIX}k_proj.weight"]])})
        fused.output_partition_sizes = [2, 2]
        layer = nn.ParameterDict({"A": -weights[f"{PREFIX}A_log"].exp()})
        layer.add_module("qk_proj", fused)
        quantized = nn.ParameterDict({"weight": weights["model.layers.1.weight"].to(torch.float8_e4m3fn)})
        model = nn.ParameterDict({"norm": weights["norm"]})
        model.add_module("layers", nn.ModuleList([layer, quantized]))
        shards.append(compute_parameter_checksums(model, torch.bfloat16))
    return shards


def test_kernel_verification_allows_sharding_transforms_and_quantization_but_no_stale_shard(tmp_path):
    torch.manual_seed(0)
    shapes = {f"{PREFIX}q_proj.weight": (4, 3), f"{PREFIX}k_proj.weight": (2, 3), f"{PREFIX}A_log": (3,)}
    shapes |= {"model.layers.1.weight": (2, 2), "norm": (3,)}
    initial, trained = ({name: torch.randn(shape) for name, shape in shapes.items()} for _ in range(2))
    save_file(initial, tmp_path / "model.safetensors")
    verifier = KernelVerifier(str(tmp_path), LlamaConfig(), torch.bfloat16, load_two_workers(initial))
    expected = compute_checksums(trained.items(), torch.bfloat16)
    assert verifier.find_mismatches(expected, load_two_workers(trained)) == []
    assert verifier.skipped_groups == ["the vectors of layer 0", "the matrices of layer 1"]
    one_stale_worker = [load_two_workers(trained)[0], load_two_workers(initial)[1]]
    mismatches = verifier.find_mismatches(expected, one_stale_worker)
    assert mismatches == ["the matrices of layer 0", "the vectors outside the decoder layers"]


@pytest.mark.vllm
@pytest.mark.skipif(torch.cuda.is_available(), reason="Only vLLM's CPU back end packs weights.")
def test_a_stale_packed_copy_is_detected(monkeypatch):
    from vllm.model_executor.layers import utils

    monkeypatch.setattr(utils, "dispatch_cpu_unquantized_gemm", utils.dispatch_cpu_unquantized_gemm)
    record_cpu_packing()
    model = nn.ModuleDict({"lm_head": nn.Linear(32, 32).requires_grad_(False)})
    utils.dispatch_cpu_unquantized_gemm(model.lm_head, remove_weight=False)
    assert find_stale_packed_layers(model) == []
    model.lm_head.weight[0, 0] += 1
    assert find_stale_packed_layers(model) == ["lm_head"]
