import re
import runpy
from pathlib import Path

import pytest

from rlmods.testing import tiny_model, tiny_tokenizer

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.slow
def test_quickstart_improves_accuracy_by_40_points_on_the_real_model(capsys):
    metrics = runpy.run_path(EXAMPLES / "quickstart.py")["trainer"].metrics
    assert metrics[-1]["eval/pass@1"] >= metrics[0]["eval/pass@1"] + 0.4
    output = capsys.readouterr().out
    assert "Before training" in output and "After training" in output and output.count("What is") == 10


@pytest.mark.parametrize("name", sorted({path.stem for path in EXAMPLES.glob("*.py")}))
def test_example_trains_a_tiny_model(name, request):
    tiny_model(max_position_embeddings=1024).save_pretrained("tiny")
    tiny_tokenizer().save_pretrained("tiny")
    code = (EXAMPLES / f"{name}.py").read_text()
    assert len(code.splitlines()) < 60

    code = re.sub(r'(?<=")[\w-]+/(SmolLM2-135M-Instruct|distilgpt2|gpt2)(?=")', "tiny", code)
    code = re.sub(r"\bsteps=\d{2,}", "steps=2", code)
    if name == "calculator":  # Its prompts are long, because they contain a tool schema.
        code = re.sub(r"\bin range\((100|256)\)", "in range(16)", code)
    elif name == "reasoning_gym_mix":  # Each problem and each score takes a process in the sandbox.
        code = code.replace('"eval_size": 96', '"eval_size": 2')
        code = code.replace("prompts_per_step=9", "prompts_per_step=3, group_size=2")
    elif name == "reasoning":
        code = code.replace("rows[:200]", "rows[:8]")
    elif name == "textarena_game":
        code = code.replace("prompts_per_step=4", "prompts_per_step=1, group_size=2").replace("1032", "1002")
    elif name == "vision":
        code = code.replace("HuggingFaceTB/SmolVLM-256M-Instruct", request.getfixturevalue("tiny_vlm"))
        code = code.replace("image_size=512", "image_size=32")
    namespace = {}
    exec(code, namespace)
    learner = namespace.get("learner") or namespace["trainer"].learner
    assert learner.version >= 2


def test_agent_example_trains_a_tiny_model(model_dir):
    assert "rlmods" not in (EXAMPLES / "agent/agent.py").read_text()
    path = EXAMPLES / "agent/train.py"
    code = path.read_text().replace("HuggingFaceTB/SmolLM2-135M-Instruct", model_dir)
    code = code.replace("steps=20", "steps=1, prompts_per_step=1").replace("rows[:100]", "rows[:4]")
    namespace = {"__file__": str(path)}
    exec(code, namespace)
    metrics = namespace["trainer"].metrics[-1]
    assert metrics["tokens_sampled"] > 0 and metrics["eval/rewards/agent"] == metrics["eval/pass@1"]


@pytest.mark.slow
def test_agent_example_improves_accuracy_by_25_points_on_the_real_model():
    metrics = runpy.run_path(EXAMPLES / "agent/train.py")["trainer"].metrics
    assert metrics[-1]["eval/pass@1"] >= metrics[0]["eval/pass@1"] + 0.25
