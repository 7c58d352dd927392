"""Reasoning in sampled turns: parsing, rewards, the budget, prefills and template arguments."""

import json
import re

import pytest
import torch
from chat_templates import load_template_tokenizer
from hypothesis import given
from hypothesis import strategies as st

import rlmods
from rlmods import History, InputError, TransformersWrapper, load_batch, save_batch
from rlmods.chat.reasoning import REASONING_SYNTAXES
from rlmods.collectors import Collector, DatasetCollector
from rlmods.envs import ChatEnv, Dialogue, FormatReward, JudgeReward, MathReward, Reward, Tools, TRLReward
from rlmods.testing import ScriptedSampler, tiny_model, tiny_tokenizer


def collect_batch(rows, transforms, sampler, env_options=None, **options):
    collector = Collector(ChatEnv(rows, transforms, **env_options or {}), sampler, **{"group_size": 1} | options)
    return next(iter(collector)), collector.metrics


def build_policy(template_name):
    tokenizer = load_template_tokenizer(template_name)
    return TransformersWrapper(tiny_model(vocab_size=len(tokenizer), max_position_embeddings=4096), tokenizer)


def decode_actions(row, tokenizer):
    return tokenizer.decode(row["tokens"][row["action_mask"]])


@given(st.sampled_from(list(REASONING_SYNTAXES.values())), st.data())
def test_a_split_concatenates_to_the_original_text(syntax, data):
    text = "".join(data.draw(st.lists(st.sampled_from([syntax.opening, syntax.closing, "a", " ", "\n", "<"]))))
    split = syntax.split(text)
    assert "".join(split) == text if split else not text.lstrip().startswith(syntax.opening.strip())


def test_a_completion_starts_with_the_delimiter_that_the_template_opened():
    def has_block(completions):
        return [bool(re.match(r"<think>.*</think>", text, re.DOTALL)) for text in completions]

    sampler = ScriptedSampler("Hm.\n</think>\n\n4", load_template_tokenizer("deepseek_r1_distill"))
    batch, _ = collect_batch(["Q"], [Reward(has_block)], sampler)
    assert batch["reward"] == 1 and batch["history"][0].completion == "<think>\nHm.\n</think>\n\n4"


@pytest.mark.parametrize(("template_name", "prompt"), [("deepseek_r1_distill", "Q"), (None, "Q Assistant: <think>")])
def test_an_answer_inside_unclosed_reasoning_is_not_graded(template_name, prompt):
    tokenizer = load_template_tokenizer(template_name) if template_name else tiny_tokenizer(None)
    sampler = ScriptedSampler([r"Maybe \boxed{4}. No, that", r"So.</think>\boxed{4}"], tokenizer)
    batch, metrics = collect_batch(
        [{"prompt": prompt, "answer": "4"}], [MathReward(), FormatReward()], sampler, group_size=2
    )
    assert batch["rewards", "math"].tolist() == batch["rewards", "format"].tolist() == [0, 1]
    assert metrics["reasoning/unclosed"] == 0.5
    assert metrics["reasoning/length"] == (len(r"Maybe \boxed{4}. No, that") + len("So.")) / 2


@pytest.mark.parametrize(
    ("completion", "expected"),
    [
        ("<think>a</think>b", 1),
        ("\n<think>\na\n</think>\n\n<answer>b</answer>", 1),
        ("[THINK]a[/THINK]b", 1),
        ("<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>final<|message|>b", 1),
        ("b", 0),
        ("<think>a", 0),
        ("<think>a</think> ", 0),
        ("<think> </think>b", 0),
        ("a</think>b", 0),
        ("b<think>a</think>b", 0),
        ("<b>c</b><think>a</think>b", 0),
        ("<think>a</think>b<think>c</think>d", 0),
        ("<think>a</think>b</think>c", 0),
        ("<think><think>a</think>b", 0),
    ],
)
def test_the_format_reward_needs_one_block_and_then_a_response(completion, expected):
    assert FormatReward().score(completions=[completion]) == [expected]


def test_score_derives_the_final_response_from_completions():
    harmony = "<|channel|>analysis<|message|>Maybe 7.<|end|><|start|>assistant<|channel|>final<|message|>5"
    assert MathReward().score(completions=[harmony, harmony[:40]], answer=["5", "7"]) == [1, 0]
    reward = Reward(lambda final_responses, reasoning_traces: [10 * len(reasoning_traces[0]) + len(final_responses[0])])
    assert reward.score(completions=["<think>abc</think>de"]) == [32]


