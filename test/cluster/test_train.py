import os
import shutil
import signal
from collections import Counter
from pathlib import Path

import psutil
import pytest
import ray
import torch
import yaml
from safetensors.torch import load_file

import rlmods
from rlmods import InputError
from rlmods.objectives import TokenLoss

pytestmark = [pytest.mark.usefixtures("cluster"), pytest.mark.filterwarnings("ignore:.*is lost")]


def count_lowercase(completions):
    return [sum(map(str.islower, filter(str.isascii, text))) / 6 for text in completions]


def test_a_run_recovers_from_replica_and_worker_failures_and_matches_one_process(model_dir):
    options = {"reward_fn": count_lowercase, "max_new_tokens": 6, "prompts_per_step": 2, "steps": 6, "save_every": 2}
    options |= {"optimizer": {"lr": 1e-3, "eps": 1e-4, "schedule": "linear"}, "kl_coef": 0.1, "progress": False}
    step_counts = Counter()

    def kill_actors(trainer, metrics):
        step_counts[metrics["step"]] += 1
        if step_counts.total() == 1:
            ray.kill(trainer.sampler.handles[0], no_restart=False)
        if step_counts.total() == 3:
            os.kill(trainer.learner.run_on_workers(lambda _: os.getpid())[1], signal.SIGKILL)

    prompts = list("abcdefghijkl")
    with pytest.warns(UserWarning, match="goes back to step 2"):
        distributed = rlmods.train(model_dir, prompts, workers=2, replicas=2, callbacks=[kill_actors], **options)
    local = rlmods.train(model_dir, prompts, **options)
    assert step_counts[3] == 2
    assert [record["step"] for record in distributed.metrics] == [1, 2, 3, 4, 5, 6]
    for name in (f"rollouts/step-00000{step}.jsonl" for step in range(1, 7)):
        assert torch.equal(*(rlmods.load_batch(run.run.folder / name)["tokens"] for run in (distributed, local)))
    torch.testing.assert_close(distributed.policy.state_dict(), local.policy.state_dict(), atol=1e-5, rtol=0)
    assert distributed.generate("a", seed=0) == local.generate("a", seed=0)


@pytest.mark.parametrize("frozen", [{"lora": {"rank": 4}}, {"trainable_layers": 1}], ids=str)
def test_workers_shard_frozen_bf16_weights_with_float32_master_weights(model_dir, frozen):
    rows = [{"prompt": "a" * size, "completion": "bcd"} for size in range(1, 5)]
    options = {"recipe": "sft", "precision": "bf16", "steps": 3, "optimizer": {"lr": 1e-2}, "progress": False} | frozen
    sharded, single = (rlmods.train(model_dir, rows, workers=count, **options) for count in (2, 0))
    for name in "loss", "grad_norm":
        assert [record[name] for record in sharded.metrics] == pytest.approx(
            [record[name] for record in single.metrics], rel=0.05
        )
    saved_weights = load_file(sharded.run.folder / "model/model.safetensors")
    assert {tensor.dtype for tensor in saved_weights.values()} == {torch.bfloat16}
    assert sharded.metrics[-1]["perf/mfu"] > 0
    rlmods.export_checkpoint(sharded.run.folder, "exported")
    torch.testing.assert_close(load_file("exported/model.safetensors"), saved_weights, atol=0, rtol=0)


def test_workers_start_from_a_sharded_checkpoint_with_its_optimizer_state():
    shutil.copytree(Path(__file__).parents[1] / "fixtures/format_1", ".", dirs_exist_ok=True)
    pairs = [{"prompt": letter, "chosen": "good", "rejected": "123"} for letter in "abcd"]
    options = {"recipe": "dpo", "steps": 2, "optimizer": {"lr": 1e-3, "eps": 1e-4, "restore_state": True}}
    for workers in (2, 0):
        checkpoint = "sharded/run/checkpoints/step-000002"
        trainer = rlmods.train(checkpoint, pairs, workers=workers, output_dir=f"run-{workers}", **options)
    assert {int(state["step"]) for state in trainer.learner.optimizer.state.values()} == {4}
    rlmods.export_checkpoint("run-2", "exported")
    expected = load_file("run-0/model/model.safetensors")
    torch.testing.assert_close(load_file("exported/model.safetensors"), expected, atol=1e-5, rtol=0)
    assert Path("exported/config.json").read_text() == Path("run-0/model/config.json").read_text()


