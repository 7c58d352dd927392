import pytest
import torch

from rlmods import InputError, TransformersWrapper
from rlmods.collectors import Collector
from rlmods.envs import ChatEnv, InOrder, Reward, Transform
from rlmods.testing import ScriptedSampler, check_env, tiny_model, tiny_tokenizer

TEMPLATE_WITHOUT_COMPLETIONS = (
    "{% for m in messages %}{{ m.role }}: {{ m.content if m.role == 'user' else '...' }}</s>{% endfor %}assistant: "
)


class RequestMoreTurns(Transform):
    def __init__(self, turns):
        self.turns = turns

    def on_turn(self, episode):
        episode["token_rewards"][-1] += 0.25
        if len(episode["history"]) < 2 * self.turns:
            episode["history"].append("user", "Again")


def collect_first_batch(env, sampler, group_size=1, **options):
    return next(iter(Collector(env, sampler, group_size=group_size, **options)))


def decode_rows(batch, tokenizer, mask="attention_mask"):
    return [tokenizer.decode(row["tokens"][row[mask]]) for row in batch]


def test_hooks_run_in_order_and_can_edit_the_prompt_and_the_reward():
    class EditPromptAndReward(Transform):
        async def on_reset(self, episode):
            episode["history"][-1]["content"] += " Please."

        def on_end(self, episode):
            episode["reward"] *= 10

    env = ChatEnv(
        [{"q": "Hi.", "n": 2}],
        [Reward(lambda n: n), EditPromptAndReward()],
        columns={"prompt": "q"},
        system_prompt="Be.",
    )
    batch = collect_first_batch(env, sampler := ScriptedSampler("Yo"), group_size=2)
    assert decode_rows(batch, sampler.tokenizer) == ["<s>system: Be.</s>\nuser: Hi. Please.</s>\nassistant: Yo</s>"] * 2
    assert batch["reward"].tolist() == [20, 20] and batch["info"][0]["n"] == 2 and env.rows[0]["prompt"] == "Hi."
    check_env(env)


def test_sampled_ids_are_never_encoded_again(smol_tokenizer):
    noncanonical_ids = smol_tokenizer.convert_tokens_to_ids(["a", "b", "<|im_end|>"])
    assert len(smol_tokenizer.encode("ab")) == 1
    sampler = ScriptedSampler([noncanonical_ids], smol_tokenizer)
    (row,) = collect_first_batch(ChatEnv(["Hi"], [RequestMoreTurns(2)]), sampler)
    assert row["tokens"][row["action_mask"]].tolist() == noncanonical_ids * 2
    assert sampler.prompts[1][: len(sampler.prompts[0]) + 3] == sampler.prompts[0] + noncanonical_ids
    assert smol_tokenizer.decode(row["tokens"]) + "\n" == row["history"].render(smol_tokenizer)
    assert row["attention_mask"].all() and row["token_rewards"].sum() == 0.5


@pytest.mark.parametrize(("options", "rows"), [({}, 1), ({"chat_template": TEMPLATE_WITHOUT_COMPLETIONS}, 3)])
def test_each_token_is_scored_in_the_context_that_it_was_sampled_in(options, rows):
    policy = TransformersWrapper(tiny_model(), tiny_tokenizer(**options))
    env = ChatEnv(["Hi"], [RequestMoreTurns(3), Reward(lambda lengths: lengths)])
    collector = Collector(env, policy, group_size=2, end_tokens=range(3, 20), seed=1)
    batch = next(iter(collector))
    assert batch["episode_id"].tolist() == [0] * rows + [1] * rows
    torch.testing.assert_close(policy(batch)["log_probs"], batch["sample_log_probs"], atol=1e-4, rtol=0)
    assert collector.metrics["reward/mean"] == batch["action_mask"].sum() / 2 + 0.75


def test_an_endless_chat_is_truncated_by_turns_or_by_the_context():
    batch = collect_first_batch(ChatEnv(["Hi"], [RequestMoreTurns(99)], max_turns=3), sampler := ScriptedSampler("x"))
    assert decode_rows(batch, sampler.tokenizer, "action_mask") == ["x</s>" * 3] and batch["truncated"].all()
    sampler.context_length = 64
    batch = collect_first_batch(ChatEnv(["Hi"], [RequestMoreTurns(99)]), sampler)
    assert batch["tokens"].shape[1] <= 64 and batch["truncated"].all()


def test_a_transform_can_end_the_episode():
    class EndEpisode(Transform):
        def on_turn(self, episode):
            episode["done"] = True

    batch = collect_first_batch(ChatEnv(["Hi"], [RequestMoreTurns(5), EndEpisode()]), ScriptedSampler("x"))
    assert batch["action_mask"].sum() == 2 and not batch["truncated"].any()


def build_overlong_env(overlong, limit=30):
    return ChatEnv(["short", "a long story " * 5 + "Why?"], max_prompt_tokens=limit, overlong=overlong, order=InOrder())


def test_an_overlong_prompt_raises_before_sampling():
    with pytest.raises(InputError, match=r"row 2: The prompt has 89 tokens, over the limit of 30.*overlong=drop"):
        Collector(build_overlong_env("error"), ScriptedSampler("x"))


def test_overlong_prompts_are_dropped_and_counted():
    with pytest.warns(UserWarning, match="1 of 2 prompts"):
        collector = Collector(
            build_overlong_env("drop"), ScriptedSampler("x"), prompts_per_step=2, group_size=1, steps=1
        )
    assert next(iter(collector))["prompt_id"].tolist() == [0, 0] and collector.metrics["prompts/overlong"] == 1
    with pytest.raises(InputError, match="Every prompt"):
        Collector(build_overlong_env("drop", 5), ScriptedSampler("x"))


@pytest.mark.filterwarnings("ignore:.*will be truncated")
def test_truncation_keeps_the_role_markers_and_the_question():
    batch = collect_first_batch(build_overlong_env("truncate"), sampler := ScriptedSampler("x"))
    assert decode_rows(batch, sampler.tokenizer)[1] == "<s>user: story Why?</s>\nassistant: x</s>"
    assert batch["tokens"][1, :30].tolist() == sampler.prompts[1] and batch["history"][1].prompt == "story Why?"
    with pytest.raises(InputError, match="template alone"):
        Collector(build_overlong_env("truncate", 8), sampler)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"question": "x"}, r"no 'prompt' column, only \['question'\]"),
        ({"prompt": None}, "must be text or a list"),
        ({"prompt": "", "answer": "1"}, "is empty"),
        ({"prompt": [{"content": "x"}]}, "must look like"),
        ({"prompt": [{"role": "assistant", "content": "x"}]}, "nothing to reply to"),
    ],
)
def test_malformed_rows_are_named(row, cause):
    with pytest.raises(InputError, match=f"row 2: .*{cause}"):
        ChatEnv(["fine", row])


def test_a_bare_function_is_not_a_transform():
    with pytest.raises(InputError, match=r"Reward\(\.\.\.\)"):
        ChatEnv(["x"], [len])
