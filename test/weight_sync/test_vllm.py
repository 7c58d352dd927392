"""Weight syncs to a real vLLM engine. On a GPU they use CUDA IPC."""

import asyncio
from functools import partial

import pytest
import safetensors.torch
import torch
from vllm_helpers import ENGINE_OPTIONS, PROMPT, build_learner, compute_log_prob_error, save_tiny_model

from rlmods import InputError, Learner, Sampling, TransformersWrapper, VLLMWrapper
from rlmods.collectors import VLLMUpdater
from rlmods.objectives import GRPOLoss
from rlmods.testing import random_batch
from rlmods.utils.concurrency import gather, run_blocking
from rlmods.weight_sync.senders import SENDERS, FileSender, register_sender
from rlmods.weight_sync.vllm_worker import WeightSyncExtension

pytestmark = [pytest.mark.vllm, pytest.mark.filterwarnings("ignore:.*no bf16 kernels")]


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("tied"), tie_word_embeddings=True)


@pytest.fixture(scope="module")
def engine(model_directory):
    with VLLMWrapper(model_directory, **ENGINE_OPTIONS) as engine:
        yield engine


@pytest.fixture(scope="module")
def bf16_engine(model_directory):
    """It accepts adapters and full weights."""
    with VLLMWrapper(model_directory, lora_rank=4, **ENGINE_OPTIONS | {"precision": "bf16"}) as engine:
        yield engine


@pytest.fixture
def learner(model_directory, engine):
    learner = build_learner(model_directory)
    VLLMUpdater(engine)(learner)
    return learner


def assert_syncs_are_exact(sampler, learner, tolerance=1e-3, sync_count=20):
    """The long prompt is repeated, so that a stale prefix cache would change the log-probs."""
    updater = VLLMUpdater(sampler)
    initial_log_probs = learner.log_probs(random_batch())
    for sync_index in range(sync_count):
        learner.step(random_batch(seed=sync_index).exclude("old_log_probs"))
        if sync_index % 7 == 3:
            sampler.discard()
            with pytest.raises(InputError, match="discarded"):
                sampler.generate("a")
        updater(learner)
        completion = run_blocking(sampler.sample(PROMPT, Sampling(max_new_tokens=4, seed=sync_index)))
        assert updater.gap < tolerance
        assert compute_log_prob_error(learner.policy, PROMPT, completion).max() < tolerance
        assert set(completion.versions) == {sync_index + 1}
        assert not sampler._kernel_verifier.skipped_groups
    assert (learner.log_probs(random_batch()) - initial_log_probs).abs().max() > 0.1


def test_20_syncs_of_a_tied_head(engine, learner):
    assert_syncs_are_exact(engine, learner)


def test_syncs_of_an_untied_head_and_experts_and_of_an_adapter_on_them(tmp_path):
    directory = save_tiny_model(tmp_path / "base", "mixtral", sliding_window=None)
    lora_learner = build_learner(directory, lora_rank=4)
    batch = random_batch()
    assert "gate_up_proj" in str(lora_learner.policy.model.active_peft_config.target_parameters)
    lora_learner.step(batch.exclude("old_log_probs"))
    lora_learner.policy.save_pretrained(tmp_path / "adapter", merge=False)
    with VLLMWrapper(tmp_path / "adapter", **ENGINE_OPTIONS) as sampler:
        torch.testing.assert_close(sampler.log_probs(batch), lora_learner.log_probs(batch), atol=1e-4, rtol=0)
        assert_syncs_are_exact(sampler, build_learner(directory, lora_rank=4), sync_count=8)
        assert_syncs_are_exact(sampler, build_learner(directory), sync_count=4)


def test_20_syncs_that_send_only_the_adapter(bf16_engine, model_directory, request, monkeypatch):
    """The engine uses a custom transport, which requires no change other than its registration."""
    sent_versions = []

    @register_sender("recorded")
    class RecordingSender(FileSender):
        def send(self, sampler, learner):
            sent_versions.append(learner.version)
            super().send(sampler, learner)

    request.addfinalizer(partial(SENDERS.pop, "recorded"))
    learner = build_learner(model_directory, lora_rank=4)
    base = {name: weight.clone() for name, weight in learner.policy.named_parameters() if not weight.requires_grad}
    monkeypatch.setattr(bf16_engine, "transfer", "recorded")
    assert_syncs_are_exact(bf16_engine, learner, tolerance=0.05)
    assert sent_versions == list(range(1, 21))
    assert all(torch.equal(learner.policy.get_parameter(name), weight) for name, weight in base.items())
    sent_bytes = sum(len(content) for _, content in learner.iter_weight_files("adapter", torch.float32))
    assert sent_bytes < sum(weight.nbytes for weight in base.values()) / 8


