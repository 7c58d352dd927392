"""Syncs within one process. Those that need Ray actors are in `test/cluster`, where they share the actors."""

import gc
import weakref
from functools import partial

import pytest
import safetensors.torch
import torch

from rlmods import InputError, Learner, TransformersWrapper, WorkerLost
from rlmods.collectors import Collector, WeightUpdater
from rlmods.envs import ChatEnv, Reward
from rlmods.models.trainable import add_lora
from rlmods.models.trainable_state import get_trainable_state
from rlmods.objectives import GroupAdvantage, GRPOLoss
from rlmods.testing import random_batch, tiny_model, tiny_policy
from rlmods.weight_sync.colocation import Colocation
from rlmods.weight_sync.receiver import WeightReceiver
from rlmods.weight_sync.senders import SENDERS, WeightSender, register_sender, resolve_transfer
from rlmods.weight_sync.vllm_senders import IPCSender

PROMPTS = list("abcde")


class RecordingReceiver(WeightReceiver):
    """A sampler that an updater treats as remote. It appends each use of its devices to `events`."""

    precision = "fp32"

    def __init__(self):
        self.policy = tiny_policy(seed=1)
        self.tokenizer = self.policy.tokenizer
        self.events = []
        self.received_names = []

    async def sample(self, prompt, sampling):
        self.check_verified()
        return await self.policy.sample(prompt, sampling)

    def log_probs(self, batch):
        return self.policy.log_probs(batch)

    def receive(self, name, content):
        self.received_names.append(name)
        self.policy.receive(name, content)

    def commit(self, version):
        self.events.append("commit")
        self.policy.commit(version)
        self.version = version

    def find_weight_mismatches(self, expected):
        return self.policy.find_weight_mismatches(expected)

    def offload(self):
        self.events.append("offload sampler")

    def discard(self):
        self.events.append("discard sampler")

    def reload(self, cache=True):
        self.events.append("reload KV cache" if cache else "reload weights")


@pytest.fixture
def sampler():
    return RecordingReceiver()


@pytest.fixture
def learner(sampler, monkeypatch):
    learner = Learner(tiny_policy(), GRPOLoss(), partial(torch.optim.SGD, lr=0.1))
    learner.step(random_batch())
    monkeypatch.setattr(learner, "offload", partial(sampler.events.append, "offload learner"))
    return learner


@pytest.mark.filterwarnings("ignore:.*no bf16 kernels")
@pytest.mark.parametrize("lora_rank", [None, 2], ids=["full", "adapter"])
@pytest.mark.parametrize("fault", ["one tensor", "all tensors", "last version"])
def test_checksums_detect_a_broken_bf16_sync_that_log_probs_do_not(sampler, fault, lora_rank, monkeypatch):
    def build_policy():
        model = tiny_model()
        return TransformersWrapper(add_lora(model, lora_rank) if lora_rank else model, precision="bf16")

    def export_tensors():
        return {name: tensor.clone() for name, tensor in get_trainable_state(learner.policy).items()}

    sampler.policy, sampler.precision = build_policy(), "bf16"
    learner = Learner(build_policy(), GRPOLoss(), partial(torch.optim.AdamW, lr=1e-6))
    updater = WeightUpdater(sampler)
    for _ in range(2):  # A sync of unchanged weights is correct.
        updater(learner)
    previous_tensors = export_tensors()
    learner.step(random_batch().exclude("old_log_probs"))
    tensors = export_tensors()
    dropped_name = [name for name in tensors if "down_proj" in name][-1]
    del tensors[dropped_name]
    content = safetensors.torch.save({"one tensor": tensors, "all tensors": {}}.get(fault, previous_tensors))
    updater.send = lambda sampler, learner: sampler.receive("last.safetensors", content)
    with pytest.raises(RuntimeError, match=f"checksum differs .* for {dropped_name if fault == 'one tensor' else ''}"):
        updater(learner)
    monkeypatch.setattr(sampler, "find_weight_mismatches", lambda expected: [])
    updater(learner)


def test_a_trainable_weight_outside_the_adapter_is_not_silently_omitted():
    model = add_lora(tiny_model(), 2)
    model.get_input_embeddings().requires_grad_(True)
    learner = Learner(TransformersWrapper(model), GRPOLoss(), torch.optim.SGD)
    with pytest.raises(InputError, match=r"embed_tokens\.weight is trainable.*merge_lora"):
        list(learner.iter_weight_files("adapter", torch.float32))


