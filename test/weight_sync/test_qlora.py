"""QLoRA with a sampler in another process, which must compute the policy of the quantized base."""

import pytest
import torch

import rlmods
from rlmods.cli import main
from rlmods.testing import tiny_model, tiny_tokenizer

OPTIONS = {"lora": {"rank": 4}, "max_new_tokens": 6, "steps": 3, "optimizer": {"lr": 1e-2, "eps": 1e-4}}


def count_lowercase(completions):
    return [sum(map(str.islower, filter(str.isascii, text))) / 6 for text in completions]


@pytest.fixture
def train_tiny_model():
    tiny_model(hidden_size=128, initializer_range=0.05).save_pretrained("tiny")
    tiny_tokenizer().save_pretrained("tiny")
    return lambda **options: rlmods.train("tiny", ["a", "b"], reward_fn=count_lowercase, **OPTIONS | options)


def test_replicas_and_workers_match_one_process(cluster, train_tiny_model):
    distributed, local = (train_tiny_model(quantization="int8", workers=count) for count in (2, 0))
    assert max(record["mismatch"] for record in distributed.metrics) < 1e-4
    assert distributed.metrics[-1]["grad_norm"] == pytest.approx(local.metrics[-1]["grad_norm"], rel=1e-3)
    weights = [rlmods.TransformersWrapper.from_pretrained(run.run.folder / "model") for run in (distributed, local)]
    torch.testing.assert_close(*(policy.state_dict() for policy in weights), atol=1e-4, rtol=0)


@pytest.mark.vllm
def test_vllm_samples_from_the_dequantized_base(train_tiny_model):
    trainer = train_tiny_model(quantization="nf4", sampler="vllm", precision="fp32", cache_gb=0.05)
    assert all(record["grad_norm"] > 0 and record["mismatch"] < 1e-3 for record in trainer.metrics)


def test_evaluation_rejects_a_quantization_that_vllm_would_ignore(train_tiny_model, tmp_path):
    (tmp_path / "data.jsonl").write_text('{"prompt": "a", "answer": "1"}')
    with pytest.raises(SystemExit, match="vLLM cannot quantize a model to nf4"):
        main(["eval", "model=tiny", f"data={tmp_path}/data.jsonl", "reward=math", "quantization=nf4", "sampler=vllm"])
