"""Tool-call syntaxes, the round-trip check, and user-defined formats."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

import pytest
import trl
from chat_templates import load_template_tokenizer
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

import rlmods
from rlmods import InputError
from rlmods.chat import ChatFormat, ReasoningSyntax, ToolCallParser, get_chat_format, set_chat_format
from rlmods.collectors import Collector, DatasetCollector
from rlmods.envs import ChatEnv, Tools
from rlmods.testing import ScriptedSampler, tiny_model, tiny_tokenizer

SYNTAX_TEMPLATES = (
    *("qwen3", "qwen3_coder", "glm4_7", "gemma4_v5", "gptoss", "olmo3_instruct", "lfm2_2_5_v2", "llama3_1"),
    *("mistral_nemo", "mistral_medium_3_5", "deepseekv3_v5", "deepseekv4_1_flash", "minicpm5", "muse_spark", "inkling"),
)
CUSTOM_TEMPLATE = (
    "{{ tools | tojson if tools }}{% for m in messages %}<s>{{ m.role }}: "
    "{% if m.reasoning_content %}HMM {{ m.reasoning_content }} OK {% endif %}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}RUN {{ call.function.name }} {{ call.function.arguments | tojson }};"
    "{% endfor %}</s>{% endfor %}{% if add_generation_prompt %}<s>assistant: {% endif %}"
)
CUSTOM_RESPONSE_TEMPLATE = {
    "start_anchor": "<s>assistant: ",
    "fields": {
        "reasoning_content": {"open": "HMM", "close": "OK"},
        "content": {},
        "tool_calls": {
            "open_pattern": r"RUN (?P<name>\w+)",
            "close": ";",
            "content": "json",
            "repeats": True,
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
    },
}


@dataclass
class Point:
    x: int


def echo_arguments(text: str, count: int = 0, flag: bool = False, point: Point | None = None) -> str:
    return repr((text, count, flag, point))


def run_episode(tokenizer, *completions):
    env = ChatEnv(["Q"], [Tools(echo_arguments)])
    (batch,) = Collector(env, ScriptedSampler([*completions, "Done."], tokenizer), group_size=1, max_new_tokens=999)
    return batch["history"][-1]


@pytest.fixture(scope="module", params=SYNTAX_TEMPLATES)
def tokenizer(request):
    return load_template_tokenizer(request.param)


@settings(max_examples=12)
@given(
    text=st.sampled_from(["007", "12", "true", "null", "[1]", "1e3", "  x = 1\n\ty", "a, b)", "<b>é</b>"]),
    count=st.integers(-5, 10**6),
    flag=st.booleans(),
)
def test_a_rendered_call_is_parsed_with_its_argument_types(tokenizer, text, count, flag):
    function = {
        "name": "echo_arguments",
        "arguments": {"text": text, "count": count, "flag": flag, "point": {"x": 1}},
    }
    message = {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"type": "function", "id": "a" * 9, "function": function}],
    }
    row = {"prompt": "Q", "completion": [message], "tools": Tools(echo_arguments).schemas}
    ((encoded,),) = DatasetCollector([row], tokenizer)
    history = run_episode(tokenizer, encoded["tokens"][encoded["action_mask"]].tolist())
    assert history[2]["content"] == repr((text, count, flag, Point(1)))


@pytest.mark.parametrize(
    ("template_name", "completion"),
    [
        ("qwen3_coder", '<tool_call>{"name": "echo_arguments", "arguments": {}}</tool_call>'),
        ("glm4_7", "</think><tool_call></tool_call>"),
        ("gemma4_v5", "<|tool_call>call:echo_arguments{text:<tool_call|>"),
        ("gptoss", "<|channel|>commentary to=functions.echo_arguments<|message|>{text"),
        ("olmo3_instruct", "<function_calls>echo_arguments(1)</function_calls>"),
    ],
)
def test_a_malformed_call_is_reported_to_the_model(template_name, completion):
    assert (
        "The tool call cannot be read" in run_episode(load_template_tokenizer(template_name), completion)[2]["content"]
    )


@pytest.mark.parametrize(
    "completion",
    [
        ' to=functions.echo_arguments<|channel|>commentary json<|message|>{"text": "a"}',
        '<|channel|>commentary to=functions.echo_arguments<|message|>{"text": "a"}',
        ' to=functions.echo_arguments<|channel|>analysis<|message|>{"text": "a"}',
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary<|message|>One moment.<|end|>"
        '<|start|>assistant<|channel|>commentary to=functions.echo_arguments <|constrain|>json<|message|>{"text": "a"}',
    ],
)
def test_gpt_oss_may_name_the_recipient_on_either_side_of_the_channel(completion):
    assert run_episode(load_template_tokenizer("gptoss"), completion)[2]["content"] == echo_arguments("a")


def test_llama_may_join_calls_with_a_semicolon():
    calls = "; ".join(json.dumps({"name": "echo_arguments", "parameters": {"text": text}}) for text in "ab")
    tokenizer = load_template_tokenizer("llama3_1")
    tokenizer.chat_template = tokenizer.chat_template.replace("message.tool_calls|length == 1", "true")
    assert [message["content"] for message in run_episode(tokenizer, calls).messages[2:4]] == [
        echo_arguments("a"),
        echo_arguments("b"),
    ]


class RunParser(ToolCallParser):
    start_pattern = "RUN "

    def parse(self, text, schemas):
        return [{"name": name, "arguments": json.loads(body)} for name, body in re.findall(r"RUN (\w+) (.*?);", text)]


def test_an_unparsable_format_raises_an_error_that_names_chat_format():
    with pytest.raises(InputError, match=r"writes reasoning that rlmods cannot parse.*chat_format="):
        ScriptedSampler("a", tiny_tokenizer(CUSTOM_TEMPLATE)).generate("Q")
    tokenizer = tiny_tokenizer(CUSTOM_TEMPLATE)
    set_chat_format(tokenizer, ChatFormat(ReasoningSyntax("HMM ", " OK ")))
    with pytest.raises(InputError, match=r"writes tool calls in a format that rlmods cannot parse.*chat_format="):
        Collector(ChatEnv(["Q"], [Tools(echo_arguments)]), ScriptedSampler("a", tokenizer))
    with pytest.raises(InputError, match="writes reasoning that rlmods cannot parse"):
        set_chat_format(tokenizer, ChatFormat(ReasoningSyntax("<think>", "</think>")))


@pytest.mark.parametrize("source", ["class", "data", "tokenizer"])
def test_a_user_defined_format_parses_reasoning_and_calls(source):
    tokenizer = tiny_tokenizer(CUSTOM_TEMPLATE)
    if source == "tokenizer":
        tokenizer.response_template = CUSTOM_RESPONSE_TEMPLATE
    else:
        chat_format = ChatFormat(ReasoningSyntax("HMM ", " OK "), RunParser())
        set_chat_format(tokenizer, chat_format if source == "class" else CUSTOM_RESPONSE_TEMPLATE)
    history = run_episode(tokenizer, 'HMM Why? OK RUN echo_arguments {"text": "a"};')
    assert history[1]["reasoning_content"] == "Why?" and history[2]["content"] == echo_arguments("a")


def test_a_format_from_a_file_is_saved_with_the_model():
    Path("format.json").write_text(json.dumps(CUSTOM_RESPONSE_TEMPLATE), "utf-8-sig")
    rows = [{"prompt": "Q", "completion": "A"}]
    tokenizer = tiny_tokenizer(CUSTOM_TEMPLATE)
    rlmods.train(tiny_model(), rows, recipe="sft", tokenizer=tokenizer, chat_format="format.json", output_dir="run")
    saved_tokenizer = AutoTokenizer.from_pretrained("run/model")
    get_chat_format(saved_tokenizer).check_round_trip(uses_tools=True)
    assert saved_tokenizer.response_template == CUSTOM_RESPONSE_TEMPLATE


def test_new_reasoning_tags_are_detected_from_the_template():
    tokenizer = tiny_tokenizer(CUSTOM_TEMPLATE.replace("HMM ", "<seed:think>").replace(" OK ", "</seed:think>"))
    history = ScriptedSampler("<seed:think>a</seed:think>b", tokenizer).generate("Q")["history"][0]
    assert (history.reasoning_trace, history.final_response) == ("a", "b")


def test_the_tokenizers_response_template_does_not_convert_a_string_to_a_number():
    tokenizer = trl.chat_template_utils.add_response_schema(load_template_tokenizer("qwen3_5_nothink"))
    call = "<tool_call>\n<function=echo_arguments>\n<parameter=text>\n1.50\n</parameter>\n</function>\n</tool_call>"
    assert run_episode(tokenizer, call)[2]["content"] == echo_arguments("1.50")