def test_a_new_transport_needs_only_a_registered_sender_class(sampler, learner, request):
    with pytest.raises(InputError, match="transfer"):
        resolve_transfer("per_tensor", "wrapper")

    @register_sender("per_tensor")
    class PerTensorSender(WeightSender):
        def send(self, sampler, learner):
            for name, tensor in learner.policy.state_dict().items():
                sampler.receive(name, safetensors.torch.save({name: tensor}))

    request.addfinalizer(partial(SENDERS.pop, "per_tensor"))
    sampler.transfer = resolve_transfer("per_tensor", sampler.weight_format)
    Collector(ChatEnv(PROMPTS), sampler).update_weights(learner)
    assert sampler.received_names == list(learner.policy.state_dict())
    assert sampler.version == learner.version == 1
    torch.testing.assert_close(sampler.policy.state_dict(), learner.policy.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("transfer", ["ipc", "nccl"])
def test_vllm_transports_fall_back_to_files_for_an_adapter_and_on_a_cpu(transfer, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert resolve_transfer(transfer, "checkpoint") == transfer
    assert resolve_transfer(transfer, "adapter") == "files"
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert resolve_transfer(transfer, "checkpoint") == "files"


def test_a_sync_is_retried_when_a_worker_is_lost(sampler, learner):
    errors = [WorkerLost("The replica died.")] * 2

    class FlakyUpdater(WeightUpdater):
        def send(self, sampler, learner):
            if errors:
                raise errors.pop()
            super().send(sampler, learner)

    updater = FlakyUpdater(sampler)
    updater(learner)
    assert not errors
    assert updater.gap < 1e-5


def test_colocation_offloads_the_idle_component_in_each_phase(sampler, learner):
    collector = Collector(ChatEnv(["a"]), sampler, group_size=1, max_new_tokens=1, share_devices=True)
    collector.update_weights(learner)
    assert sampler.events == ["discard sampler", "reload weights", "commit", "offload learner", "reload KV cache"]
    sampler.events.clear()
    list(collector)
    assert sampler.events == ["discard sampler"]
    sampler.events.clear()
    with Colocation(sampler, enabled=True).activate_learner(learner):
        sampler.events.append("save")
    assert sampler.events == ["offload sampler", "save", "offload learner"]


def test_nothing_is_offloaded_without_share_devices(sampler, learner):
    collector = Collector(ChatEnv(["a"]), sampler, group_size=1, max_new_tokens=1)
    collector.update_weights(learner)
    list(collector)
    with Colocation(sampler, enabled=False).activate_learner(learner):
        assert sampler.events == ["reload weights", "commit", "reload KV cache"]
    assert "offload learner" not in sampler.events


def test_a_separate_sampler_gets_the_weights_at_each_update():
    policy = tiny_policy("gpt2")
    sampler = tiny_policy("gpt2")
    env = ChatEnv(PROMPTS, [Reward(lambda completions: [sum(text.encode()) for text in completions])])
    learner = Learner(policy, GRPOLoss(), partial(torch.optim.AdamW, lr=1e-2))
    collector = Collector(env, sampler, prompts_per_step=2, max_new_tokens=4, steps=4)
    for version, batch in enumerate(collector):
        metrics = learner.step(GroupAdvantage()(batch))
        if version < 3:
            assert metrics["mismatch"] < 1e-4
            assert set(batch["policy_version"][batch["action_mask"]].tolist()) == {version}
        if version < 2:
            collector.update_weights(learner)
    assert "mismatch" not in metrics
    assert metrics["ppo_kl"] > 1e-4


def test_a_vllm_connection_is_reused_and_does_not_keep_its_learner_alive():
    calls = []

    class MockEngine:
        def __init__(self, client):
            calls.append("connect")
            self.send_weights = client.start_weight_update

    class MockSender(IPCSender):
        def _connect(self, learner, sampler, client, worker_count):
            return MockEngine(client)

    class MockSampler:
        def __init__(self, learner):
            self.resync = partial(print, learner)

        def get_membership(self):
            return 0

        def run_on_engine_workers(self, method):
            calls.append("send")

    learner = Learner(tiny_policy(), GRPOLoss(), torch.optim.SGD)
    for _ in range(2):  # A Ray worker receives a new copy of the sampler for each sync.
        MockSender()._send_from_rank(learner, MockSampler(learner), ["gpu"])
    assert calls == ["connect", "send", "send"]
    reference = weakref.ref(learner)
    del learner
    gc.collect()
    assert reference() is None
