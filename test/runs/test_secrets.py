"""No secret reaches a saved file, a report or a message, and no control character reaches the terminal."""

import sys
import traceback
import warnings
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import rlmods
from rlmods import InputError, Run
from rlmods.cli import main
from rlmods.collectors import Collector
from rlmods.config.options import serialize_options
from rlmods.envs import ChatEnv, Reward
from rlmods.recipes.options import ALL_OPTIONS, build_config, diff_configs
from rlmods.runs.console import RunConsole
from rlmods.testing import ScriptedSampler
from rlmods.utils.credentials import is_redacted, redact_option, redact_text
from rlmods.utils.secret_names import is_secret_name
from rlmods.utils.terminal import sanitize_exception, sanitize_text

PLUGINS = """
from rlmods import Recipe
from rlmods.objectives import GroupAdvantage, GRPOLoss

received = {}

def recipe(config, openai_key=None, database=None):
    received.update(openai_key=openai_key, database=database)
    return Recipe(GroupAdvantage(), GRPOLoss())

def score_length(completions):
    assert received == {"openai_key": "madeup-key", "database": "postgresql://user:madeup-password@host/db"}
    return [len(text) for text in completions]

def fail(completions):
    raise ValueError(f"\\x1b]0;title\\x07 Bad key {received['openai_key']}")
"""
SECRET_ARGUMENTS = [
    "algorithm.own.openai_key=madeup-key",
    "algorithm.own.database=postgresql://user:madeup-password@host/db",
]


@pytest.fixture(autouse=True)
def _isolate_process_state(monkeypatch):
    monkeypatch.setattr("rlmods.utils.credentials._registered_secrets", set())
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)


@pytest.fixture
def train_arguments(model_dir):
    Path("data.json").write_text('["a"]')
    Path("plugins.py").write_text(PLUGINS)
    sizes = ["steps=1", "prompts_per_step=1", "group_size=2", "max_new_tokens=2"]
    return ["train", "plugins.py:recipe", f"model={model_dir}", "data=data.json", *sizes, "output_dir=run"]


def find_files_with(text, directory):
    return [path for path in Path(directory).rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("reward", "https://host/madeup/score", "https://host/<hidden>"),
        ("reward", "http://me:made@up@host:80/v1/score?key=madeup", "http://<hidden>@host:80/v1/score?<hidden>"),
        ("reward", ["math", "HTTP://host/madeup#x"], ["math", "HTTP://host/<hidden>#<hidden>"]),
        ("algorithm.own.store", "postgresql://user:made/up@host/db", "postgresql://<hidden>@host/db"),
        ("algorithm.own.store", "redis://:madeup@host:6379/0", "redis://<hidden>@host:6379/0"),
        ("algorithm.own.store", "host=db password=madeup port=1", "host=db password=<hidden> port=1"),
        ("algorithm.own.judge", "sk-madeup0madeup0madeup0", "sk-<hidden>"),
        ("algorithm.own.client", {"apiKey": "madeup", "size": 3}, {"apiKey": "<hidden>", "size": 3}),
        ("algorithm.own.credentials", {"login": "madeup"}, {"login": "<hidden>"}),
        ("algorithm.own.extra_headers", {"X-Id": "madeup"}, {"X-Id": "<hidden>"}),
        ("env.options.password", 123456, "<hidden>"),
        ("algorithm.own.hf_tokens", ["madeup", "madeup2"], ["<hidden>", "<hidden>"]),
        ("algorithm.own.reward_key", "madeup0madeup0madeup0", "<hidden>"),
        ("algorithm.own.socket", "wss://host/?token=madeup", "wss://host/?<hidden>"),
        ("algorithm.own.arguments", ["--api-key", "madeup", "--port", "1"], ["--api-key", "<hidden>", "--port", "1"]),
        *(
            ("algorithm.own.setting", template.replace("$", "madeup"), template.replace("$", "<hidden>"))
            for template in (
                "mongodb://host/?token=$&size=1",
                "See https://host/page?key=$ and https://host/?sig=$",
                '{"api_key": "$", "size": 3}',
                "{'client': {'hf_token':'$'}}",
                r'{"body": "{\"token\": \"$\"}"}',
                "serve --api-key $ --port 1",
                "serve --token=$",
                "DB_PASS='$' serve",
                "host=db password = $",
                "curl -H 'Authorization: Basic $' -H 'X-Api-Key: $'",
            )
        ),
        *((f"algorithm.own.{name}", "madeup", "<hidden>") for name in ("db_pass", "smtpPass", "db_pw", "bot_token")),
        *(
            (f"algorithm.own.{name}", "madeup", "<hidden>")
            for name in ("openai_key", "OPENAI_API_KEY", "hf_token", "key2", "db_passwd", "api_key_judge", "auth")
        ),
    ],
)
def test_credentials_in_options_are_redacted(name, value, expected):
    assert redact_option(value, name) == redact_option(expected, name) == expected
    assert is_redacted(expected, name) and not is_redacted(value, name)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("reward", "http://127.0.0.1:8000"),
        ("reward", "http://host:5000/get_reward"),
        ("data", "openai/gsm8k:main@test"),
        ("columns.secret", "number"),
        ("unknown_tokens", "drop"),
        ("stop", ["<hidden>"]),
        ("system_prompt", "Think in <hidden></hidden> tags. See https://host/docs?page=1 or write to me@host."),
        ("algorithm.own.reward_key", "score"),
        ("algorithm.own.monkey", "banana"),
        ("algorithm.own.eos_token", 151643),
        ("vllm.tokenizer", "owner/name"),
        ("algorithm.own.think_token", "think"),
        ("algorithm.own.tool_token", "<|tool|>"),
        ("algorithm.own.stop_tokens", ["END"]),
        ("algorithm.own.loss_key", "log_probs"),
        ("algorithm.own.max_reasoning_tokens", 4096),
        ("algorithm.own.max_judge_tokens", "4096"),
        ("algorithm.own.budget_tokens", 4096),
        ("algorithm.own.forward_pass", "fused"),
        ("algorithm.own.command", "serve --max-tokens 4096 --budget-tokens 4096 --tokenizer name --loss-key loss"),
        ("system_prompt", 'Answer as {"key": "value"} or key=value. The secret: be brief. Check token == 1.'),
    ],
)
def test_other_options_are_saved_as_given(name, value):
    assert redact_option(value, name) == value and not is_redacted(value, name)


