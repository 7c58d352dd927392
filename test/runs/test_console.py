"""What a run prints: metrics, the time left, samples and notes."""

import builtins
import io
import re
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.cells import cell_len

import rlmods
from rlmods.collectors import Collector
from rlmods.envs import ChatEnv, Dialogue, Reward
from rlmods.recipes.options import build_config
from rlmods.runs.console import RunConsole
from rlmods.runs.samples import EpisodeSample
from rlmods.runs.time_estimate import format_duration
from rlmods.testing import ScriptedSampler, tiny_policy, tiny_tokenizer
from rlmods.training.truncation import TruncationMonitor

SMALL_RUN = {"prompts_per_step": 2, "group_size": 2, "max_new_tokens": 3, "save_every": 0}


@pytest.fixture(autouse=True)
def _set_terminal_width(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")


def score_length(completions):
    return [len(text) for text in completions]


def score_half(completions):
    return [0.5] * len(completions)


def test_an_online_run_shows_rewards_lengths_speed_samples_and_one_truncation_note(capsys):
    rewards = [score_length, score_half]
    trainer = rlmods.train(tiny_policy(), ["Say it."], reward_fn=rewards, steps=3, log_samples_every=3, **SMALL_RUN)
    output = capsys.readouterr().err.partition("Writing model")[0]
    record = trainer.metrics[0]
    rate = record["perf/sampled_tokens_per_second"]
    assert output.startswith(
        f"step 1/3  reward {record['reward/mean']:.3g}  length 3  truncated 100%  tokens/s {rate:.0f}  left "
    )
    assert f"\n  rewards/score_length {record['rewards/score_length']:.3g}  rewards/score_half 0.5" in output
    steps = re.split(r"^step ", output, flags=re.MULTILINE)[1:]
    assert ["\n  | Say it.\n" in text for text in steps] == [True, False, True]
    assert ["Raise max_new_tokens (now 3)." in " ".join(text.split()) for text in steps] == [True, False, False]
    assert max(map(cell_len, output.splitlines())) <= 80 and "\x1b" not in output


def test_the_total_of_dynamic_sampling_follows_the_prompts_that_it_draws(capsys):
    def score_even_prompts(prompts):
        return [index * (int(prompts[0]) % 2) for index in range(len(prompts))]

    options = SMALL_RUN | {"prompts_per_step": 1, "prompt_order": "in_order", "algorithm.overlong_penalty": 0}
    rlmods.train(tiny_policy(), list("012345"), reward_fn=score_even_prompts, recipe="dapo", epochs=1, **options)
    assert re.findall(r"^step \S+", capsys.readouterr().err, re.MULTILINE) == ["step 1/3", "step 2/3", "step 3/3"]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        (
            {"rows": 4, "tokens": 5000, "epoch": 1, "loss": 0.69314, "rows/dropped": 0, "rows/truncated": 2},
            "step 2/4  loss 0.693  epoch 1  rows/truncated 2  tokens/s 2500  left 4s\n",
        ),
        (
            {"frames": 4096, "reward/mean": -1234.5, "episode_length": 200, "loss": None, "kl": "text"},
            "step 2/4  reward -1234  length 200  frames/s 1024  left 4s\n  seconds 2\n",
        ),
    ],
)
def test_offline_and_control_steps_show_their_throughput(record, expected, capsys):
    RunConsole([{"step": 1}]).show_record(record | {"step": 2, "time/step": 2.0}, total_steps=4)
    assert capsys.readouterr().err == expected


def test_the_time_left_of_a_resumed_run_counts_its_remaining_steps_and_evaluations(capsys, monkeypatch):
    now = 1000.0
    monkeypatch.setattr("rlmods.runs.time_estimate.time", type("Clock", (), {"monotonic": lambda: now}))
    console = RunConsole([{"step": 0, "time/eval": 30}, {"step": 87, "time/step": 999}], eval_every=10)
    # The wall-clock time of a step exceeds `time/step` by its evaluation and by 1 s of logging.
    for step, step_seconds, evaluation in [(88, 60, {}), (89, 9, {}), (90, 9, {"time/eval": 20}), (91, 9, {})]:
        now += step_seconds + 1 + evaluation.get("time/eval", 0)
        console.show_record({"step": step, "time/step": step_seconds} | evaluation, total_steps=105)
    expected_seconds = [17 * 60 + 3 * 30, 16 * 10 + 3 * 30, 15 * 10 + 2 * 20, 14 * 10 + 2 * 20]
    assert re.findall(r"left (\S+)", capsys.readouterr().err) == list(map(format_duration, expected_seconds))