def test_colocation_with_an_environment_worker_matches_one_process(model_dir):
    options = {"recipe": "ppo", "reward_fn": count_lowercase, "eval_dataset": ["c"], "max_new_tokens": 6, "steps": 2}
    options |= {"prompts_per_step": 4, "optimizer": {"lr": 1e-3, "eps": 1e-4}, "progress": False}
    options |= {"keep_best": "reward/mean"}
    options |= {"tasks": {"a": {"data": ["a", "b"], "weight": 2}, "d": {"data": ["d", "e"], "max_new_tokens": 3}}}
    distributed = rlmods.train(model_dir, workers=1, env_workers=1, share_devices=True, **options)
    local = rlmods.train(model_dir, **options)
    torch.testing.assert_close(distributed.policy.state_dict(), local.policy.state_dict(), atol=1e-5, rtol=0)
    assert distributed.metrics[-1]["eval/reward/mean"] == local.metrics[-1]["eval/reward/mean"]
    best_weights = [load_file(trainer.run.folder / "best/model.safetensors") for trainer in (distributed, local)]
    torch.testing.assert_close(*best_weights, atol=1e-5, rtol=0)


def test_out_of_memory_on_a_worker_saves_the_last_step_and_terminates_the_worker(model_dir):
    def loss(log_probs):
        if Path("fail").exists():
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return -log_probs

    def enable_failure(trainer, metrics):
        worker_processes.extend(map(psutil.Process, trainer.learner.run_on_workers(lambda _: os.getpid())))
        Path("fail").touch()

    worker_processes = []
    options = {"recipe": "sft", "loss": TokenLoss(loss), "steps": 3, "workers": 1, "output_dir": "run"}
    with pytest.raises(torch.OutOfMemoryError, match="cannot be split further"):
        rlmods.train(model_dir, ["Text."], callbacks=[enable_failure], progress=False, **options)
    assert rlmods.Run("run").get_checkpoint_step() == 1
    assert len(worker_processes) == 1
    assert not psutil.wait_procs(worker_processes, timeout=10)[1]


def test_an_offline_run_resumes_with_and_without_workers(model_dir):
    pairs = [{"prompt": letter, "chosen": "good", "rejected": "123"} for letter in "abcdef"]
    options = {"recipe": "dpo", "eval_dataset": pairs, "batch_size": 2, "lora": {"rank": 2}, "progress": False}
    options |= {"optimizer": {"lr": 1e-2, "eps": 1e-4}}
    for steps, workers in [(2, 0), (4, 1), (6, 0)]:
        resumed = rlmods.train(model_dir, pairs, steps=steps, workers=workers, output_dir="run", resume=True, **options)
        assert Path("run/adapter/adapter_config.json").exists()
        assert resumed.policy.has_adapter
    local = rlmods.train(model_dir, pairs, steps=6, **options)
    torch.testing.assert_close(resumed.policy.state_dict(), local.policy.state_dict(), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"workers": 3, "device": "cpu"}, "needs 3 CPUs, but the cluster has 2"),
        ({"workers": 60, "replicas": 4, "device": "cuda"}, "needs 64 GPUs, but the cluster has"),
        ({"workers": 2, "parallel": {"tensor": 2, "sequence": 2}}, "multiple of tensor x sequence"),
        ({"parallel": {"tensor": 2}}, "workers is 0"),
        ({"sampler": "vllm", "top_p": 0.9, "replay_candidates": False}, "top_k and top_p"),
        ({"vllm": {"max_num_seqs": 4}}, "sampler is not vllm"),
        ({"routing": "cache"}, "one replica"),
        ({"share_devices": True}, "learner's own model"),
        ({"share_devices": True, "workers": 2}, "as many as the sampler's 1"),
        ({"share_devices": True, "sampler": "vllm", "max_staleness": 1}, "max_staleness must be 0"),
        ({"kernels": ["liger"], "device": "cpu"}, "needs a GPU"),
        ({"kernels": ["lyger"]}, "Did you mean 'liger'"),
    ],
)
def test_invalid_placement_options_are_rejected_before_the_model_loads(options, cause):
    with pytest.raises(InputError, match=cause):
        rlmods.train("./no-such-model", ["a"], reward_fn=count_lowercase, **options)


def test_a_sharded_checkpoint_of_format_1_resumes_in_one_process():
    """Version 0.1.0 wrote the checkpoint on two workers, and the expected weights after resuming it for two steps."""
    shutil.copytree(Path(__file__).parents[1] / "fixtures/format_1", ".", dirs_exist_ok=True)
    assert len(list(Path("sharded/run/checkpoints/step-000002/learner").glob("*.safetensors"))) == 2
    options = yaml.safe_load(Path("sharded/run/config.yaml").read_text())
    trainer = rlmods.train(**options | {"workers": 0, "steps": 4, "resume": True})
    assert [record["step"] for record in trainer.metrics] == [1, 2, 3, 4]
    expected = load_file("sharded/weights_after_step_4.safetensors")
    torch.testing.assert_close(load_file("sharded/run/model/model.safetensors"), expected, atol=1e-5, rtol=0)
