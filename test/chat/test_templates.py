"""Every model template of the installed trl package, through SFT, sampling and a tool episode."""

import re

import pytest
from chat_templates import TEMPLATE_NAMES, get_family, load_template_tokenizer

from rlmods import History
from rlmods.chat.template_analysis import analyze_chat_template
from rlmods.collectors import Collector, DatasetCollector
from rlmods.envs import ChatEnv, Dialogue, FormatReward, Reward, Tools
from rlmods.testing import ScriptedSampler

CALL = {"type": "function", "id": "abcdefghi", "function": {"name": "lookup", "arguments": {"code": "007", "count": 2}}}
RESULT = {"role": "tool", "content": "RESULT", "name": "lookup", "tool_call_id": "abcdefghi"}


def lookup(code: str, count: int) -> str:
    """Look up a code.

    Args:
        code: The code.
        count: How many.
    """
    return f"FOUND-{code}-{count + 1}"


def build_messages(*contents):
    roles = ["user", "assistant"] * len(contents)
    return [
        {"role": role} | (content if isinstance(content, dict) else {"content": content})
        for role, content in zip(roles, contents, strict=False)
    ]


def list_turns(batch, tokenizer):
    """Return the context and the text of each run of action tokens."""
    turns = []
    for row in batch:
        mask = "".join(map(str, row["action_mask"].int().tolist()))
        tokens = row["tokens"].tolist()
        for run in re.finditer("1+", mask):
            turns.append((tokenizer.decode(tokens[: run.start()]), tokenizer.decode(tokens[run.start() : run.end()])))
    return turns


def get_sft_turns(tokenizer, messages, **columns):
    (batch,) = DatasetCollector([{"messages": messages, **columns}], tokenizer, batch_size=1)
    return list_turns(batch, tokenizer)


def build_sampler(tokenizer, family, *turns):
    """Return a sampler that generates `turns`, which are pairs of the reasoning and the text after it."""
    remaining = iter(turns)

    def generate_turn(prompt):
        reasoning, final_text = next(remaining)
        opening = "" if prompt.rstrip().endswith(family.opening.strip()) else family.opening
        return tokenizer.encode(f"{opening}{reasoning}{family.closing}{final_text}OVERRUN", add_special_tokens=False)

    return ScriptedSampler(generate_turn, tokenizer)


def get_thinking_kwargs(tokenizer):
    names = analyze_chat_template(tokenizer).variables & {"enable_thinking", "thinking"}
    return dict.fromkeys(names, True)


@pytest.fixture(params=TEMPLATE_NAMES, scope="module")
def template(request):
    return load_template_tokenizer(request.param), get_family(request.param)


def test_sft_targets_are_the_assistant_messages_and_their_stop_tokens(template):
    tokenizer, family = template
    messages = build_messages("FIRST?", "ONE", "SECOND?", "TWO")
    turns = get_sft_turns(tokenizer, messages)
    for index, ((context, target), content) in enumerate(zip(turns, ["ONE", "TWO"], strict=True)):
        assert context == History(messages[: 2 * index + 1]).render(tokenizer, add_generation_prompt=True)
        target = target.replace(family.earlier_stop or family.stop, family.stop)
        assert target.removesuffix(family.stop).strip().endswith(family.content.format(content).strip())
        assert target.endswith(family.stop) and "?" not in target and "assistant\n" not in target
        assert "</think>" in target or not context.rstrip().endswith("<think>")


@pytest.mark.parametrize("is_inline", [False, True], ids=["key", "inline"])
def test_sft_trains_on_the_reasoning_of_every_turn(template, is_inline):
    tokenizer, family = template
    assistant_messages = [
        {"content": f"<think>WHY-{text}</think>{text}"} if is_inline else {"content": text, "thinking": f"WHY-{text}"}
        for text in ("ONE", "TWO")
    ]
    messages = build_messages("FIRST?", assistant_messages[0], "SECOND?", assistant_messages[1])
    turns = get_sft_turns(tokenizer, messages, chat_template_kwargs=get_thinking_kwargs(tokenizer))
    for (context, target), text in zip(turns, ["ONE", "TWO"], strict=True):
        target = target.replace(family.earlier_stop or family.stop, family.stop)
        expected = f"{family.opening}WHY-{text}{family.closing}{family.content.format(text)}{family.stop}"
        assert "".join((context + target).split()).endswith("".join(expected.split()))
        assert f"WHY-{text}" in target and "?" not in target


