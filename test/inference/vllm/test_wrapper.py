"""Tests on a real vLLM engine. On a GPU they also exercise sleep mode."""

import importlib
import multiprocessing
import os
import time

import numpy as np
import openai
import pytest
import torch
from sampler_records import assert_records_match_model
from transformers import GenerationConfig
from vllm_helpers import ENGINE_OPTIONS, PROMPT, build_learner, compute_log_prob_error, save_tiny_model

import rlmods
from rlmods import InputError, Learner, Sampling, TransformersWrapper, VLLMWrapper, make_batch
from rlmods.collectors import Collector, VLLMUpdater
from rlmods.envs import AgentEnv, ChatEnv
from rlmods.inference.vllm.settings import import_vllm
from rlmods.objectives import GRPOLoss
from rlmods.testing import check_sampler, random_batch, tiny_model, tiny_tokenizer
from rlmods.utils.concurrency import gather, run_blocking

pytestmark = pytest.mark.vllm


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    model_directory = save_tiny_model(tmp_path_factory.mktemp("tied"), tie_word_embeddings=True)
    GenerationConfig(do_sample=True, top_k=1, repetition_penalty=1.3, eos_token_id=[2, 258]).save_pretrained(
        model_directory
    )
    return model_directory


@pytest.fixture(scope="module")
def engine(model_directory):
    with VLLMWrapper.from_pretrained(model_directory, **ENGINE_OPTIONS) as engine:
        yield engine


@pytest.fixture
def learner(model_directory, engine):
    learner = build_learner(model_directory)
    VLLMUpdater(engine)(learner)
    return learner


def test_sampler_contract(engine, learner):
    check_sampler(engine, scorer=learner.policy)
    greedy = run_blocking(engine.sample(PROMPT, Sampling(max_new_tokens=8, temperature=0)))
    assert compute_log_prob_error(learner.policy, PROMPT, greedy).max() < 1e-4
    assert len(run_blocking(engine.sample([5] * 510, Sampling(end_tokens=[], seed=0))).tokens) <= 2
    with pytest.raises(InputError, match="context holds 512"):
        engine.generate("a" * 600)


def test_more_seeded_prompts_than_fit_in_one_engine_step(engine):
    requests = (engine.sample([3 + seed, *PROMPT], Sampling(max_new_tokens=1, seed=seed)) for seed in range(100))
    assert [len(completion.tokens) for completion in run_blocking(gather(requests))] == [1] * 100


def test_stop_strings_and_streaming(engine):
    async def stream_tokens(sampling):
        return [chunk.tokens async for chunk in engine.stream(PROMPT, sampling)]

    tokens = run_blocking(engine.sample(PROMPT, Sampling(max_new_tokens=60, seed=1))).tokens
    assert run_blocking(stream_tokens(Sampling(max_new_tokens=60, seed=1))) == [[token] for token in tokens]
    texts = [engine.tokenizer.decode(tokens[end - 2 : end]) for end in range(5, len(tokens))]
    end, stop = next((end, text) for end, text in enumerate(texts, 5) if text.isascii())
    completion = run_blocking(engine.sample(PROMPT, Sampling(max_new_tokens=60, seed=1, stop=stop)))
    assert completion.tokens == tokens[:end]
    assert not completion.truncated


def test_the_reasoning_budget_closes_a_prefill(engine, learner):
    prompt = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "<think>So"}]
    batch = engine.generate(prompt, samples=4, seed=0, max_reasoning_tokens=5, max_new_tokens=24)
    is_closed = batch["metrics", "reasoning/budget_reached"].bool()
    assert is_closed.any()
    assert all(history.final_response for history in batch[is_closed]["history"])
    torch.testing.assert_close(learner.policy.log_probs(batch), batch["sample_log_probs"], atol=1e-4, rtol=0)


def test_top_k_without_candidate_replay_serves_evaluation_but_not_training(engine):
    assert rlmods.evaluate(engine, ChatEnv(["a"]), top_k=2, max_new_tokens=2)["prompts"] == 1
    with pytest.raises(InputError, match="top_k and top_p"):
        Collector(ChatEnv(["a"]), engine, top_k=2, replay_candidates=False)


@pytest.mark.parametrize(
    "filters", [{"top_k": 30, "top_p": 0.6}, {"top_p": 0.9}, {"top_k": 5, "stop": "e"}, {}], ids=str
)
def test_candidates_and_top_tokens_are_those_of_the_model(engine, learner, filters):
    assert_records_match_model(engine, learner.policy, **filters)