def test_a_run_saves_no_secret_and_resumes_once_they_are_given_again(train_arguments):
    main([*train_arguments, "reward=plugins.py:score_length", *SECRET_ARGUMENTS, "logger=[csv,tensorboard]"])
    resume = ["train", "run/config.yaml", "resume=true", "steps=2"]
    with pytest.raises(SystemExit, match=r"again: algorithm\.own\.openai_key, algorithm\.own\.database\.$"):
        main(resume)
    with pytest.raises(SystemExit, match=r"again: algorithm\.own\.database\.$"):
        main([*resume, SECRET_ARGUMENTS[0]])
    with pytest.raises(SystemExit, match=r"algorithm\.own\.openai_key"):
        main([*train_arguments, "reward=plugins.py:score_length", "resume=true", SECRET_ARGUMENTS[1]])
    main([*resume, *SECRET_ARGUMENTS])
    assert Run("run").get_checkpoint_step() == 2 and find_files_with("madeup", "run") == []


def test_only_headers_among_the_built_in_options_have_a_secret_name():
    assert [name for name in ALL_OPTIONS if is_secret_name(name)] == ["reward_options.headers"]


@pytest.mark.parametrize(
    ("prompt", "is_different"),
    [
        ("Use password=abc now.", False),
        ("Use password=xyz now.", False),
        ("Use password=abc later.", True),
        ("Hi", True),
    ],
)
def test_a_resume_compares_the_text_around_a_secret(prompt, is_different):
    saved = serialize_options({"system_prompt": "Use password=abc now."})
    assert ("system_prompt" in diff_configs(build_config({"system_prompt": prompt}), saved)) == is_different


def test_options_that_version_0_1_saved_match_on_resume():
    recipe_options = {"openai_key": "madeup", "webhook": "https://host/madeup", "client": {"key": "madeup", "size": 1}}
    config = build_config({"algorithm": {"own": recipe_options}, "columns": {"secret": "number"}})
    # As `train` sets them for a config that lacks these options.
    config.lora.train_template_tokens = config.restrict_tools = config.replay_candidates = False
    saved = {"algorithm": {"own": recipe_options}, "columns": {"secret": "<hidden>"}}
    assert diff_configs(config, saved) == {}
    saved["algorithm"]["own"] = recipe_options | {"client": {"key": "madeup", "size": 2}}
    changes = diff_configs(config, saved)
    assert list(changes) == ["algorithm.own.client"] and "madeup" not in str(changes)


