"""Under top-k and top-p, the sampler and the learner normalize over the same tokens."""

from functools import partial

import openai
import pytest
import torch
from sampler_records import assert_records_match_model

from rlmods import InputError, Learner, Sampling, TransformersWrapper, cat_batches
from rlmods.collectors import Collector
from rlmods.core.token_records import RECORD_KEYS
from rlmods.envs import AgentEnv, ChatEnv
from rlmods.inference import engine_pool
from rlmods.inference.scheduler import SchedulerConfig
from rlmods.kernels.token_sampling import SamplingBatch, compute_top_log_probs
from rlmods.objectives import GRPOLoss
from rlmods.testing import ScriptedSampler, tiny_model, tiny_policy, tiny_tokenizer
from rlmods.utils.concurrency import gather, run_blocking


@pytest.fixture(scope="module")
def policy():
    return tiny_policy()


@pytest.mark.parametrize(
    "filters", [{"top_k": 30, "top_p": 0.6}, {"top_p": 0.9}, {"top_k": 300}, {"top_k": 2}, {}], ids=str
)
def test_candidates_and_top_tokens_are_those_of_the_model(policy, filters):
    assert_records_match_model(policy, policy, **filters)


def test_records_survive_a_full_cache_and_several_decode_steps_per_schedule(monkeypatch):
    config = partial(SchedulerConfig, decode_steps=16, max_prefill_tokens=7, admission_headroom=1)
    monkeypatch.setattr(engine_pool, "SchedulerConfig", config)
    policy = tiny_policy(cache_gb=60 * 256e-9)
    assert_records_match_model(policy, policy, top_k=20, top_p=0.9)


def test_a_soft_capped_model_on_the_plain_path_with_a_template_that_rewrites_turns():
    template = tiny_tokenizer().chat_template.replace("message.content", "message.content if loop.first else '...'")
    policy = TransformersWrapper(tiny_model("gemma2"), tiny_tokenizer(template), share_prefixes=False)
    assert len(assert_records_match_model(policy, policy, top_k=20, top_p=0.9)) > 3


def test_an_agents_branches_and_streams_keep_their_records(policy):
    async def run_agent(row, endpoint):
        async def request_message(*messages):
            stream = await client.chat.completions.create(model="policy", messages=messages, stream=True)
            parts = [chunk.choices[0].delta.content or "" async for chunk in stream if chunk.choices]
            return {"role": "assistant", "content": "".join(parts)}

        question = {"role": "user", "content": "Hi"}
        async with openai.AsyncOpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key) as client:
            answer = await request_message(question)
            await request_message(question, answer, question)
            await request_message({"role": "user", "content": "Another chat"})
        return 1

    batch = assert_records_match_model(policy, policy, AgentEnv([{"id": 1}], agent=run_agent), top_k=10)
    assert len(batch) < batch["turns"][0] * 3


def test_a_request_without_records_is_unaffected_by_one_with_records(policy):
    plain = Sampling(6, top_k=5, seed=0)
    replayed = Sampling(6, top_k=5, seed=0, replay_candidates=True)
    alone = run_blocking(policy.sample([5, 6], plain))
    together, other = run_blocking(gather(policy.sample([5, 6], sampling) for sampling in (plain, replayed)))
    assert (together.tokens, together.records, other.tokens) == (alone.tokens, {}, alone.tokens)
    assert together.log_probs == pytest.approx(alone.log_probs, abs=1e-5)
    (batch,) = Collector(ChatEnv(["a"]), policy, max_new_tokens=1)
    assert not any(key in batch for key in RECORD_KEYS)


def test_tokens_that_tie_with_the_last_candidate_are_candidates():
    logits = torch.tensor([[1.0, 0, 0, -1, -1, -1], [0.0] * 6])
    batch = SamplingBatch(*torch.tensor([[0, 1, 2, 1.0]] * 2).T)
    for tied_token in range(6):
        tokens = torch.tensor([2, tied_token])
        log_probs = logits.log_softmax(1).gather(1, tokens[:, None])[:, 0]
        log_probs, top_tokens, top_log_probs = compute_top_log_probs(logits, batch, tokens, log_probs, 4)
        assert top_log_probs.isfinite().sum(1).tolist() == [3, 4] and tied_token in top_tokens[1]
        assert log_probs.exp().tolist() == pytest.approx([1 / (torch.e + 2), 1 / 4])


@pytest.mark.parametrize("family", ["llama", "t5"])
def test_the_reference_and_rows_without_candidates_agree_with_the_sampler(family):
    policy = tiny_policy(family)
    collect = partial(Collector, ChatEnv(["Why?"]), policy, group_size=3, max_new_tokens=4, top_k=5)
    batch = cat_batches([*collect(), *collect(replay_candidates=False)])
    learner = Learner(policy, GRPOLoss(kl_coef=1), torch.optim.SGD, micro_batch_tokens=24)
    torch.testing.assert_close(learner.score(batch)["ref_log_probs"], batch["sample_log_probs"], atol=1e-4, rtol=0)
    torch.testing.assert_close(policy.log_probs(batch), batch["sample_log_probs"], atol=1e-4, rtol=0)
    batch["action_mask"].zero_()
    assert not policy.log_probs(batch).any()


def test_a_sampler_that_omits_a_required_record_is_rejected():
    sampler = ScriptedSampler(["4"])
    with pytest.raises(InputError, match="ScriptedSampler does not report top_log_probs=8"):
        list(Collector(ChatEnv(["a"]), sampler, top_log_probs=8))
    sampler.returns_unfiltered_log_probs = False
    with pytest.raises(InputError, match="without reporting the candidates"):
        list(Collector(ChatEnv(["a"]), sampler, top_p=0.9))


def test_the_entropy_of_single_candidates_is_a_positive_zero(policy):
    collector = Collector(ChatEnv(["a"]), policy, max_new_tokens=2, top_k=1)
    list(collector)
    assert str(collector.metrics["entropy"]) == "0.0"