def test_a_judge_reads_the_final_response_and_trl_functions_read_the_whole_completion():
    judge = ScriptedSampler("Score: 5")
    received_completions = []
    trl_reward = TRLReward(lambda completions, **_: [received_completions.append(completions[0]) or 0.0])
    rows = [{"prompt": [{"role": "user", "content": "Q"}]}]
    collect_batch(rows, [JudgeReward(judge, "Rate it."), trl_reward], ScriptedSampler("<think>SECRET</think>PUBLIC"))
    judge_prompt = judge.tokenizer.decode(judge.prompts[0])
    assert "PUBLIC" in judge_prompt and "SECRET" not in judge_prompt
    assert received_completions == [[{"role": "assistant", "content": "<think>SECRET</think>PUBLIC"}]]


@pytest.mark.parametrize("reasoning", ["", "<think>R</think>"])
@pytest.mark.parametrize("argument", ["<think>", "a</think>b", "<reasoning>"])
def test_a_delimiter_inside_a_tool_call_is_an_argument(reasoning, argument):
    def echo(text: str) -> str:
        return text

    call = f"{reasoning}<tool_call>{json.dumps({'name': 'echo', 'arguments': {'text': argument}})}</tool_call>"
    batch, _ = collect_batch(["Q"], [Tools(echo)], ScriptedSampler([call, "Done."]))
    assert batch["history"][0][2]["content"] == argument


def generate_unclosed_reasoning(prompt):
    if prompt.rstrip().endswith(("</think>", "final<|message|>")):
        return "42"
    opening = "<|channel|>analysis<|message|>" if prompt.endswith("<|start|>assistant") else "<think>"
    return ("" if prompt.endswith("<think>\n") else opening) + "x" * 500


@pytest.mark.parametrize("template_name", ["qwen3", "qwen3_5_think", "gptoss", "smollm2"])
def test_the_budget_closes_the_reasoning_with_tokens_that_are_not_trained_on(template_name):
    sampler = ScriptedSampler(generate_unclosed_reasoning, load_template_tokenizer(template_name))
    batch, metrics = collect_batch(["Q"], [Reward(lambda lengths: lengths)], sampler, max_reasoning_tokens=20)
    (row,) = batch
    assert row["history"].final_response == "42" and not row["truncated"]
    assert re.fullmatch(r"[^x]*x+42</s>", decode_actions(row, sampler.tokenizer))
    assert row["action_mask"].sum() == row["reward"] == 20 + 3
    assert [metrics[f"reasoning/{name}"] for name in ("length", "unclosed", "budget_reached")] == [20, 0, 1]


@pytest.mark.parametrize("text", ["<think>short</think>" + "y" * 60, "y" * 80, "y" * 19 + "STOP" + "y" * 30])
def test_the_budget_does_not_change_a_completion_that_is_within_it(text):
    def continue_text(prompt):
        return text[len(prompt.rpartition("assistant\n")[2]) :]

    sampler = ScriptedSampler(continue_text, load_template_tokenizer("smollm2"))
    rows = [collect_batch(["Q"], [], sampler, stop="STOP", max_reasoning_tokens=budget)[0][0] for budget in (None, 21)]
    assert rows[0]["history"] == rows[1]["history"]
    assert all(torch.equal(rows[0][key], rows[1][key]) for key in ("tokens", "action_mask", "truncated"))


def test_a_budget_that_leaves_no_tokens_for_the_answer_is_rejected():
    with pytest.raises(InputError, match=r"max_reasoning_tokens=30 .* max_new_tokens=32"):
        collect_batch(["Q"], [], ScriptedSampler("a"), max_reasoning_tokens=30, max_new_tokens=32)


