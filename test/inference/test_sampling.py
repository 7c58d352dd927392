import asyncio
from functools import cache, partial

import peft
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rlmods import InputError, Learner, Sampling, TransformersWrapper, make_batch
from rlmods.inference import engine_pool
from rlmods.inference.kv_cache import KVCache
from rlmods.inference.scheduler import SchedulerConfig
from rlmods.kernels import matmul
from rlmods.models.trainable import add_lora
from rlmods.objectives import GRPOLoss
from rlmods.testing import FAMILIES, check_sampler, tiny_model, tiny_policy, tiny_tokenizer
from rlmods.utils.concurrency import gather, run_blocking


def sample_all(policy, requests, delays=None):
    async def sample_after_delay(request, delay):
        for _ in range(delay):
            await asyncio.sleep(0)
        return await policy.sample(*request)

    return run_blocking(gather(map(sample_after_delay, requests, delays or [0] * len(requests), strict=True)))


def assert_log_probs_match(policy, requests, completions, compute_reference_log_probs, tolerance=1e-4):
    temperature = [sampling.log_prob_temperature for _, sampling in requests]
    batch = make_batch(
        [prompt for prompt, _ in requests], [completion.tokens for completion in completions], temperature=temperature
    )
    reported = torch.tensor([value for completion in completions for value in completion.log_probs])
    torch.testing.assert_close(
        reported, compute_reference_log_probs(policy.model, batch)[batch["action_mask"]], atol=tolerance, rtol=0
    )


def record_token_counts(policy):
    token_counts = []
    policy.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: token_counts.append(ids[0].numel()))
    return token_counts


@pytest.mark.parametrize("family", FAMILIES)
def test_interleaved_requests_get_the_models_log_probs(family, compute_reference_log_probs):
    policy = tiny_policy(family)
    prompts = [[7], list(range(3, 20)), [*range(3, 12), 50], list(range(40, 70))]
    requests = [
        (prompts[index % 4], Sampling(max_new_tokens=3 + 7 * index, temperature=0.6 + 0.1 * index, seed=index))
        for index in range(11)
    ]
    completions = sample_all(policy, requests, delays=[0, 0, 0, 4, 1, 0, 9, 30, 2, 12, 0])
    assert_log_probs_match(policy, requests, completions, compute_reference_log_probs)
    check_sampler(policy, scorer=policy)


@cache
def get_cached_policies(decode_steps):
    """Return a policy with a large cache and one with 50 slots. An engine keeps the scheduler config of its start."""
    return tiny_policy("mistral"), tiny_policy("mistral", cache_gb=50 * 256e-9)


@pytest.mark.parametrize("decode_steps", [1, 4])
@given(st.lists(st.tuples(st.integers(1, 8), st.integers(1, 30), st.integers(0, 12)), min_size=1, max_size=10))
def test_chunked_prefill_and_preemption_change_no_token(compute_reference_log_probs, decode_steps, schedule):
    requests = [
        (list(range(3, 3 * size + 1)), Sampling(max_new_tokens=length, seed=seed, end_tokens=range(3, 12)))
        for seed, (size, length, _) in enumerate(schedule)
    ]
    unconstrained_policy, policy = get_cached_policies(decode_steps)
    expected = sample_all(unconstrained_policy, requests)
    config = partial(SchedulerConfig, decode_steps=decode_steps, max_prefill_tokens=7, admission_headroom=1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(engine_pool, "SchedulerConfig", config)
        completions = sample_all(policy, requests, [delay for *_, delay in schedule])
    assert [completion.tokens for completion in completions] == [completion.tokens for completion in expected]
    assert_log_probs_match(policy, requests, completions, compute_reference_log_probs)


def test_a_group_prefills_its_prompt_once_and_finished_rows_are_removed():
    policy = tiny_policy()
    token_counts = record_token_counts(policy)
    sample_all(policy, [(list(range(3, 43)), Sampling(max_new_tokens=length, seed=0)) for length in (1, 2, 2, 4)])
    assert token_counts == [39 + 4, 3, 1, 1]


def test_a_late_request_joins_the_running_batch():
    policy = tiny_policy()
    token_counts = record_token_counts(policy)
    sample_all(policy, [([5], Sampling(max_new_tokens=length, seed=0)) for length in (12, 2)], delays=[0, 4])
    assert (token_counts[0], token_counts.count(2), len(token_counts)) == (1, 2, 12)


def test_two_thousand_requests_queue_within_the_cache(monkeypatch):
    capacities = []
    grow = KVCache.grow
    monkeypatch.setattr(KVCache, "grow", lambda cache, capacity: capacities.append(capacity) or grow(cache, capacity))
    policy = tiny_policy(cache_gb=2000 * 256e-9)
    requests = [([3 + index % 250] * 4, Sampling(max_new_tokens=2 + index % 5, seed=index)) for index in range(2000)]
    assert len(sample_all(policy, requests)) == 2000
    assert 1000 < max(capacities) <= 2001 and 0.5 < policy.pop_metrics()["perf/cache_usage"] <= 1


def test_1024_requests_run_at_once():
    policy = tiny_policy()
    token_counts = record_token_counts(policy)
    sample_all(policy, [([5], Sampling(max_new_tokens=1, seed=index)) for index in range(1100)])
    assert token_counts == [1024, 76]


def test_groups_with_one_system_prompt_compute_it_once():
    policy = tiny_policy()
    system_prompt = list(range(3, 103))
    token_counts = record_token_counts(policy)
    sample_all(policy, [([*system_prompt, first, 5], Sampling(max_new_tokens=1)) for first in (7, 8, 9) * 4])
    assert token_counts == [100 + 3 + 12]


def test_greedy_equals_transformers():
    policy = tiny_policy("gemma2")
    prompt = list(range(5, 20))
    expected = policy.model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=20)[0, 15:].tolist()
    assert sample_all(policy, [(prompt, Sampling(max_new_tokens=20, temperature=0))])[0].tokens == expected


