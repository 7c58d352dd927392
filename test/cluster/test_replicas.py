import os
import re
import signal
import sys
import threading
import time
from collections import Counter
from functools import partial
from pathlib import Path

import psutil
import pytest
import ray
import safetensors.torch
import torch

from rlmods import InputError, Learner, RayEnv, Replicas, Sampling, TransformersWrapper, WorkerLost
from rlmods.collectors import AsyncCollector, Collector, WeightUpdater
from rlmods.envs import ChatEnv, Dialogue, JudgeReward, Reward, RewardError, Transform
from rlmods.models.trainable import add_lora
from rlmods.objectives import GRPOLoss
from rlmods.testing import ScriptedSampler, check_sampler, random_batch, tiny_model, tiny_policy, tiny_tokenizer
from rlmods.utils.concurrency import run_blocking

pytestmark = pytest.mark.filterwarnings("ignore:.*(is lost|start again)")


def build_policy_with_pid(index):
    policy = tiny_policy()
    policy.get_pid = os.getpid
    return policy


@pytest.fixture(scope="module")
def sampler(cluster):
    with Replicas(build_policy_with_pid, 2, timeout=120) as sampler:
        yield sampler


@pytest.fixture(scope="module")
def learner():
    learner = Learner(tiny_policy(), GRPOLoss(), partial(torch.optim.SGD, lr=0.1))
    learner.step(random_batch())
    return learner


def kill_replica(sampler, index):
    os.kill(ray.get(sampler.handles[index].call_sampler.remote(0, "get_pid")), signal.SIGKILL)


def assert_sampled_by(learner, batch):
    torch.testing.assert_close(learner.log_probs(batch), batch["sample_log_probs"], atol=1e-4, rtol=0)


def test_sampler_contract_and_streaming(sampler):
    check_sampler(sampler, scorer=tiny_policy())

    async def stream_and_sample(sampling):
        chunks = [chunk.tokens async for chunk in sampler.stream([5, 6], sampling)]
        return chunks, (await sampler.sample([5, 6], sampling)).tokens

    chunks, tokens = run_blocking(stream_and_sample(Sampling(max_new_tokens=5, seed=1)))
    assert chunks == [[token] for token in tokens]
    with pytest.raises(InputError, match="context holds 512"):
        sampler.generate("a" * 600)


def test_replicas_serve_as_a_reference(sampler):
    batch = Learner(tiny_policy(seed=1), GRPOLoss(kl_coef=1), torch.optim.SGD, reference=sampler).score(random_batch())
    torch.testing.assert_close(batch["ref_log_probs"], tiny_policy().log_probs(batch))


def test_environment_workers_use_each_prompt_once_despite_a_failure(sampler, learner, tmp_path):
    def report_pid(prompts):
        if "7" in prompts[0] and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return [os.getpid()] * len(prompts)

    def run_dialogue(episode):
        yield "More."

    options = {"prompts_per_step": 4, "group_size": 2, "max_new_tokens": 3, "epochs": 2, "stop": list("abcdefghij")}
    with RayEnv(ChatEnv(list("0123456789"), [Dialogue(run_dialogue), Reward(report_pid)]), workers=2) as env:
        for collector_class in Collector, AsyncCollector:
            collector = collector_class(env, sampler, **options)
            collector.update_weights(learner)
            batches = list(collector)
            assert Counter(int(row) for batch in batches for row in batch["prompt_id"]) == dict.fromkeys(range(10), 4)
            pids = {int(reward) for batch in batches for reward in batch["reward"]}
            assert len(pids) >= 2
            assert os.getpid() not in pids
            assert (tmp_path / "died").exists()
            assert_sampled_by(learner, batches[-1])
        with pytest.raises(InputError, match="cannot reach"):
            Collector(env, tiny_policy())