@pytest.mark.parametrize("template_name", ["qwen3", "qwen3_5_think", "gptoss", "gemma4_v5", "glm5_3", "smollm2"])
def test_sampler_and_trainer_log_probs_match_on_multi_turn_episodes(template_name):
    def ask_again(episode):
        yield
        while True:
            yield "Again"

    policy = build_policy(template_name)
    rows = [{"prompt": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "", "thinking": "Let me"}]}]
    env = ChatEnv([*rows, {"prompt": "R"}], [Dialogue(ask_again)], max_turns=3)
    options = {"group_size": 4, "max_reasoning_tokens": 6, "max_new_tokens": 200, "end_tokens": range(3, 20)}
    collector = Collector(env, policy, **options)
    batch = next(iter(collector))
    assert collector.metrics["turns"] == 3 and collector.metrics["reasoning/budget_reached"] > 0
    torch.testing.assert_close(policy(batch)["log_probs"], batch["sample_log_probs"], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("template_name", "prefill", "prompt_end", "response", "reasoning"),
    [
        ("smollm2", {"content": "It is "}, "assistant\nIt is ", "It is a</think>b", None),
        ("qwen3", {"content": "<think>\nLet me"}, "assistant\n<think>\nLet me", "b", "Let mea"),
        ("qwen3_5_think", {"content": "", "reasoning_content": "So"}, "assistant\n<think>\nSo", "b", "Soa"),
        ("qwen3_5_think", {"content": "It is"}, "<think>\n\n</think>\n\nIt is", "It is 4", ""),
        ("qwen3", {"content": "It is", "reasoning_content": "So"}, "So\n</think>\n\nIt is", "It is 4", "So"),
        ("mistral_medium_3_5", {"content": "<think>So"}, "[/INST][THINK]So", "", "Soa</think>b"),
        ("gptoss", {"content": "It is"}, "assistant<|channel|>final<|message|>It is", "It is 4", ""),
    ],
)
def test_a_prefill_is_continued(template_name, prefill, prompt_end, response, reasoning):
    text = " 4" if response.endswith("4") else "a</think>b"
    sampler = ScriptedSampler(text, load_template_tokenizer(template_name))
    (row,), _ = collect_batch(
        [{"prompt": [{"role": "user", "content": "Q"}, {"role": "assistant", **prefill}]}], [], sampler
    )
    assert sampler.tokenizer.decode(sampler.prompts[0]).endswith(prompt_end)
    assert decode_actions(row, sampler.tokenizer) == f"{text}</s>" and len(row["history"]) == 2
    if reasoning is None:
        assert row["history"].completion == response
    else:
        assert (row["history"].final_response, row["history"].reasoning_trace) == (response, reasoning)