@pytest.mark.parametrize("interruption", [None, "stop", "pause"])
def test_routed_experts_cover_each_position_once(engine, interruption, monkeypatch):
    """vLLM's CPU build reports no routing, so each final output gets the positions of its inputs as expert ids."""
    generate_outputs = engine._engine._generate_outputs

    async def add_routing(prompt, params, request_id):
        length = len(prompt)
        async for output in generate_outputs(prompt, params, request_id):
            length += len(output.outputs[0].token_ids)
            if output.finished and length > len(prompt):
                positions = np.arange(params.routed_experts_prompt_start, length - 1)
                output.outputs[0].routed_experts = positions.reshape(-1, 1, 1)
            yield output

    async def stream_chunks(sampling):
        chunks = []
        async for chunk in engine.stream(PROMPT, sampling):
            chunks.append(chunk)
            if interruption == "pause" and len(chunks) == 3:
                engine.pause()
                engine.resume()
        return chunks

    monkeypatch.setattr(engine._engine, "_generate_outputs", add_routing)
    monkeypatch.setattr(engine._engine, "reports_routing", True)
    stop = list("abcdefghij") if interruption == "stop" else ()
    chunks = run_blocking(stream_chunks(Sampling(60, seed=1, stop=stop, replay_routing=True, recorded_length=150)))
    assert chunks[-1].truncated == (interruption != "stop")
    assert chunks[-1].records["sample_experts"].values.ravel().tolist() == list(range(149, 199 + len(chunks)))


def test_the_engine_serves_as_a_reference(engine, learner):
    student = TransformersWrapper(tiny_model(), tiny_tokenizer())
    batch = Learner(student, GRPOLoss(kl_coef=1), torch.optim.SGD, reference=engine).score(random_batch())
    torch.testing.assert_close(batch["ref_log_probs"], learner.log_probs(batch), atol=1e-4, rtol=0)
    with pytest.raises(InputError, match="temperature 1 only"):
        engine(batch.set("temperature", torch.full([len(batch)], 0.7)))


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"max_num_seq": 3}, "Did you mean 'max_num_seqs'"), ({"logprobs_mode": "raw_logprobs"}, "cannot be set")],
)
def test_invalid_engine_options_are_rejected(model_directory, options, cause):
    with pytest.raises(InputError, match=cause):
        VLLMWrapper(model_directory, **options)


@pytest.mark.parametrize(("transfer", "expected_utilization"), [("ipc", 0.3), ("nccl", 0.9)])
def test_on_a_gpu_the_engine_is_spawned_and_leaves_memory_for_syncs(
    model_directory, transfer, expected_utilization, monkeypatch
):
    class StartIntercepted(Exception):
        pass

    def check_arguments(sampler, arguments):
        assert arguments.gpu_memory_utilization == expected_utilization
        assert os.environ["VLLM_WORKER_MULTIPROC_METHOD"] == "spawn"
        raise StartIntercepted

    import_vllm()
    importlib.import_module("vllm.engine.arg_utils")  # It must detect the real platform.
    monkeypatch.delenv("VLLM_WORKER_MULTIPROC_METHOD")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(VLLMWrapper, "_start_engine", check_arguments)
    with pytest.raises(StartIntercepted):
        VLLMWrapper(model_directory, precision="bf16", transfer=transfer)


def test_the_generation_config_gives_only_its_end_tokens(engine, learner, assert_ignores_generation_config):
    assert_ignores_generation_config(engine, learner.policy.model, [2, 258], tolerance=1e-3)


def test_episodes_are_exact_and_collection_terminates(
    engine, learner, assert_episodes_are_exact, assert_collection_terminates
):
    assert_collection_terminates(engine)
    assert_episodes_are_exact(engine, learner.policy.model, tolerance=1e-3)


def test_an_agent_gets_exact_log_probs(engine, learner):
    async def run_agent(row, endpoint):
        async def request_message(*messages):
            return (await client.chat.completions.create(model="policy", messages=messages)).choices[0].message

        question = {"role": "user", "content": row["question"]}
        async with openai.AsyncOpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key) as client:
            first, second = await gather(request_message(question) for _ in range(2))
            await request_message(question, first, question)
            await request_message({"role": "user", "content": f"Summary: {second.content}"})
        return 1

    (batch,) = Collector(AgentEnv([{"question": "Hi"}], agent=run_agent), engine, group_size=2, max_new_tokens=6)
    assert (len(batch), batch["turns"].unique().tolist()) == (6, [4])
    torch.testing.assert_close(learner.policy.log_probs(batch), batch["sample_log_probs"], atol=1e-4, rtol=0)


def test_end_tokens_as_padding_on_both_sides_change_no_score(engine, learner):
    rows = make_batch([[3] * 5, [4, 2, 4]], [[9] * 3, [5, 6, 2]])
    padded = rows.apply(lambda values: torch.nn.functional.pad(values, (5, 0)))
    padded["tokens"].masked_fill_(~padded["attention_mask"], 2)
    torch.testing.assert_close(engine.log_probs(padded)[:, 5:], learner.log_probs(rows), atol=1e-4, rtol=0)


def test_a_dead_engine_is_reported_immediately(engine):
    (core,) = (child for child in multiprocessing.active_children() if "EngineCore" in child.name)
    core.kill()
    started = time.monotonic()
    with pytest.raises(RuntimeError, match=r"engine has died\. .* SIGKILL"):
        list(Collector(ChatEnv(["a"]), engine))
    assert time.monotonic() - started < 30