def test_a_completion_continues_across_a_sync_with_per_token_versions(engine, learner, model_directory):
    initial_policy = build_learner(model_directory).policy
    learner.step(random_batch())

    async def sync_after_decoding_starts():
        async for _ in engine.stream([7], Sampling(max_new_tokens=5, temperature=0)):
            pass
        await asyncio.to_thread(VLLMUpdater(engine), learner)

    completion, _ = run_blocking(
        gather([engine.sample(PROMPT, Sampling(max_new_tokens=300, temperature=0)), sync_after_decoding_starts()])
    )
    versions = torch.tensor(completion.versions)
    assert set(completion.versions) == {0, 1}
    assert len(completion.tokens) == 300
    assert (
        torch.where(
            versions == 0,
            compute_log_prob_error(initial_policy, PROMPT, completion),
            compute_log_prob_error(learner.policy, PROMPT, completion),
        ).max()
        < 1e-3
    )


def test_an_omitted_transfer_fails_verification_and_blocks_requests(engine, learner):
    class NoOpUpdater(VLLMUpdater):
        def send(self, sampler, learner):
            pass

    learner.step(random_batch())
    with pytest.raises(RuntimeError, match="verification failed"):
        NoOpUpdater(engine)(learner)
    with pytest.raises(RuntimeError, match="last sync failed"):
        engine.generate("a")


@pytest.mark.parametrize("name", ["model.layers.0.mlp.down_proj.weight", "extra.weight"], ids=["missing", "unknown"])
def test_an_unknown_or_missing_weight_fails_the_sync(engine, learner, name):
    class FaultyUpdater(VLLMUpdater):
        def send(self, sampler, learner):
            weights = dict(learner.iter_checkpoint_tensors(torch.float32))
            if weights.pop(name, None) is None:
                weights[name] = torch.ones(1)
            sampler.receive("last.safetensors", safetensors.torch.save(weights))

    learner.policy.model.model.layers[0].mlp.down_proj.weight.data *= 5
    with pytest.raises(Exception, match=r"verification failed|down_proj|extra"):
        FaultyUpdater(engine)(learner)
    with pytest.raises(RuntimeError, match="last sync failed"):
        engine.generate("a")
    engine.resume()


def build_bf16_learner(model_directory, engine, **options):
    """Return a learner whose updates are far below the log-prob tolerance, after two steps with correct syncs."""
    policy = TransformersWrapper.from_pretrained(model_directory, precision="bf16", **options)
    learner = Learner(policy, GRPOLoss(), partial(torch.optim.AdamW, lr=1e-6, weight_decay=0))
    for advantage_scale in 0, 1:  # The first gradient is zero.
        batch = random_batch(groups=1).exclude("old_log_probs")
        learner.step(batch.set("advantage", batch["advantage"] * advantage_scale))
        VLLMUpdater(engine)(learner)
    return learner


def assert_only_checksums_detect(send_weights, engine, learner, cause):
    """After another step, a sync by `send_weights()` must pass without the checksums, and fail with them."""
    learner.step(random_batch(groups=1).exclude("old_log_probs"))
    updater = VLLMUpdater(engine)
    updater.send = lambda sampler, learner: send_weights()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(engine, "find_weight_mismatches", lambda expected: [])
        updater(learner)
    with pytest.raises(RuntimeError, match=f"checksum differs from the learner's for {cause}"):
        updater(learner)
    with pytest.raises(RuntimeError, match="last sync failed"):
        engine.generate("a")
    VLLMUpdater(engine)(learner)


def send_edited_files(engine, learner, edit_tensors):
    for name, content in learner.iter_weight_files(engine.weight_format, torch.bfloat16):
        if name.endswith(".safetensors"):
            content = safetensors.torch.save(edit_tensors(safetensors.torch.load(content)))
        engine.receive(name, content)