def test_rewards_on_a_worker_time_out_and_cannot_exit(sampler, monkeypatch):
    def reward(completions):
        behavior = Path("behavior").read_text()
        if behavior == "block":
            threading.Event().wait()
        elif behavior == "exit":
            sys.exit(0)
        elif behavior == "hold the GIL":
            re.fullmatch("(a+)+b", "a" * 100)
        return [1.0] * len(completions)

    monkeypatch.setattr("rlmods.cluster.env_pool._PING_GRACE_SECONDS", 4)
    env = ChatEnv(["a"], [Reward(reward)], reward_timeout=0.5)
    with RayEnv(env) as ray_env:

        def collect_batch(behavior):
            Path("behavior").write_text(behavior)
            return next(iter(Collector(ray_env, sampler, group_size=2, max_new_tokens=2)))

        for behavior, message in [("block", "'reward' timed out"), ("exit", "raised SystemExit")]:
            with pytest.raises(RewardError, match=message):
                collect_batch(behavior)
        assert collect_batch("return")["reward"].tolist() == [1, 1]
        with pytest.raises(RewardError, match=r"blocked an environment worker for reward_timeout=0\.5"):
            collect_batch("hold the GIL")


def test_a_replica_that_cannot_restart_delays_no_request(cluster, tmp_path):
    def build_sampler(index):
        if (tmp_path / f"started-{index}").exists():  # The restart never ends, as if the replica's node were lost.
            threading.Event().wait()
        (tmp_path / f"started-{index}").touch()
        sampler = ScriptedSampler("Hi")
        sampler.stream = lambda prompt, sampling: threading.Event().wait()
        return sampler

    async def read_stream():
        return [chunk async for chunk in replicas.stream([5], Sampling())]

    def lose_replica():
        replicas.timeout = 0.5
        with pytest.raises(WorkerLost, match="while it was streaming"):
            run_blocking(read_stream())
        replicas.timeout = 120

    with Replicas(build_sampler, 2, timeout=120) as replicas, RayEnv(ChatEnv(list("ab"))) as env:
        lose_replica()
        start_time = time.monotonic()
        assert len(next(iter(Collector(env, replicas, group_size=1)))) == 2
        lose_replica()
        replicas._pool._last_failure_time -= replicas.timeout  # All waits after a failure share one timeout.
        with pytest.raises(WorkerLost, match="Every replica"):
            replicas.generate("a")
        with pytest.raises(WorkerLost, match="colocated replica has not restarted"):
            replicas.get_device_assignments()
        assert time.monotonic() - start_time < replicas.timeout


def test_groups_skip_environment_workers_that_cannot_restart(sampler, tmp_path, monkeypatch):
    def wait_if_unavailable():
        while (tmp_path / "unavailable").exists():
            time.sleep(1)
        return Transform()

    class StartupGate(Transform):
        def __reduce__(self):
            return wait_if_unavailable, ()

    def collect_pids():
        (batch,) = Collector(env, sampler, group_size=1, max_new_tokens=1)
        return set(map(int, batch["reward"]))

    reward = Reward(lambda completions: [os.getpid()] * len(completions))
    with RayEnv(ChatEnv(list("ab"), [StartupGate(), reward]), workers=2) as env:
        first_pid, second_pid = collect_pids()
        monkeypatch.setattr("rlmods.cluster.env_pool._PING_GRACE_SECONDS", 0.2)
        (tmp_path / "unavailable").touch()
        os.kill(first_pid, signal.SIGKILL)
        assert collect_pids() == {second_pid}
        os.kill(second_pid, signal.SIGKILL)
        monkeypatch.setattr(sampler, "timeout", 2)
        monkeypatch.setattr(sampler, "recover", lambda: None)
        with pytest.raises(WorkerLost, match="No environment worker has started within timeout=2"):
            collect_pids()


def test_a_stateful_transform_is_rejected():
    class Counting(Transform):
        def state_dict(self):
            return {"count": 0}

    with pytest.raises(InputError, match="Counting keeps state"):
        RayEnv(ChatEnv(["a"], [Counting()]))


def test_the_collector_recovers_when_a_judge_loses_its_last_replica(cluster, learner, tmp_path):
    def build_policy(index):
        policy = tiny_policy()
        sample = policy.sample

        async def sample_or_fail(prompt, sampling):
            if sampling.max_new_tokens == 3 and not (tmp_path / "failed").exists():  # The judge's first request.
                (tmp_path / "failed").touch()
                raise WorkerLost("The engine ran out of memory.")
            return await sample(prompt, sampling)

        policy.sample = sample_or_fail
        return policy

    with Replicas(build_policy, timeout=120) as replicas:
        env = ChatEnv(["a"], [JudgeReward(replicas, "Rate {completion}", max_new_tokens=3)])
        collector = Collector(env, replicas, group_size=2, max_new_tokens=2)
        collector.update_weights(learner)
        with pytest.warns(UserWarning, match="Every replica .* ran out of memory.* start again"):
            (batch,) = collector
    assert_sampled_by(learner, batch)