def test_the_checkpoints_generation_config_gives_only_its_end_tokens(compute_reference_log_probs):
    model = tiny_model()
    model.generation_config.update(do_sample=True, top_k=1, repetition_penalty=1.3, eos_token_id=[2, *range(7, 47)])
    model.save_pretrained("saved")
    tiny_tokenizer().save_pretrained("saved")
    policy = TransformersWrapper.from_pretrained("saved", device="cpu")
    batch = policy.generate("Hi", samples=64, max_new_tokens=6, seed=0)
    torch.testing.assert_close(
        batch["sample_log_probs"], compute_reference_log_probs(policy.model, batch), atol=1e-4, rtol=0
    )
    completions = [tuple(row["tokens"][row["action_mask"]].tolist()) for row in batch]
    assert len(set(completions)) > 50 and 10 < batch["truncated"].sum() < 54
    for completion, truncated in zip(completions, batch["truncated"], strict=True):
        assert [token == 2 or 7 <= token < 47 for token in completion] == [False] * (len(completion) - 1) + [
            not truncated
        ]


def test_a_stop_string_over_several_tokens():
    policy = tiny_policy()
    text = policy.generate("Hi", max_new_tokens=40, seed=1)["history"][0].completion
    start = next(i for i in range(3, 30) if text[i : i + 2].isascii() and text.find(text[i : i + 2]) == i)
    row = policy.generate("Hi", max_new_tokens=40, seed=1, stop=text[start : start + 2])[0]
    assert row["history"].completion == text[:start] and not row["truncated"]
    assert policy.tokenizer.decode(row["tokens"]).endswith(text[start : start + 2])


def test_a_seed_makes_sampling_reproducible():
    policy = tiny_policy()
    first, repeated, other = (policy.generate("Hi", samples=2, max_new_tokens=32, seed=s)["history"] for s in (1, 1, 2))
    assert first == repeated and first != other and first[0] != first[1]
    assert policy.generate("Hi")["history"] != policy.generate("Hi")["history"]


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_packed_weights_follow_weight_updates(family, lora, monkeypatch):
    monkeypatch.setattr(matmul, "has_onednn", lambda: True)
    model = tiny_model(family, hidden_size=256, initializer_range=0.03)
    policy = TransformersWrapper(add_lora(model, 4) if lora else model, tiny_tokenizer())
    for _ in range(2):
        check_sampler(policy, scorer=policy)
        for weight in policy.parameters():
            weight.data += 0.02 * torch.randn_like(weight)


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2", "mixtral", "lfm2"])
def test_bf16_sampling_and_scoring_are_close_to_float32(family, compute_reference_log_probs):
    policy = tiny_policy(family, precision="bf16")
    requests = [([5, 6, 7], Sampling(max_new_tokens=8, seed=0))]
    assert_log_probs_match(policy, requests, sample_all(policy, requests), compute_reference_log_probs, tolerance=0.1)
    batch = make_batch([[5, 6]] * 2, [[7, 8], [9]])
    policy(batch)["log_probs"].sum().backward()
    torch.testing.assert_close(batch["log_probs"], compute_reference_log_probs(policy.model, batch), atol=0.1, rtol=0)