def test_complete_chats_mapped_to_prompt_are_rejected():
    rows = [{"messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "4"}]}]
    with pytest.raises(InputError, match="nothing to reply to"):
        ChatEnv(rows, columns={"prompt": "messages"})


def test_template_kwargs_of_a_row_override_the_option(tmp_path):
    sampler = ScriptedSampler("a", load_template_tokenizer("qwen3"))
    thinking_off_kwargs = {"enable_thinking": False}
    cells = [None, {"enable_thinking": None}, {"enable_thinking": True}, json.dumps({"enable_thinking": True})]
    rows = [{"prompt": str(index), "chat_template_kwargs": cell} for index, cell in enumerate(cells)]
    batch, _ = collect_batch(rows, [], sampler, {"chat_template_kwargs": thinking_off_kwargs})
    is_thinking_off = {int(row["prompt_id"]): "</think>" in sampler.tokenizer.decode(row["tokens"]) for row in batch}
    assert is_thinking_off == {0: True, 1: True, 2: False, 3: False}
    save_batch(batch, tmp_path / "batch.jsonl")
    assert list(load_batch(tmp_path / "batch.jsonl")["history"]) == list(batch["history"])
    sampler.generate("Q", chat_template_kwargs=thinking_off_kwargs)
    assert sampler.tokenizer.decode(sampler.prompts[-1]).endswith("<think>\n\n</think>\n\n")


def test_an_unused_template_argument_is_rejected():
    sampler = ScriptedSampler("a", load_template_tokenizer("qwen3"))
    with pytest.raises(InputError, match=r"row 1: .*'enable_thinkin'.*'enable_thinking'"):
        collect_batch([{"prompt": "Q", "chat_template_kwargs": {"enable_thinkin": False}}], [], sampler)
    with pytest.raises(InputError, match="'enable_thinking', which the model's chat template does not read"):
        ScriptedSampler("a").generate("Q", chat_template_kwargs={"enable_thinking": False})
    with pytest.raises(InputError, match="cannot set 'tools'"):
        DatasetCollector([{"prompt": "Q", "completion": "A", "chat_template_kwargs": {"tools": []}}], sampler.tokenizer)


def test_the_trailing_newline_of_a_prompt_is_a_separate_token():
    tokenizer = load_template_tokenizer("qwen3_5_think")
    tokenizer.add_tokens(["\n\n"])
    ((row,),) = DatasetCollector([{"prompt": "Q", "completion": "A"}], tokenizer)
    assert row["tokens"][~row["action_mask"]].tolist() == History("Q").prompt_tokens(tokenizer)
    assert decode_actions(row, tokenizer) == "\n</think>\n\nA<|im_end|>"


def test_train_applies_the_reasoning_options():
    policy = build_policy("qwen3_5_nothink")
    options = {"steps": 1, "prompts_per_step": 1, "group_size": 2, "max_new_tokens": 16, "max_reasoning_tokens": 4}
    rows = [{"prompt": "Q", "answer": "4"}]
    trainer = rlmods.train(
        policy,
        rows,
        eval_data=rows,
        reward=["math", "format"],
        chat_template_kwargs={"enable_thinking": True},
        output_dir="run",
        **options,
    )
    metrics = {key: value for record in trainer.metrics for key, value in record.items()}
    assert metrics["reasoning/length"] <= 4 and metrics["eval/reasoning/budget_reached"] == 1
    assert metrics["eval/pass@1"] == 0 and metrics["rewards/format"] > 0
    assert trainer.generate("Q").startswith("<think>")
    greedy = {"max_new_tokens": 3, "temperature": 0, "max_reasoning_tokens": None}
    assert trainer.generate("Q", max_new_tokens=3, do_sample=False) == trainer.generate("Q", **greedy)
    assert not trainer.generate("Q", chat_template_kwargs={"enable_thinking": False}).startswith("<think>")


_ANALYSIS_HEADER = "<|channel|>analysis<|message|>"
_NEXT_MESSAGE_HEADER = "<|end|><|start|>assistant"


@pytest.mark.parametrize(
    ("template_name", "completion", "expected"),
    [
        ("qwen3", "<think>The format is <reasoning></reasoning>. Maybe 4", ""),
        ("qwen3", "<think>R</think>4<reasoning>B</reasoning>", "4<reasoning>B</reasoning>"),
        ("qwen3", "<think>R</think>\n<think>Maybe 4", ""),
        ("qwen3", "R</think>4", "4"),
        ("smollm2", 'return s.split("</think>")[0]', 'return s.split("</think>")[0]'),
        ("smollm2", "```\n# a </think> b\n```", "```\n# a </think> b\n```"),
        ("smollm2", "<move>e4</move><reasoning>R</reasoning>", "<move>e4</move><reasoning>R</reasoning>"),
        ("smollm2", "<reasoning>R</reasoning>4", "4"),
        ("gptoss", f"{_ANALYSIS_HEADER}R{_NEXT_MESSAGE_HEADER}<|channel|>final<|message|>Use <think>.", "Use <think>."),
        ("gptoss", f"{_ANALYSIS_HEADER}R{_NEXT_MESSAGE_HEADER}{_ANALYSIS_HEADER}Maybe 4", ""),
        (
            "gptoss",
            f"{_ANALYSIS_HEADER}R{_NEXT_MESSAGE_HEADER}<|channel|>commentary<|message|>P{_NEXT_MESSAGE_HEADER}<|channel|>final<|message|>F",
            "F",
        ),
    ],
)
def test_only_leading_reasoning_is_removed_from_the_final_response(template_name, completion, expected):
    (history,) = ScriptedSampler(completion, load_template_tokenizer(template_name)).generate("Q")["history"]
    assert (history.final_response, history.completion) == (expected, completion)


@pytest.mark.parametrize(("template_name", "name"), [("qwen3", "think"), ("gptoss", "reasoning")])
def test_a_literal_in_the_template_is_not_a_variable(template_name, name):
    with pytest.raises(InputError, match="does not read"):
        ScriptedSampler("a", load_template_tokenizer(template_name)).generate("Q", chat_template_kwargs={name: False})


def test_the_turn_after_a_prefill_has_the_templates_context():
    def ask_again(episode):
        yield
        yield "Again"

    sampler = ScriptedSampler("a", load_template_tokenizer("qwen3"))
    prompt = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "PRE"}]
    batch, _ = collect_batch([{"prompt": prompt}], [Dialogue(ask_again)], sampler)
    assert sampler.prompts[1] == History(batch["history"][0].messages[:3]).prompt_tokens(sampler.tokenizer)