def test_episodes_are_exact_and_collection_terminates(
    sampler, learner, assert_episodes_are_exact, assert_collection_terminates
):
    Collector(ChatEnv(["a"]), sampler).update_weights(learner)
    assert_collection_terminates(sampler)
    assert_episodes_are_exact(sampler, learner.policy.model)


def test_two_replicas_differ_on_one_prompt_and_follow_the_seed(sampler, monkeypatch):
    def sample_two(seed):
        batch = sampler.generate("Hi", samples=2, max_new_tokens=32, seed=seed)
        return batch["tokens"].tolist()

    monkeypatch.setattr(sampler, "routing", "round_robin")
    first = sample_two(1)
    assert first[0] != first[1]
    assert first == sample_two(1) != sample_two(2)


@pytest.mark.parametrize(
    ("name", "error", "cause"),
    [
        ("extra", InputError, "extra does not fit"),
        ("model.model.embed_tokens.weight", RuntimeError, "verification failed"),
    ],
    ids=["unknown", "missing"],
)
def test_an_unknown_or_missing_weight_fails_the_sync(sampler, learner, name, error, cause):
    class FaultyUpdater(WeightUpdater):
        def send(self, sampler, learner):
            weights = dict(learner.policy.state_dict())
            if weights.pop(name, None) is None:
                weights[name] = torch.ones(1)
            sampler.receive("last.safetensors", safetensors.torch.save(weights))

    with pytest.raises(error, match=cause):
        FaultyUpdater(sampler)(Learner(tiny_policy(seed=1), GRPOLoss(), torch.optim.SGD))
    with pytest.raises(RuntimeError, match="last sync failed"):
        sampler.generate("a")
    WeightUpdater(sampler)(learner)


def test_a_replica_with_dropout_a_generation_config_an_adapter_and_a_tied_head(
    cluster, assert_ignores_generation_config, assert_turns_use_synced_weights
):
    end_tokens = [2, *range(7, 47)]

    def build_policy(index):
        model = tiny_model(tie_word_embeddings=True, pad_token_id=2, attention_dropout=0.5)
        model.generation_config.update(do_sample=True, top_k=1, repetition_penalty=1.3, eos_token_id=end_tokens)
        policy = TransformersWrapper(add_lora(model.bfloat16(), 2), tiny_tokenizer())
        model.get_input_embeddings().requires_grad_(True)
        policy.get_pid = os.getpid
        return policy.train()

    lora_learner = Learner(build_policy(0), GRPOLoss(), torch.optim.SGD)
    with Replicas(build_policy, timeout=120) as replicas:
        process = psutil.Process(ray.get(replicas.handles[0].call_sampler.remote(0, "get_pid")))
        assert_ignores_generation_config(replicas, lora_learner.policy.model, end_tokens)
        assert_turns_use_synced_weights(replicas, lora_learner)
    assert not psutil.wait_procs([process], timeout=10)[1]


def test_requests_fail_over_and_a_restarted_replica_gets_the_current_weights(sampler, learner):
    fatal_episode_ids = {0, 8}

    def run_dialogue(episode):
        episode_id = int(episode["episode_id"])
        if episode_id in fatal_episode_ids:
            fatal_episode_ids.remove(episode_id)
            kill_replica(sampler, sampler.live_replicas[0])
        yield "More."

    env = ChatEnv(list("abcdefgh"), [Dialogue(run_dialogue)])
    collector = Collector(env, sampler, prompts_per_step=4, group_size=2, stop=list("abcdefghijklmnop"))
    collector.update_weights(learner)
    batches = iter(collector)
    first = next(batches)
    assert_sampled_by(learner, first)
    assert sampler.live_replicas == [1]
    with pytest.warns(UserWarning, match="Every replica"):  # The last replica dies before a sync readmits the first.
        second = next(batches)
    assert_sampled_by(learner, second)
    assert sorted([*first["prompt_id"][::2], *second["prompt_id"][::2]]) == list(range(8))