def test_sft_trains_on_tool_calls_and_not_on_results(template):
    tokenizer, family = template
    messages = [
        *build_messages("FIRST?", {"content": "", "tool_calls": [CALL]}),
        RESULT,
        *build_messages("", "DONE")[1:],
    ]
    (call_context, call), (context, answer) = get_sft_turns(tokenizer, messages, tools=Tools(lookup).schemas)
    assert "Look up a code." in call_context and "RESULT" in context
    call = call.replace(family.earlier_stop or family.stop, family.stop)
    assert "lookup" in call and "007" in call and call.endswith(family.call_stop or family.stop)
    assert "DONE" in answer and answer.endswith(family.stop) and "RESULT" not in call + answer


def test_a_tool_episode_parses_calls_and_reasoning_into_separate_fields(template):
    tokenizer, family = template
    call = family.call + (family.content.removeprefix("{}") if family.content.startswith("{}") else "")
    turns = [("PLAN", call + (family.call_stop or family.stop)), ("CHECK", family.content.format("DONE") + family.stop)]
    sampler = build_sampler(tokenizer, family, *turns)
    reward_arguments = {}

    def record_arguments(completions, final_responses, reasoning_traces):
        reward_arguments.update(
            completions=completions, final_responses=final_responses, reasoning_traces=reasoning_traces
        )
        return [0]

    transforms = [Tools(lookup), Reward(record_arguments), FormatReward()]
    env = ChatEnv(["FIRST?"], transforms, chat_template_kwargs=get_thinking_kwargs(tokenizer))
    (batch,) = Collector(env, sampler, prompts_per_step=1, group_size=1, max_new_tokens=500)
    _, first, result, last = history = batch["history"][-1]
    assert (first["reasoning_content"], first["content"]) == ("PLAN", "")
    assert [call["function"] for call in first["tool_calls"]] == [CALL["function"]]
    assert result["content"] == "FOUND-007-3"
    assert (last["reasoning_content"], last["content"]) == ("CHECK", "DONE")
    assert (reward_arguments["final_responses"], reward_arguments["reasoning_traces"]) == (["DONE"], ["CHECK"])
    assert reward_arguments["completions"][0].strip().startswith(family.opening.strip())
    assert batch["rewards", "format"][-1] == 1 and not batch["truncated"].any()
    assert not any("OVERRUN" in target for _, target in list_turns(batch, tokenizer))

    # The second prompt is the template's own text from the end of the call on.
    actual = tokenizer.decode(sampler.prompts[1])
    expected = history.with_messages(history.messages[:3]).render(tokenizer, add_generation_prompt=True)
    stops = "|".join(map(re.escape, {family.stop, family.call_stop or family.earlier_stop or family.stop}))
    prompt_suffixes = [
        re.split(stops, text.partition("FIRST?")[2].partition("007")[2], maxsplit=1)[1] for text in (actual, expected)
    ]
    assert prompt_suffixes[0] == prompt_suffixes[1] and "FOUND-007-3" in prompt_suffixes[0]
    assert actual.count("PLAN") == expected.count("PLAN")


def test_reasoning_enters_the_next_prompt_as_the_template_writes_it(template):
    tokenizer, family = template
    turns = [(f"WHY-{text}", family.content.format(text) + family.stop) for text in ("ONE", "TWO")]
    sampler = build_sampler(tokenizer, family, *turns)
    kwargs = get_thinking_kwargs(tokenizer)
    responses = []

    def ask_again(episode):
        responses.append((yield))
        responses.append((yield "SECOND?"))

    env = ChatEnv(["FIRST?"], [Dialogue(ask_again)], chat_template_kwargs=kwargs)
    (batch,) = Collector(env, sampler, prompts_per_step=1, group_size=1)
    assert responses == ["ONE", "TWO"]
    assert [target.count("WHY-") for _, target in list_turns(batch, tokenizer)] == [1, 1]

    # The reference is transformers' own rendering, with the reasoning where this template looks for it.
    def render_second_prompt(assistant_message):
        messages = build_messages("FIRST?", assistant_message, "SECOND?")
        if "FIRST?" not in apply_template(messages[:1]):
            messages = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]
        return apply_template(messages)

    def apply_template(messages):
        return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, **kwargs)

    has_key = re.search(r"reasoning_content|\.thinking|\.reasoning\b", tokenizer.chat_template)
    inline = {"content": f"{family.opening}WHY-ONE{family.closing}ONE"}
    expected = render_second_prompt({"content": "ONE", "reasoning_content": "WHY-ONE"} if has_key else inline)
    actual = tokenizer.decode(sampler.prompts[1])
    assert "".join(actual.split()) == "".join(expected.split())
