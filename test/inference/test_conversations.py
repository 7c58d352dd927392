import asyncio
from contextlib import aclosing
from dataclasses import replace
from functools import cache, partial

import pytest
import torch
from hybrid_models import HYBRID_FAMILIES, build_hybrid_policy
from hypothesis import given, settings
from hypothesis import strategies as st

from rlmods import Sampling, TransformersWrapper, make_batch
from rlmods.collectors import Collector
from rlmods.envs import ChatEnv, Dialogue
from rlmods.inference import engine_pool
from rlmods.inference.kv_cache import KVCache
from rlmods.inference.scheduler import SchedulerConfig
from rlmods.testing import FAMILIES, tiny_policy
from rlmods.utils.concurrency import gather, run_blocking

# Like templates that remove reasoning, this drops the start of each assistant message but the last.
REWRITING_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{{ m.content.split(' ', 1)[-1] if m.role == 'assistant' and not loop.last else m.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def run_conversations(policy, plans):
    """Run conversations concurrently, and return each turn's prompt and completion.

    A plan is a first prompt and a list of turns. A turn has: the event loop iterations to wait after it, the numbers of
    tokens to remove and to append after it, and its `max_new_tokens`.
    """
    exchanges = []

    async def run_conversation(seed, first_prompt, turns):
        tokens = list(first_prompt)
        with policy.conversation() as key:
            for delay, removed_count, added_count, length in turns:
                completion = await policy.sample(tokens, Sampling(max_new_tokens=length, seed=seed, conversation=key))
                exchanges.append((tokens, completion))
                for _ in range(delay):
                    await asyncio.sleep(0)
                context = [*tokens, *completion.tokens]
                tokens = [*context[: max(1, len(context) - removed_count)], *range(5, 5 + added_count)]

    run_blocking(gather(run_conversation(seed, *plan) for seed, plan in enumerate(plans)))
    return exchanges


def assert_log_probs_match(model, exchanges, compute_reference_log_probs):
    batch = make_batch([prompt for prompt, _ in exchanges], [completion.tokens for _, completion in exchanges])
    reported = torch.tensor([value for _, completion in exchanges for value in completion.log_probs])
    torch.testing.assert_close(
        reported, compute_reference_log_probs(model, batch)[batch["action_mask"]], atol=1e-4, rtol=0
    )


TURN = st.tuples(st.integers(0, 12), st.sampled_from([0, 0, 3, 30]), st.integers(0, 40), st.integers(1, 9))
PLAN = st.tuples(st.sampled_from([(9,), (9, 8, 7), tuple(range(20, 40))]), st.lists(TURN, min_size=1, max_size=4))
get_cached_policy = cache(tiny_policy)


@pytest.mark.parametrize("family", [*FAMILIES])
@settings(max_examples=8)
@given(plans=st.lists(PLAN, min_size=2, max_size=6), cache_gb=st.sampled_from([None, 5e-5]))
def test_interleaved_turns_get_the_models_log_probs(family, plans, cache_gb, compute_reference_log_probs):
    policy = get_cached_policy(family, cache_gb=cache_gb)
    assert_log_probs_match(policy.model, run_conversations(policy, plans), compute_reference_log_probs)


get_cached_hybrid_policy = cache(build_hybrid_policy)


@pytest.mark.parametrize("family", [*HYBRID_FAMILIES, "mamba2"])
@settings(max_examples=4)
@given(plans=st.lists(PLAN, min_size=2, max_size=4), cache_gb=st.sampled_from([None, 3e-5]), pipelined=st.booleans())
def test_interleaved_turns_of_hybrid_models(family, plans, cache_gb, pipelined, compute_reference_log_probs):
    policy = get_cached_hybrid_policy(family, lora=True)
    policy.cache_gb = cache_gb
    policy.release_device_memory()
    policy.end_tokens = set(range(3, 30))
    with pytest.MonkeyPatch.context() as patch:
        if pipelined:
            patch.setattr(
                engine_pool, "SchedulerConfig", partial(SchedulerConfig, decode_steps=16, max_prefill_tokens=13)
            )
        assert_log_probs_match(policy.model, run_conversations(policy, plans), compute_reference_log_probs)


def record_token_counts(policy):
    counts = []
    policy.model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: counts.append(inputs[0].numel()))
    return counts


def test_recurrent_states_share_a_few_shot_prefix_and_each_prompt(compute_reference_log_probs):
    policy = build_hybrid_policy("qwen3_5_text")
    embedded_counts = record_token_counts(policy)
    plans = [((*range(3, 103), *[first] * 11), [(0, 0, 0, 5)]) for first in (4, 5, 6) for _ in range(4)]
    exchanges = run_conversations(policy, plans)
    assert sum(embedded_counts) == 100 + 3 * 10 + sum(len(completion.tokens) for _, completion in exchanges)
    assert_log_probs_match(policy.model, exchanges, compute_reference_log_probs)


def test_a_rewritten_turn_continues_from_the_previous_branch_point(compute_reference_log_probs):
    policy = build_hybrid_policy("nemotron_h")
    embedded_counts = record_token_counts(policy)
    exchanges = run_conversations(policy, [(tuple(range(3, 53)), [(0, 8, 40, 4)] * 10)])
    assert sum(embedded_counts) < 2.5 * len(exchanges[-1][0])
    assert_log_probs_match(policy.model, exchanges, compute_reference_log_probs)


def test_shared_kv_layers_have_no_cache_of_their_own():
    policy = get_cached_hybrid_policy("gemma4_text", lora=True)
    layers = policy.backend.layers
    assert [layer.kv_source for layer in layers.attention] == [None, None, 0, 1]
    cache = KVCache(layers.attention, torch.float32, torch.device("cpu"))
    cache.grow(10)
    tensors = {id(tensor): tensor for layer in cache.layers for tensor in layer}.values()
    assert sum(map(torch.numel, tensors)) == 10 * layers.count_kv_values() == 10 * 2 * 2 * (8 + 16)


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_no_token_is_computed_twice_and_nothing_is_kept_afterwards(family):
    policy = tiny_policy() if family == "llama" else build_hybrid_policy(family)
    embedded_counts = record_token_counts(policy)
    exchanges = run_conversations(policy, [(tuple(range(3, 53)), [(delay, 0, 10, 6)] * 4) for delay in (0, 3, 40)])
    final = sorted(len(prompt) + len(completion.tokens) for prompt, completion in exchanges if len(prompt) > 90)
    assert len(final) == 3 and sum(embedded_counts) == 49 + sum(length - 50 for length in final)
    run_blocking(asyncio.sleep(0))
    assert not policy._engines.active


def test_one_long_turn_evicts_no_other_conversation(compute_reference_log_probs):
    policy = tiny_policy(cache_gb=4e-4)
    embedded_counts = []
    hook = policy.model.get_input_embeddings().register_forward_hook(
        lambda _, x, __: embedded_counts.append(x[0].numel())
    )
    plans = [((9, 8), [(0, 0, 250, 5), (0, 0, 0, 5)]), *[((9, 8), [(100, 0, 1, 5)] * 2)] * 30]
    exchanges = run_conversations(policy, plans)
    hook.remove()
    assert sum(embedded_counts) == 1 + sum(
        len(prompt) + len(completion.tokens) - 2 for prompt, completion in exchanges if len(prompt) > 2
    )
    assert_log_probs_match(policy.model, exchanges, compute_reference_log_probs)


def test_waiting_conversations_stay_within_the_cache(monkeypatch, compute_reference_log_probs):
    policy = tiny_policy(cache_gb=2e-4)
    exchanges = run_conversations(policy, [((first, *range(3, 52)), [(200, 0, 4, 3)] * 2) for first in range(60, 160)])
    assert 0.5 < policy.pop_metrics()["perf/cache_usage"] <= 1
    assert_log_probs_match(policy.model, exchanges, compute_reference_log_probs)


@pytest.mark.parametrize("family", ["llama", "gemma2", "lfm2", "mamba"])
def test_a_completion_continues_after_a_weight_update(family, compute_reference_log_probs):
    policy = tiny_policy(family)
    old = tiny_policy(family)
    new = tiny_policy(family, seed=1)

    async def stream_with_weight_update():
        chunks = []
        async for chunk in policy.stream([5, 6, 7], Sampling(max_new_tokens=12, seed=0)):
            chunks.append(chunk)
            if len(chunks) == 5:
                policy.load_weights(new)
                policy.version = 1
        return chunks

    chunks = run_blocking(stream_with_weight_update())
    batch = make_batch([[5, 6, 7]], [[chunk.tokens[0] for chunk in chunks]])
    expected = [compute_reference_log_probs(source.model, batch)[0, 3:].tolist() for source in (old, new)]
    assert [chunk.versions[0] for chunk in chunks] == [0] * 5 + [1] * 7 and chunks[-1].truncated
    assert [chunk.log_probs[0] for chunk in chunks] == pytest.approx(expected[0][:5] + expected[1][5:], abs=1e-4)


def test_a_stream_equals_the_completion_and_closing_it_cancels_the_request():
    policy = tiny_policy()
    sampling = Sampling(max_new_tokens=8, seed=3)
    passes = []

    async def stream_tokens(limit):
        tokens = []
        async with aclosing(policy.stream([5], replace(sampling, max_new_tokens=400))) as chunks:
            async for chunk in chunks:
                tokens += chunk.tokens
                if len(tokens) == limit:
                    break
        await asyncio.sleep(0.1)
        return tokens

    expected = run_blocking(policy.sample([5], sampling))
    policy.model.get_input_embeddings().register_forward_hook(lambda *_: passes.append(None))
    assert run_blocking(stream_tokens(8)) == expected.tokens and len(passes) < 11


@pytest.mark.parametrize("template", [None, REWRITING_TEMPLATE], ids=["default", "rewriting"])
def test_a_real_models_turns_agree_with_the_trainer(template):
    def ask_follow_ups(episode):
        yield
        yield "Why? One sentence."
        yield "Thanks. Say goodbye."

    policy = TransformersWrapper.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", device="cpu")
    policy.tokenizer.chat_template = template or policy.tokenizer.chat_template
    env = ChatEnv(["Name a good pet."], [Dialogue(ask_follow_ups)])
    batch = next(iter(Collector(env, policy, group_size=2, max_new_tokens=48, temperature=0.7, stop=[".", "!", ","])))
    with torch.no_grad():
        max_error = (policy(batch)["log_probs"] - batch["sample_log_probs"]).abs().max()
    assert max_error < 1e-4 and batch["turns"].max() == 3 and (len(batch) > 2) == bool(template)
