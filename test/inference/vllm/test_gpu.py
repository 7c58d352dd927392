"""vLLM on GPUs. Weights are sent by NCCL between two GPUs, and by CUDA IPC within one."""

import pytest

import rlmods
from rlmods.collectors import Collector
from rlmods.envs import ChatEnv
from rlmods.testing import tiny_model, tiny_tokenizer

pytestmark = [pytest.mark.gpu, pytest.mark.vllm, pytest.mark.filterwarnings("error:.*sends files")]


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"share_devices": True}, 0.1),
        ({"fp8": True}, 0.5),
        ({"workers": 1, "share_devices": True}, 0.1),
        ({"workers": 1, "share_devices": True, "lora": {"rank": 8}}, 0.1),
        pytest.param({"workers": 1, "max_staleness": 1}, 0.1, marks=pytest.mark.multi_gpu),
        pytest.param({"workers": 2, "replica_devices": 2, "share_devices": True}, 0.1, marks=pytest.mark.multi_gpu),
    ],
    ids=str,
)
def test_a_run_learns(options, tolerance, cluster):
    def count_lowercase(completions):
        return [sum(map(str.islower, filter(str.isascii, text))) / 6 for text in completions]

    tiny_model(hidden_size=256, initializer_range=0.05).save_pretrained("tiny")
    tiny_tokenizer().save_pretrained("tiny")
    options |= {"sampler": "vllm", "device": "cuda", "max_new_tokens": 6, "steps": 20, "optimizer": {"lr": 3e-3}}
    metrics = rlmods.train("tiny", ["a", "b"], reward_fn=count_lowercase, **options).metrics
    assert metrics[-1]["reward/mean"] > metrics[0]["reward/mean"] + 0.25
    assert max(record.get("mismatch", 0) for record in metrics) < tolerance


def test_a_mixture_of_experts_replays_the_samplers_routing_and_candidates():
    model = tiny_model("mixtral", hidden_size=256, intermediate_size=256, num_local_experts=16)
    model.save_pretrained("tiny")
    policy = rlmods.TransformersWrapper(model.cuda(), tiny_tokenizer(), precision="bf16")
    with rlmods.VLLMWrapper("tiny", tiny_tokenizer(), precision="bf16", cache_gb=0.1) as sampler:
        options = {"top_k": 20, "top_p": 0.9, "stop": "e", "max_new_tokens": 64}
        (batch,) = Collector(ChatEnv(["Tell me a story."]), sampler, group_size=64, **options)
    lengths = batch["attention_mask"].sum(1).tolist()
    assert [record.values.shape for record in batch["sample_experts"]] == [(length - 1, 2, 2) for length in lengths]

    def compute_mismatch(batch):
        return (policy.log_probs(batch) - batch["sample_log_probs"])[batch["action_mask"]].abs().mean()

    assert compute_mismatch(batch) < min(0.05, compute_mismatch(batch.exclude("sample_experts")))
