"""A long episode has the tokens that rendering the whole chat gives, for work that is linear in its turns."""

import random
from pathlib import Path

import pytest
import trl

from rlmods.chat.template_analysis import analyze_chat_template
from rlmods.collectors import Collector
from rlmods.envs import ChatEnv, Dialogue, Tools, Transform
from rlmods.envs.incremental_chat import IncrementalChat
from rlmods.testing import ScriptedSampler, tiny_tokenizer

TEMPLATE_DIRECTORY = Path(trl.__file__).parent / "chat_templates"
END_TOKENS = {
    "deepseekv3": "<\uff5cend\u2581of\u2581sentence\uff5c>",
    "gemma3": "<end_of_turn>",
    "gemma4": "<turn|>",
    "glm4moe": "<|observation|>",
    "gptoss": "<|call|>",
    "lfm2_2_5": "<|im_end|>",
    "llama3_1": "<|eot_id|>",
    "mistral_7b_v0_3": "</s>",
    "nemotron_3_nano": "<|im_end|>",
    "qwen2_5": "<|im_end|>",
    "qwen3": "<|im_end|>",
    "qwen3_5_think": "<|im_end|>",
    "smollm2": "<|im_end|>",
}
CALL = '<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>'


def add(a: int) -> int:
    """Add 1.

    Args:
        a: A number.
    """
    return a + 1


def repeat_forever(episode):
    while True:
        yield "More."


def load_tokenizer(name):
    tokenizer = tiny_tokenizer((TEMPLATE_DIRECTORY / f"{name}.jinja").read_text())
    tokenizer.add_special_tokens({"eos_token": END_TOKENS[name]})
    return tokenizer


class ScriptedTurns(Transform):
    """Follows `actions`, one character a turn: "t" makes the completion a tool call, and "u" answers as the user."""

    def __init__(self, actions):
        self.actions = actions
        self.schemas = Tools([add]).schemas

    def on_reset(self, episode):
        episode["history"].tools = self.schemas

    def on_turn(self, episode):
        history = episode["history"]
        turn = int(episode["turns"])
        if self.actions[turn - 1] == "t":
            call = {"type": "function", "id": f"call{turn:05d}", "function": {"name": "add", "arguments": {"a": turn}}}
            history[-1]["tool_calls"] = [call]
            history.append("tool", str(turn + 1), name="add", tool_call_id=call["id"])
        else:
            history.append("user", f"Question {turn % 3}")


def collect_rows(tokenizer, transforms, completions, turn_count):
    env = ChatEnv(["Go"], transforms, max_turns=turn_count)
    (batch,) = Collector(env, ScriptedSampler(completions, tokenizer), group_size=1)
    assert (batch["turns"] == turn_count).all()
    return [(row["tokens"].tolist(), row["action_mask"].tolist()) for row in batch]


@pytest.fixture
def assert_matches_whole_chat(monkeypatch):
    def check(*arguments):
        actual = collect_rows(*arguments)
        with monkeypatch.context() as patch:
            patch.setattr(IncrementalChat, "_select_window", lambda self, history: None)
            assert actual == collect_rows(*arguments)
        return actual

    return check


@pytest.mark.parametrize("name", END_TOKENS)
def test_real_templates_give_the_tokens_of_the_whole_chat(name, assert_matches_whole_chat):
    generator = random.Random(name)
    actions = "u" * 7 + "t" * 8 + "".join(generator.choices("ttu", k=15))
    choices = ["Yes.", "<think>\nHm.\n</think>\n\nNo.", "<think>\n\n</think>\n\n"]
    completions = generator.choices(choices, [8, 1, 1], k=len(actions))
    assert_matches_whole_chat(load_tokenizer(name), [ScriptedTurns(actions)], completions, len(actions))


def test_a_rewrite_of_a_distant_turn_starts_a_new_row(assert_matches_whole_chat):
    """Qwen3 drops the reasoning of all tool calls at the next user message."""
    actions = "t" * 6 + "u" + "t" * 6 + "u" + "t" * 6 + "uu"
    completions = ["Yes."] * 22
    completions[15] = "<think>\nHm.\n</think>\n\n"
    tokenizer = load_tokenizer("qwen3")
    rows = assert_matches_whole_chat(tokenizer, [ScriptedTurns(actions)], completions, len(actions))
    assert ["Hm." in tokenizer.decode(tokens) for tokens, _ in rows] == [True, False]


@pytest.mark.parametrize(
    ("messages", "label"),
    [
        ("messages", "{{ loop.index }}"),
        ("messages", "{{ loop.cycle('a', 'b', 'c') }}"),
        ("messages", "{% if loop.index % 15 == 0 %}Reminder{% endif %}"),
        ("messages", "{% set last = 27 %}{% if loop.index == last %}Hurry{% endif %}"),
        ("messages", "{% set ns.size = ns.size + m.content | length %}{% if ns.size > 130 %}Long{% endif %}"),
        ("messages[-26:]", ""),
        ("messages", "{% if loop.revindex > 26 %}Old{% endif %}"),
    ],
)
def test_templates_that_count_messages_give_the_tokens_of_the_whole_chat(messages, label, assert_matches_whole_chat):
    template = (
        "{% set ns = namespace(size=0) %}{% for m in " + messages + " %}{{ m.role }}: "
        "{% if m.role == 'user' %}" + label + "{% endif %}{{ m.content }}</s>{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}"
    )
    assert_matches_whole_chat(tiny_tokenizer(template), [Dialogue(repeat_forever)], "Yes.", 20)


@pytest.mark.parametrize(
    "edit",
    [
        lambda messages: messages[8].update(content="Edited"),
        lambda messages: messages.__delitem__(slice(3, 9)),
        lambda messages: messages.pop(-2),
    ],
    ids=["in place", "deleted turns", "deleted completion"],
)
def test_an_edit_of_an_earlier_message_starts_a_new_row(edit, assert_matches_whole_chat):
    class Editor(Transform):
        def on_turn(self, episode):
            if episode["turns"] == 14:
                edit(episode["history"].messages)

    assert len(assert_matches_whole_chat(tiny_tokenizer(), [Dialogue(repeat_forever), Editor()], "Yes.", 20)) == 2


def test_no_real_template_has_a_length_threshold():
    tokenizer = tiny_tokenizer()
    paths = sorted(TEMPLATE_DIRECTORY.glob("*.jinja"))
    assert paths
    for path in paths:
        if not path.stem.endswith("_training"):
            tokenizer.chat_template = path.read_text()
            assert not analyze_chat_template(tokenizer).has_length_threshold, path.name


@pytest.mark.parametrize(
    ("name", "transform", "completion"),
    [("qwen3", Tools([add]), CALL), ("smollm2", Tools([add]), CALL), ("llama3_1", Dialogue(repeat_forever), "Yes.")],
    ids=["native tools", "tool tags", "dialogue"],
)
def test_rendered_messages_are_linear_in_turns(name, transform, completion, monkeypatch):
    tokenizer = load_tokenizer(name)
    message_counts = []
    apply_chat_template = tokenizer.apply_chat_template

    def count_messages(messages, **options):
        message_counts[-1] += len(messages)
        return apply_chat_template(messages, **options)

    monkeypatch.setattr(tokenizer, "apply_chat_template", count_messages)
    for turn_count in (25, 100):
        message_counts.append(0)
        assert len(collect_rows(tokenizer, [transform], completion, turn_count)) == 1
    assert message_counts[1] < 5 * message_counts[0]  # Quadratic growth gives 16.
