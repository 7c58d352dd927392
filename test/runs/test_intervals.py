import json
from pathlib import Path

import numpy as np
import pytest

from rlmods import evaluate, load_batch
from rlmods.cli import main
from rlmods.envs import ChatEnv, Reward
from rlmods.runs.intervals import compute_bootstrap_interval, compute_wilson_interval
from rlmods.testing import ScriptedSampler


def test_the_wilson_interval_matches_published_values():
    """From Table I of Newcombe (1998), Two-sided confidence intervals for the single proportion."""
    assert compute_wilson_interval(81 / 263, 263, 0.95) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert compute_wilson_interval(0, 20, 0.95) == pytest.approx((0, 0.1611), abs=1e-4)


def test_the_bootstrap_is_as_wide_as_the_standard_error_of_the_groups():
    values = np.random.default_rng(0).normal(size=400)
    low, high = compute_bootstrap_interval([[value] * 8 for value in values], 0.95)
    assert (high - low) / 2 == pytest.approx(1.96 * values.std() / 20, rel=0.1) and low < values.mean() < high


def test_more_samples_of_the_same_prompts_do_not_narrow_an_interval():
    env = ChatEnv(list("aabbbbbb"), [Reward(lambda prompts: [prompt == "a" for prompt in prompts])])
    few, many = (evaluate(ScriptedSampler("Hi"), env, samples=samples, confidence=0.95) for samples in (1, 16))
    assert all(few[name] == many[name] for name in few if name.endswith(("/low", "/high")))
    assert few["pass@1/low"] < few["pass@1"] == 0.25 < few["pass@1/high"]


def test_the_eval_command_prints_intervals_and_saves_its_outputs(model_dir, capsys):
    Path("data.csv").write_text("question\nOne\nTwo\nThree\n")
    Path("rewards.py").write_text("def score_length(prompts): return [len(text) for text in prompts]")
    argv = ["eval", f"model={model_dir}", "data=data.csv", "columns.prompt=question", "reward=rewards.py:score_length"]
    main([*argv, "eval_samples=2", "pass_threshold=4", "max_new_tokens=3", "output_dir=out"])
    assert "pass@2 0.333 0.061 to 0.792" in " ".join(capsys.readouterr().out.split())
    assert json.loads(Path("out/metrics.jsonl").read_text())["eval/reward/mean"] == pytest.approx(11 / 3)
    assert len(load_batch("out/rollouts/eval-000000.jsonl")) == 6 and not Path("out/model").exists()
    main(["eval", "out/config.yaml", "output_dir=repeated"])
    for extra_arg, message in [("optimizer.lr=1", "no use for optimizer.lr"), ("output_dir=out", "already holds")]:
        with pytest.raises(SystemExit, match=message):
            main([*argv, extra_arg])
