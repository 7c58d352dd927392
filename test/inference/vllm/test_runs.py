import json
import os
import signal
import sys
from collections import Counter
from pathlib import Path

import psutil
import pytest
import ray
import torch

import rlmods
from rlmods import InputError, Sampling
from rlmods.testing import tiny_model, tiny_tokenizer

pytestmark = pytest.mark.vllm
SCRIPTS = sorted((Path(__file__).parents[3] / "examples" / "cluster").glob("*.py"))


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.stem)
def test_a_cluster_example_runs_small_and_needs_gpus_at_full_size(script, cluster, monkeypatch):
    tiny_model(hidden_size=128).save_pretrained("tiny")
    tiny_tokenizer().save_pretrained("tiny")
    Path("data.jsonl").write_text(json.dumps({"question": "What is 2 + 2?", "answer": "#### 4"}))
    code = script.read_text().replace("HuggingFaceTB/SmolLM2-135M-Instruct", "tiny")
    namespace = {}
    monkeypatch.setattr(sys, "argv", [script.name, "--data", "data.jsonl"])
    with pytest.raises(InputError, match=r"needs \d+ GPUs, but the cluster has"):
        exec(code, namespace)
    sys.argv.append("--small")
    exec(code, namespace)
    assert [record["mismatch"] < 0.1 for record in namespace["trainer"].metrics] == [True, True]


def find_running_engines(processes):
    """Return the engine processes. A terminated orphan is a zombie until init reaps it, and is excluded."""
    process_infos = ((process, process.as_dict(["name", "status"])) for process in processes if process.is_running())
    return [
        process
        for process, info in process_infos
        if "EngineCor" in info["name"] and info["status"] != psutil.STATUS_ZOMBIE
    ]


def count_lowercase(completions):
    return [sum(map(str.islower, filter(str.isascii, text))) / 6 for text in completions]


@pytest.mark.filterwarnings("ignore:.*(is lost|start again)")
def test_asynchronous_training_recovers_from_replica_and_worker_failures(cluster):
    tiny_model(hidden_size=128, initializer_range=0.05).save_pretrained("tiny")
    tiny_tokenizer().save_pretrained("tiny")
    calls = Counter()
    unseeded = []
    engine_processes = []

    def inject_failures(trainer, metrics):
        calls["steps"] += 1
        if calls["steps"] == 1:
            engine_processes.extend(find_running_engines(psutil.Process().children(recursive=True)))
            request = 0, [5, 6, 7], Sampling(max_new_tokens=32)
            unseeded.extend(ray.get([handle.sample.remote(*request) for handle in trainer.sampler.handles]))
        if calls["steps"] == 2:
            ray.kill(trainer.sampler.handles[0], no_restart=False)
        if calls["steps"] == 5:
            os.kill(trainer.learner.run_on_workers(lambda _: os.getpid())[1], signal.SIGKILL)

    options = {"reward_fn": count_lowercase, "max_new_tokens": 6, "prompts_per_step": 4, "steps": 20}
    options |= {
        "sampler": "vllm",
        "replicas": 2,
        "workers": 2,
        "max_staleness": 1,
        "optimizer": {"lr": 3e-3},
        "cache_gb": 0.05,
    }
    with pytest.warns(UserWarning, match="goes back to step 4"):
        trainer = rlmods.train("tiny", list(map(str, range(80))), callbacks=[inject_failures], save_every=4, **options)
    records = trainer.metrics
    rollouts = map(rlmods.load_batch, trainer.run.folder.glob("rollouts/step-*"))
    assert [record["step"] for record in records] == list(range(1, 21))
    assert unseeded[0].tokens != unseeded[1].tokens
    assert Counter(int(row) for batch in rollouts for row in batch["prompt_id"]) == dict.fromkeys(range(80), 8)
    assert records[-1]["reward/mean"] > records[0]["reward/mean"] + 0.25
    assert max(record.get("mismatch", 0) for record in records) < (0.1 if torch.cuda.is_available() else 1e-3)
    assert len(engine_processes) == 2
    assert not find_running_engines(psutil.wait_procs(engine_processes, timeout=20)[1])
