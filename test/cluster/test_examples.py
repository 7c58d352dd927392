import json
import math
import runpy
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples/cluster"

pytestmark = [pytest.mark.slow, pytest.mark.vllm]


@pytest.mark.parametrize("name", sorted(path.stem for path in EXAMPLES.glob("*.py")))
def test_example_trains_the_small_model_with_vllm(name, monkeypatch):
    rows = [
        {"question": f"What is {left} + {right}?", "answer": f"{left} + {right} = {left + right}\n#### {left + right}"}
        for left, right in [(1, 1), (2, 2), (2, 3), (5, 5)]
    ]
    Path("sums.jsonl").write_text("\n".join(map(json.dumps, rows)))
    eval_arguments = ["--eval-data", "sums.jsonl"] if name == "gsm8k_grpo" else []
    monkeypatch.setattr(sys, "argv", [name, "--small", "--data", "sums.jsonl", *eval_arguments])
    trainer = runpy.run_path(EXAMPLES / f"{name}.py", run_name="__main__")["trainer"]
    records = [record for record in trainer.metrics if record["step"]]
    assert [record["step"] for record in records] == [1, 2]
    assert all(math.isfinite(record["loss"]) for record in records)
    assert any(record["grad_norm"] > 0 for record in records)
    assert ("eval/pass@1" in records[-1]) == bool(eval_arguments)
    assert trainer.collector.sampler.version == trainer.learner.version == 2
    assert list(trainer.run.folder.glob("model/*.safetensors"))
    assert (trainer.run.folder / "adapter").exists() == (name == "gsm8k_lora")
