"""The model templates of the installed trl package, and how each family's models write their turns."""

import re
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from rlmods.testing import tiny_tokenizer

TEMPLATE_DIRECTORY = Path(find_spec("trl").origin).parent / "chat_templates"
# The `_training` files are TRL's variants of these, with generation markers.
TEMPLATE_NAMES = sorted(path.stem for path in TEMPLATE_DIRECTORY.glob("*.jinja") if "_training" not in path.stem)

_SPECIAL_TOKEN = re.compile(
    r"<\|[\w\"]+\|?>|<\w+\|>|<｜[\w▁]+｜>|\[/?[A-Z_]{4,}\]|<(?:start|end)_of_\w+>|</assistant>"  # noqa: RUF001
)
_ADDED_TOKEN = re.compile(r"</?(?:think|tool_call|tool_response|arg_key|arg_value)>")


def load_template_tokenizer(name):
    """Return a byte tokenizer with the template's special tokens. Its EOS token is not the template's."""
    template = (TEMPLATE_DIRECTORY / f"{name}.jinja").read_text("utf-8")
    tokenizer = tiny_tokenizer(template)
    tokenizer.add_tokens(sorted(set(_SPECIAL_TOKEN.findall(template))), special_tokens=True)
    tokenizer.add_tokens(sorted(set(_ADDED_TOKEN.findall(template))))
    return tokenizer


@dataclass(frozen=True)
class ModelFamily:
    """The expected syntax of the templates whose names match `pattern`, specified independently of rlmods.

    `call` is the text of `lookup(code="007", count=2)`. `opening` and `closing` delimit the reasoning, and `content` is
    a format string. `stop` ends the last turn, `call_stop` a turn with a call, and `earlier_stop` any other turn.
    """

    pattern: str
    stop: str
    call: str = '<tool_call>{"name": "lookup", "arguments": {"code": "007", "count": 2}}</tool_call>'
    call_stop: str | None = None
    opening: str = "<think>\n"
    closing: str = "\n</think>\n\n"
    content: str = "{}"
    earlier_stop: str | None = None


_ARGUMENTS = '{"code": "007", "count": 2}'
_QWEN_XML = (
    "<tool_call>\n<function=lookup>\n<parameter=code>\n007\n</parameter>\n<parameter=count>\n2\n</parameter>\n"
    "</function>\n</tool_call>"
)
_GLM = (
    "<tool_call>lookup<arg_key>code</arg_key><arg_value>007</arg_value>"
    "<arg_key>count</arg_key><arg_value>2</arg_value></tool_call>"
)
_GEMMA = {
    "call": '<|tool_call>call:lookup{code:<|"|>007<|"|>,count:2}<tool_call|>',
    "opening": "<|channel>thought\n",
    "closing": "\n<channel|>",
}


def _use_fullwidth_bars(text):
    return text.replace("|", "\uff5c")


_DEEPSEEK_STOP = _use_fullwidth_bars("<|end▁of▁sentence|>")
_DEEPSEEK_CALL = _use_fullwidth_bars("<|tool▁calls▁begin|><|tool▁call▁begin|>{}<|tool▁call▁end|><|tool▁calls▁end|>")
FAMILIES = [
    ModelFamily("cohere2", "<|END_OF_TURN_TOKEN|>", content="{}<|END_RESPONSE|>"),
    ModelFamily("cohere", "<|END_OF_TURN_TOKEN|>"),
    ModelFamily(
        "deepseekv4",
        _DEEPSEEK_STOP,
        _use_fullwidth_bars(
            '<|DSML| calls>\n<|DSML| invoke name="lookup">\n'
            '<|DSML| parameter name="code" string="true">007</|DSML| parameter>\n'
            '<|DSML| parameter name="count" string="false">2</|DSML| parameter>\n</|DSML| invoke>\n</|DSML| calls>'
        ),
    ),
    ModelFamily(
        "deepseekv3_v[56]",
        _DEEPSEEK_STOP,
        _DEEPSEEK_CALL.format(_use_fullwidth_bars(f"lookup<|tool▁sep|>{_ARGUMENTS}")),
    ),
    ModelFamily(
        "deepseek",
        _DEEPSEEK_STOP,
        _DEEPSEEK_CALL.format(_use_fullwidth_bars(f"function<|tool▁sep|>lookup\n```json\n{_ARGUMENTS}\n```")),
    ),
    ModelFamily("gemma4_v[26]$", "<turn|>", **_GEMMA),
    ModelFamily("gemma4|diffusion_gemma", "<turn|>", call_stop="<|tool_response>", **_GEMMA),
    ModelFamily("gemma", "<end_of_turn>"),
    ModelFamily("glm", "<|user|>", _GLM, "<|observation|>"),
    ModelFamily(
        "gptoss",
        "<|return|>",
        f"<|channel|>commentary to=functions.lookup <|constrain|>json<|message|>{_ARGUMENTS}",
        "<|call|>",
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant",
        "<|channel|>final<|message|>{}",
    ),
    ModelFamily("idefics|smolvlm", "<end_of_utterance>"),
    ModelFamily(
        "inkling",
        "<|content_model_end_sampling|>",
        f'lookup<|content_invoke_tool_json|>{{"name": "lookup", "args": {_ARGUMENTS}}}<|end_message|>',
        opening="<|content_thinking|>",
        closing="<|end_message|><|message_model|>",
        content="<|content_text|>{}<|end_message|>",
    ),
    ModelFamily("laguna", "</assistant>", _GLM),
    ModelFamily("lfm2_(2_5|v2)", "<|im_end|>", "<|tool_call_start|>[lookup(code='007', count=2)]<|tool_call_end|>"),
    ModelFamily("llama3_[12]$", "<|eot_id|>", f'{{"name": "lookup", "parameters": {_ARGUMENTS}}}'),
    ModelFamily("llama3", "<|eot_id|>"),
    ModelFamily(
        "minicpm5",
        "<|im_end|>",
        '<function name="lookup"><param name="code">007</param><param name="count">2</param></function>',
    ),
    ModelFamily("mistral_(large|medium)", "</s>", f"[TOOL_CALLS]lookup[ARGS]{_ARGUMENTS}", None, "[THINK]", "[/THINK]"),
    ModelFamily("mistral_(7b|nemo)", "</s>", f'[TOOL_CALLS][{{"name": "lookup", "arguments": {_ARGUMENTS}}}]'),
    ModelFamily("mistral|llava|tinyllama", "</s>"),
    ModelFamily(
        "muse",
        "<|eot|>",
        ' to=lookup<|message|><atem:function_calls>\n<atem:invoke name="lookup">\n<atem:parameter name="code">007'
        '</atem:parameter>\n<atem:parameter name="count">2</atem:parameter>\n</atem:invoke>\n</atem:function_calls>',
        opening=" to=self<|message|>",
        closing="<|eom|><|start|>assistant",
        content=" to=user<|message|>{}",
    ),
    ModelFamily(
        "olmo3_instruct",
        "</s>",
        '<function_calls>lookup(code="007", count=2)</function_calls>',
        earlier_stop="<|im_end|>",
    ),
    ModelFamily("olmo3_think", "</s>", earlier_stop="<|im_end|>"),
    ModelFamily("phi3|phi4_mini", "<|end|>"),
    ModelFamily("qwen3_([568]|coder)|nemotron|lfm3|minicpmv", "<|im_end|>", _QWEN_XML),
    ModelFamily("qwen|smollm|lfm2|phi4", "<|im_end|>"),
]


def get_family(name):
    return next(family for family in FAMILIES if re.match(family.pattern, name))