def test_durations_have_two_units():
    assert list(map(format_duration, [59.6, 3599, 3900, 187_200])) == ["1m00s", "59m59s", "1h05m", "2d04h"]


def test_a_late_evaluation_does_not_repeat_the_step_and_a_stream_has_no_time_left(capsys):
    console = RunConsole([])
    console.show_record({"step": 1, "rows": 1, "loss": 1}, total_steps=None)
    console.show_record({"step": 1, "rows": 1, "loss": 1, "eval/loss": 2}, total_steps=None)
    assert capsys.readouterr().err == "step 1  loss 1\nstep 1  eval/loss 2\n"


@settings(max_examples=15)
@given(st.lists(st.sampled_from(["[red]", "\x1b[2J", "\nstep 1/1", "\r", "\u2028", "漢" * 50, "\t", "a " * 900])))
def test_a_sample_is_quoted_bounded_and_has_no_control_characters(capsys, parts):
    RunConsole([]).show_sample([EpisodeSample("[bold]:smile:[/bold]", "".join(parts), None, {}, 1, False)])
    lines = capsys.readouterr().err.splitlines()
    assert lines[:3] == ["  sample prompt:", "  | [bold]:smile:[/bold]", "  completion (reward missing, 1 tokens):"]
    assert len(lines) <= 12
    assert all(line.startswith("  |") and line.isprintable() and cell_len(line) <= 80 for line in lines[3:])


def test_a_long_prompt_is_shown_by_its_end(capsys):
    RunConsole([]).show_sample([EpisodeSample("[system]\nA\nB\n[user] C\nD\nE", "F", None, {}, 1, False)])
    assert capsys.readouterr().err.splitlines()[1:5] == ["  | [...]", "  | [user] C", "  | D", "  | E"]


def test_only_a_terminal_receives_the_progress_bar(monkeypatch, capsys):
    def show_step():
        with RunConsole([]) as console:
            console.show_record({"step": 1, "rows": 1}, total_steps=None)

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("FORCE_COLOR", "1")  # As in a notebook's kernel.
    show_step()
    assert tuple(capsys.readouterr()) == ("", "step 1\n")
    with monkeypatch.context() as notebook:
        notebook.setattr(builtins, "get_ipython", type("ZMQInteractiveShell", (), {}), raising=False)
        show_step()
    assert tuple(capsys.readouterr()) == ("step 1\n", "")
    terminal = type("Terminal", (io.StringIO,), {"isatty": lambda self: True})()
    monkeypatch.setattr(sys, "stderr", terminal)
    show_step()
    assert "step 1\n" in terminal.getvalue() and "0:00:00" in terminal.getvalue()


@pytest.mark.parametrize(
    ("completions", "limits", "expected"),
    [
        (["a" * 20], {}, "Raise max_new_tokens (now 8)."),
        (["a", "a" * 20], {"max_turns": 2}, "Raise max_new_tokens (now 8)."),
        (["a" * 6], {"max_turns": 2}, "Raise max_turns (now 2)."),
        (["a"], {"max_tokens": 60}, "Raise max_tokens (now 60)."),
    ],
)
def test_the_truncation_note_names_the_limit_that_was_reached(completions, limits, expected):
    def send_followups(episode):
        while True:
            yield "More."

    env = ChatEnv(["a"], [Dialogue(send_followups), Reward(score_length)], **limits)
    (batch,) = Collector(env, ScriptedSampler(completions, tiny_tokenizer()), group_size=1, max_new_tokens=8)
    monitor = TruncationMonitor(build_config({"max_new_tokens": 8} | limits))
    assert monitor.check_step({"truncated": 0.5}, batch) == []
    (note,) = monitor.check_step({"truncated": batch["truncated"].float().mean().item()}, batch)
    assert note.endswith(expected)