def test_the_context_length_truncates_a_completion_and_rejects_a_prompt():
    policy = tiny_policy("gpt2")
    (completion,) = sample_all(policy, [([5] * 509, Sampling(seed=0))])
    assert (len(completion.tokens), completion.truncated) == (3, True)
    with pytest.raises(InputError, match="512"):
        sample_all(policy, [([5] * 512, Sampling())])


def test_cancellation_and_errors_leave_the_sampler_usable():
    policy = tiny_policy()

    async def cancel_one_request():
        cancelled_task = asyncio.ensure_future(policy.sample([5, 6], Sampling(max_new_tokens=400, seed=0)))
        await policy.sample([7], Sampling(max_new_tokens=3, seed=0))
        cancelled_task.cancel()

    run_blocking(cancel_one_request())
    weight = policy.model.model.norm.weight.data
    weight.fill_(torch.nan)
    with pytest.raises(FloatingPointError, match="not finite"):
        policy.generate("Hi", samples=2)
    weight.fill_(2)
    check_sampler(policy, scorer=policy)


def test_blocking_calls_work_inside_a_running_loop():
    policy = tiny_policy()

    async def run_notebook_cell():
        return policy.generate("Hi", max_new_tokens=4, seed=0)["history"]

    assert asyncio.run(run_notebook_cell()) == policy.generate("Hi", max_new_tokens=4, seed=0)["history"]


@pytest.mark.parametrize("family", ["llama", "mamba"], ids=["tree", "plain"])
def test_episodes_are_exact_and_end(family, assert_episodes_are_exact, assert_collection_terminates):
    policy = tiny_policy(family)
    assert_collection_terminates(policy)
    assert_episodes_are_exact(policy, policy.model)


@pytest.mark.parametrize("share_prefixes", [True, False], ids=["tree", "plain"])
def test_neither_dropout_nor_the_generation_config_reaches_a_decoder(share_prefixes, assert_ignores_generation_config):
    model = tiny_model("gpt2", pad_token_id=2, resid_pdrop=0.5)
    end_tokens = [2, *range(7, 47)]
    model.generation_config.update(do_sample=True, top_k=1, repetition_penalty=1.3, eos_token_id=end_tokens)
    policy = TransformersWrapper(model, tiny_tokenizer(), share_prefixes=share_prefixes)
    assert_ignores_generation_config(policy.train(), tiny_model("gpt2", pad_token_id=2), end_tokens)


@pytest.mark.parametrize("share_prefixes", [True, False], ids=["tree", "plain"])
def test_turns_use_the_synced_adapter_and_tied_embedding(share_prefixes, assert_turns_use_synced_weights):
    def build_policy():
        model = add_lora(tiny_model(tie_word_embeddings=True).bfloat16(), 2)
        model.get_input_embeddings().requires_grad_(True)
        return TransformersWrapper(model, tiny_tokenizer(), share_prefixes=share_prefixes)

    assert_turns_use_synced_weights(build_policy(), Learner(build_policy(), GRPOLoss(), torch.optim.SGD))


@pytest.mark.parametrize(("layers", "cause"), [(1, "Missing key"), (3, "Unexpected key")])
def test_weights_with_other_names_are_rejected(layers, cause):
    with pytest.raises(RuntimeError, match=cause):
        tiny_policy().load_weights(TransformersWrapper(tiny_model(num_hidden_layers=layers)))


def test_a_tied_sampler_rejects_an_untied_policy():
    with pytest.raises(InputError, match="another model"):
        TransformersWrapper(tiny_model(tie_word_embeddings=True)).load_weights(tiny_policy())


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("dora", [False, True])
def test_an_adapter_merged_into_packed_weights_gives_the_models_log_probs(family, dora, compute_reference_log_probs):
    config = peft.LoraConfig(
        target_modules="all-linear", init_lora_weights=False, use_dora=dora, fan_in_fan_out=family == "gpt2"
    )
    policy = TransformersWrapper(peft.get_peft_model(tiny_model(family, hidden_size=256), config), tiny_tokenizer())
    batch = policy.generate("Hi", samples=2, max_new_tokens=8, seed=0)
    torch.testing.assert_close(
        batch["sample_log_probs"], compute_reference_log_probs(policy.model, batch), atol=5e-4, rtol=0
    )