@pytest.mark.parametrize("lora_rank", [None, 4], ids=["full", "adapter"])
def test_a_bf16_sync_that_repeats_the_last_version_fails(bf16_engine, model_directory, lora_rank):
    learner = build_bf16_learner(model_directory, bf16_engine, lora_rank=lora_rank)
    stale_files = list(learner.iter_weight_files("adapter", torch.bfloat16))

    def send_stale_files():
        for name, content in stale_files:
            bf16_engine.receive(name, content)

    assert_only_checksums_detect(send_stale_files, bf16_engine, learner, "the lora_" if lora_rank else "model")


@pytest.mark.parametrize(
    ("lora_rank", "dropped", "cause"),
    [
        (None, "1.self_attn.o_proj", r"model.layers.1.self_attn.o_proj.weight, the matrices of layer 1\.( If|$)"),
        (None, "model.norm", r"model.norm.weight\.( If|$)"),  # Its update rounds away.
        (4, "1.self_attn.k_proj", r"the lora_A matrices of layer 1, the lora_B matrices of layer 1\. If"),
    ],
    ids=["matrix", "unchanged", "adapter"],
)
def test_a_bf16_sync_that_drops_one_tensor_fails(bf16_engine, model_directory, lora_rank, dropped, cause):
    def drop_tensor(tensors):
        return {name: tensor for name, tensor in tensors.items() if dropped not in name}

    learner = build_bf16_learner(model_directory, bf16_engine, lora_rank=lora_rank)
    send_weights = partial(send_edited_files, bf16_engine, learner, drop_tensor)
    assert_only_checksums_detect(send_weights, bf16_engine, learner, cause)


def test_a_bf16_sync_that_drops_the_adapter_fails(bf16_engine, model_directory):
    def rename_tensors(tensors):
        return {name.replace("model.layers", "decoder.layers"): tensor for name, tensor in tensors.items()}

    def load_without_activating():
        bf16_engine._engine._lora_request = None  # vLLM keeps the adapter in its slot, but requests do not name it.

    learner = build_bf16_learner(model_directory, bf16_engine, lora_rank=4)
    send_weights = partial(send_edited_files, bf16_engine, learner, rename_tensors)  # vLLM ignores these names.
    assert_only_checksums_detect(send_weights, bf16_engine, learner, "the lora_A matrices of layer 0.*merge_lora")
    assert_only_checksums_detect(load_without_activating, bf16_engine, learner, "the lora_A matrices of layer 0")


def test_a_kernel_weight_that_differs_from_the_received_one_fails_the_sync(engine, learner, tmp_path, monkeypatch):
    row = learner.policy.model.get_input_embeddings().weight[9:10].detach().clone()
    row[0, 0] = row[0, 0].nextafter(torch.tensor(1.0))
    safetensors.torch.save_file({"embed_tokens": row}, rows_path := tmp_path / "rows.safetensors")
    commit = engine.commit

    def commit_and_change_one_bit(version):
        commit(version)
        engine.run_on_engine_workers(WeightSyncExtension.rlmods_set_token_rows, str(rows_path), {"embed_tokens": [9]})

    monkeypatch.setattr(engine, "commit", commit_and_change_one_bit)
    with pytest.raises(RuntimeError, match=r"for the matrices outside the decoder layers\.$"):
        VLLMUpdater(engine)(learner)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bf16", "fp8"])
def test_a_broken_cuda_ipc_sync_fails(model_directory, precision, monkeypatch):
    with VLLMWrapper(model_directory, precision=precision, cache_gb=0.05) as engine:
        assert engine.transfer == "ipc"
        learner = build_bf16_learner(model_directory, engine)
        assert precision == "fp8" or not engine._kernel_verifier.skipped_groups
        stale_tensors = [(name, tensor.clone()) for name, tensor in learner.iter_checkpoint_tensors(torch.bfloat16)]
        learner.step(random_batch(groups=1).exclude("old_log_probs"))
        monkeypatch.setattr(learner, "iter_checkpoint_tensors", lambda dtype, shapes_only=False: iter(stale_tensors))
        with pytest.raises(RuntimeError, match="checksum differs from the learner's for model"):
            VLLMUpdater(engine)(learner)