def test_a_report_hides_the_secrets_that_version_0_1_saved():
    sampler = ScriptedSampler("404 at http://host/madeup-path")
    (batch,) = Collector(ChatEnv(["a"]), sampler, group_size=1)
    with Run("run") as run:
        run.save_tokenizer(sampler.tokenizer)
        run.log({"loss": 1}, batch)
    recipe_options = {"openai_key": "madeup-key", "database": "postgresql://user:madeup-password@host"}
    Path("run/config.yaml").write_text(
        yaml.safe_dump({"reward": "http://host/madeup-path", "algorithm": {"own": recipe_options}})
    )
    main(["report", "run"])
    page = Path("report.html").read_text(encoding="utf-8")
    assert "algorithm.own.openai_key" in page and "404 at" in page
    assert "madeup" not in page and '"tokens":null' in page


def test_a_rewards_exception_shows_no_secret_and_no_escape_code(train_arguments):
    with pytest.raises(SystemExit) as raised:
        main([*train_arguments, "reward=plugins.py:fail", *SECRET_ARGUMENTS])
    assert r"ValueError: \x1b]0;title\x07 Bad key <hidden>" in str(raised.value)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["broken.yaml"], "line 2"),
        (["tagged.yaml"], "line 1"),
        (["algorithm.own.password=two", "madeup"], "Quote a value"),
        (["algorithm.own.password=*madeup", "steps=0"], "at least 1"),
        (["postgresql://user:madeup@host", "steps=0"], "at least 1"),
        (["steps=1", "https://user:madeup@host"], "Expected name=value"),
    ],
)
def test_errors_in_arguments_quote_no_secret(arguments, message):
    Path("broken.yaml").write_text("steps: 1\nvllm.hf_token: madeup: x")
    Path("tagged.yaml").write_text("vllm.hf_token: !madeup")
    with pytest.raises(SystemExit, match=message) as raised:
        main(["train", *arguments])
    assert "madeup" not in str(raised.value)


def test_the_command_sanitizes_warnings_and_tracebacks(capsys):
    with pytest.raises(SystemExit):
        main(["train", "stpes=1"])
    assert warnings.formatwarning("\x1b[2J", UserWarning, "file", 1) == "rlmods: warning: \\x1b[2J\n"
    error = RuntimeError("outer")
    error.__cause__ = ValueError("\x9b2J https://user:madeup@host")
    sys.excepthook(RuntimeError, error, None)
    assert r"ValueError: \x9b2J https://<hidden>@host" in capsys.readouterr().err


def test_the_cause_of_an_error_can_be_sanitized():
    harmless = ValueError("x")
    error = InputError("outer")
    error.__cause__ = sanitize_exception(ValueError("\x1b[2J"))
    assert r"ValueError: \x1b[2J" in "".join(traceback.format_exception(error))
    assert sanitize_exception(harmless) is harmless


def test_the_progress_line_escapes_metric_names(capsys):
    RunConsole([]).show_record({"step": 1, "eval/loss\x1b[2J": 1}, total_steps=1)
    assert r"eval/loss\x1b[2J 1" in capsys.readouterr().err


@given(st.text(st.characters(max_codepoint=0xFF)))
def test_sanitized_text_has_no_control_character_and_is_stable(text):
    sanitized = sanitize_text(text)
    assert all(character.isprintable() or character in "\n\t\xa0\xad" for character in sanitized)
    assert sanitize_text(sanitized) == sanitized


def test_messages_keep_documentation_links():
    link = "See https://host/docs/transformers/installation."
    assert redact_text(link) == link
    assert redact_text("403 for https://host/hook/madeup0madeup0madeup") == "403 for https://host/hook/<hidden>"


def test_a_custom_loop_hides_the_secrets_in_its_config():
    with rlmods.Run("custom", config={"openai_key": "made-up-secret", "lr": 1}) as run:
        run.log({"loss": 1})
    assert "made-up-secret" not in Path("custom/config.yaml").read_text() and run.config["lr"] == 1


def test_the_cause_of_a_reward_error_prints_without_control_characters():
    def reward(completions):
        raise ValueError("\x1b[2Jcleared")

    with pytest.raises(rlmods.InputError) as caught:
        Reward(reward).score(completions=["a"])
    assert "\x1b" not in "".join(traceback.format_exception(caught.value))
