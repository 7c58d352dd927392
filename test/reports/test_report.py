import json
import shutil
from itertools import count
from pathlib import Path

import pytest
import torch
from playwright.sync_api import expect, sync_playwright

from rlmods import Run, load_batch, train
from rlmods.chat.reasoning import REASONING_KEYS
from rlmods.cli import main
from rlmods.collectors import Collector
from rlmods.envs import ChatEnv, Dialogue, InOrder, MixedEnv, Reward, Tools
from rlmods.objectives import GroupAdvantage
from rlmods.reports.configs import compare_configs
from rlmods.reports.findings import diagnose_metrics
from rlmods.reports.summary import summarize_run
from rlmods.runs.run_status import read_status
from rlmods.testing import ScriptedSampler, tiny_tokenizer
from rlmods.training.evaluators import merge_rollouts
from rlmods.utils.system_exit import SigtermExit

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format_1"
MARKUP = "</script><img src=x onerror=alert(1)><b>café 😀</b>"
CALL = '<tool_call>{"name": "add", "arguments": {"a": 1, "b": 2}}</tool_call>'


def add(a: int, b: int) -> int:
    """Adds."""
    return a + b


def write_run(name, steps=4, **config):
    first_turns = iter([CALL, MARKUP])

    def get_completion(prompt):
        if "Two?" in prompt:
            return "Plain."
        return "It is 3." if CALL in prompt else next(first_turns)

    sampler = ScriptedSampler(get_completion)
    length_reward = Reward(lambda completions: [len(text) for text in completions], name="size")
    env = ChatEnv(
        [{"prompt": "One?", "answer": MARKUP}, {"prompt": "Two?", "answer": 2}], [Tools([add]), length_reward]
    )
    batch = GroupAdvantage()(next(iter(Collector(env, sampler, prompts_per_step=2, group_size=2))))
    batch["sample_log_probs"] = -torch.rand(batch["tokens"].shape) * batch["action_mask"]
    with Run(name, config={"seed": 0, **config}) as run:
        run.save_tokenizer(sampler.tokenizer)
        for step in range(1, steps + 1):
            run.log({"reward/mean": step, "entropy": step**-2, "time/sample": 2, "time/update": 1, MARKUP: 0}, batch)


def sample_batch(completions, rewards, transforms=()):
    """Return a batch with a group of two episodes for each pair of `rewards`."""
    prompts = [f"Prompt {index}" for index in range(len(rewards) // 2)]
    env = ChatEnv(prompts, transforms, order=InOrder())
    (batch,) = Collector(env, ScriptedSampler(completions), prompts_per_step=len(prompts), group_size=2)
    return batch.set("reward", torch.tensor(rewards))


def get_traces(page, metric):
    page.fill("#metric", metric)
    plot = page.locator(".chart", has=page.get_by_text(metric, exact=True)).locator(".js-plotly-plot")
    return plot.evaluate("plot => plot.data")


def get_highlights(page):
    return page.evaluate("[...CSS.highlights.get('match')].map(String)")


def get_rows(page, table_id):
    return [[cell.strip() for cell in row.split("\t")] for row in page.locator(f"#{table_id} tr").all_inner_texts()]


@pytest.fixture(scope="module")
def browser():
    """Playwright runs an event loop in the main thread, so it must stop before the tests of another module."""
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        path = shutil.which("chromium") or shutil.which("chromium-browser")
        yield playwright.chromium.launch(executable_path=path, args=["--disable-background-networking"])


@pytest.fixture(scope="module")
def page_with_problems(browser):
    """Return a page, and a list of its errors, dialogs and requests other than for files."""
    problems = []
    page = browser.new_page(viewport={"width": 1300, "height": 900})
    page.on("request", lambda request: request.url.endswith(".html") or problems.append(request.url))
    page.on("console", lambda message: message.type == "error" and problems.append(message.text))
    for event in "pageerror", "dialog":
        page.on(event, lambda problem: problems.append(problem))
    return page, problems


@pytest.fixture
def open_report(page_with_problems, monkeypatch):
    """Yield a function that runs `rlmods report` and opens the page, which must cause no problem."""
    page, problems = page_with_problems
    problems.clear()
    output_paths = (Path(f"report-{index}.html").resolve() for index in count())

    def open_page(*arguments, draws_charts=False):
        if not draws_charts:  # Loading Plotly takes most of the time.
            monkeypatch.setattr("plotly.offline.get_plotlyjs", lambda: "const Plotly = { react() {}, purge() {} };")
        path = next(output_paths)
        main(["report", *arguments, f"output={path}"])
        page.goto(path.as_uri())
        return page

    yield open_page
    assert problems == []


def test_curves_times_configs_and_findings(open_report):
    write_run("a", optimizer={"lr": 1}, note=MARKUP)
    write_run("<i>b", optimizer={"lr": 2}, note=MARKUP)
    page = open_report("a", "<i>b", draws_charts=True)
    expect(page.locator(".chart .trace")).to_have_count(4)
    assert page.evaluate("document.querySelector('.chart > div').data[1].y") == [1, 2, 3, 4]
    assert get_rows(page, "differences") == [["Differs", "a", "<i>b"], ["optimizer.lr", "1", "2"]]
    page.evaluate("dispatchEvent(new Event('beforeprint'))")  # It draws the charts that were never visible.
    expect(page.locator("#time-by-run .ytick")).to_have_text(["<i>b", "a"])
    assert page.evaluate("byId('time-by-run').data.map(bar => bar.x[0])") == [2, 0, 1, 0, 0]
    expect(page.locator(".finding").first).to_contain_text("Entropy has collapsed")
    page.locator("#run-legend input").last.uncheck()
    page.fill("#metric", "caf")
    expect(page.locator(".chart h3")).to_have_text([MARKUP])
    expect(page.locator(".chart .trace")).to_have_count(1)


def test_the_rollout_browser(open_report):
    write_run("a")
    page = open_report("a")
    expect(page.locator("#sample")).to_have_text("All 16 rollouts.")
    page.fill("[name=text]", "add")
    assert page.locator(".episode > b").all_inner_texts() == ["reward 8", f"reward {len(MARKUP)}"]
    page.fill("[name=text]", "one?")
    assert page.locator(".episode > b").all_inner_texts() == [f"reward {len(MARKUP)}", "reward 8"]
    assert page.locator(".episode .message").first.text_content() == f"assistant{MARKUP}"
    assert page.locator(".call .text").all_inner_texts() == ["add", "a", "1", "b", "2"]
    assert page.locator("[data-role=tool]").text_content().endswith("3") and page.locator("main img").count() == 0
    assert "size 8" in page.locator(".episode .tag").all_inner_texts()

    page.fill("[name=text]", MARKUP[9:])
    assert get_highlights(page) == [MARKUP[9:]] * 2 and page.locator("main img").count() == 0

    page.select_option("[name=colour]", label="advantage")
    assert get_highlights(page) == [MARKUP[9:]] * 2  # One match spans many tokens.
    best, worst = page.locator(".tokens").all()
    assert "".join(best.locator(".action").all_text_contents()).startswith(MARKUP)
    assert "rgba(27, 160" in best.locator(".action").first.get_attribute("style")
    assert "rgba(225, 70" in worst.locator(".action").first.get_attribute("style") and worst.locator(".context").count()
    page.select_option("[name=colour]", label="log-prob")
    assert len({span.get_attribute("style") for span in best.locator(".action").all()[:10]}) > 5

    page.fill("[name=text]", "")
    for name, value, expected_text in [
        ("first", "3", "of 4: step 3"),
        ("text", "PLAIN", "of 2: step 3"),
        ("low", "7", "No group"),
    ]:
        page.fill(f"[name={name}]", value)
        expect(page.locator("#count")).to_contain_text(expected_text)
    page.fill("[name=low]", "")
    page.click("#group-pager >> text=Next")
    expect(page.locator("#count")).to_have_text("Group 2 of 2: step 4")


def test_the_episodes_of_a_dropped_group_are_tagged(open_report):
    (batch,) = Collector(ChatEnv(["One?"]), ScriptedSampler("Yes."), group_size=2)
    with Run("a") as run:
        run.log({"loss": 1}, batch)
        run.log({"loss": 1}, batch.set("dropped", torch.ones(2, dtype=torch.bool)))
    page = open_report("a")
    tags = page.locator(".episode .tag", has_text="dropped")
    expect(page.locator(".episode")).to_have_count(2)
    expect(tags).to_have_count(0)
    page.click("#group-pager >> text=Next")
    expect(tags).to_have_count(2)


def test_a_large_run_shows_a_labelled_sample(open_report):
    write_run("a", steps=1)
    for step in range(2, 1001):
        shutil.copy("a/rollouts/step-000001.jsonl", f"a/rollouts/step-{step:06d}.jsonl")
    page = open_report("a", "size=0.05")
    expect(page.locator("#sample")).to_contain_text("This is a sample")
    expect(page.locator("#sample")).to_contain_text("of 4,000 rollouts")
    steps = page.evaluate("runs[0].groups.map(group => group.step)")
    assert steps[0] == 1 and steps[-1] == 1000 and len(steps) < 200
    expect(open_report("a", "size=0.05", "steps=7:9").locator("#sample")).to_have_text("All 12 rollouts.")


def test_a_run_with_incomplete_files(capsys):
    write_run("a")
    metrics_path = Path("a/metrics.jsonl")
    for file in metrics_path, Path("a/rollouts/step-000004.jsonl"):
        file.write_bytes(file.read_bytes()[:-9])
    main(["report", "a"])
    stderr = capsys.readouterr().err
    assert "incomplete, so the curves end at step 3" in stderr and "step-000004.jsonl is corrupt" in stderr
    for text, message in [
        ("", "has not finished its first step"),
        (json.dumps({"step": 1}) + "\n\0\n", "Line 2 .* corrupt"),
    ]:
        metrics_path.write_text(text)
        with pytest.raises(SystemExit, match=message):
            main(["report", "a"])


@pytest.mark.parametrize(
    ("metric", "normal", "abnormal"),
    [
        ("entropy", (2, 1), (2, 0.2)),
        ("truncated", (0.9, 0.2), (0.2, 0.9)),
        ("groups/no_signal", (0.9, 0.4), (0.1, 0.8)),
        ("mismatch", (1e-6, 1e-5), (0.02, 0.2)),
        ("skipped", (0, 0), (0, 1)),
    ],
)
def test_only_abnormal_metrics_produce_a_finding(metric, normal, abnormal):
    def get_flagged_metrics(first, last):
        return [finding["metric"] for finding in diagnose_metrics([{metric: first}] * 10 + [{metric: last}] * 10)]

    assert (get_flagged_metrics(*normal), get_flagged_metrics(*abnormal)) == ([], [metric])


def test_a_mix_has_curves_findings_and_rollouts_by_task(open_report):
    def crash(episode):
        yield
        raise ValueError(MARKUP)

    tasks = {
        "chat": ChatEnv(["Hi"], max_failure_rate=1),
        "game": ChatEnv(["Go"], [Dialogue(crash)], max_failure_rate=1),
    }
    env = MixedEnv(tasks, sampling={"chat": {"max_new_tokens": 1}})
    collector = Collector(env, ScriptedSampler("Yes."), group_size=1)
    with pytest.warns(UserWarning, match="failed"):
        (batch,) = collector
    with Run("a") as run:
        run.log(collector.metrics | {"eval/held-out/pass@1": 0.5, "eval/held-out/reward/unscored/math": 2}, batch)
    page = open_report("a")
    expected_charts = {"tasks/chat/reward/mean", "tasks/game/reward/mean", "eval/held-out/pass@1", "episodes/failed"}
    assert expected_charts <= set(page.locator(".chart h3").all_inner_texts())
    findings = page.locator(".finding").all_inner_texts()
    assert [text[:11] for text in findings] == ["1 episodes ", "chat: Most ", "held-out: 2"]
    page.select_option("[name=task]", "chat")
    expect(page.locator("#count")).to_have_text("Group 1 of 1: step 1, chat")
    page.select_option("[name=task]", "")
    page.check("[name=failed]")
    expect(page.locator("#count")).to_have_text("Group 1 of 1: step 1, game")
    expect(page.locator("[data-role=failure]")).to_contain_text(f"ValueError: {MARKUP}")


def count_letters(completions):
    return [sum(character.isascii() and character.isalpha() for character in text) / 10 for text in completions]


def test_a_run_of_100_steps_compares_the_same_held_out_prompts_before_and_after(open_report, model_dir):
    options = {"prompts_per_step": 1, "group_size": 4, "max_new_tokens": 2, "optimizer": {"lr": 0.01}}
    options |= {"eval_dataset": [f"Held out {index}" for index in range(40)], "eval_every": 25}
    trainer = train(model_dir, ["Say"], reward_fn=count_letters, steps=100, output_dir="run", **options)
    assert read_status(Path("run")).data_checksums.keys() == {"data", "eval_data"}
    eval_rewards = [record["eval/reward/mean"] for record in trainer.metrics[::25]]
    page = open_report("run", "size=0.01", draws_charts=True)
    expect(page.locator("#sample")).to_contain_text("of 600 rollouts")
    expect(page.locator(".state")).to_have_text("finished")

    prompts_by_step = {}
    for group in page.evaluate("runs[0].groups.filter(group => group.prefix === 'eval')"):
        prompts_by_step.setdefault(group["step"], []).append(group["prompt"][0]["content"])
    prompts = prompts_by_step[0]
    assert prompts_by_step == dict.fromkeys([0, 25, 50, 75, 100], prompts) and 5 < len(prompts) < 40

    before, after = (load_batch(f"run/rollouts/eval-{step:06d}.jsonl") for step in (0, 100))
    changes = after["reward"] - before["reward"]
    _, row = get_rows(page, "sets")
    assert row[2] == "0 → 100" and eval_rewards[-1] > eval_rewards[0]
    assert [float(cell) for cell in row[3:5]] == pytest.approx([eval_rewards[0], eval_rewards[-1]], abs=1e-4)
    assert [int(cell) for cell in row[6:]] == [(changes > 0).sum(), (changes < 0).sum(), (changes == 0).sum()]

    page.select_option("#comparison [name=order]", label="most improved first")
    shown_indices = [int(prompt.split()[-1]) for prompt in prompts]
    index = int(page.locator("#pair .prompt .text").inner_text().split()[-1])
    assert changes[index] == changes[shown_indices].max()
    completions = page.locator(".side .message .text").all_text_contents()
    assert completions == [batch["history"][index].completion for batch in (before, after)]
    left, right = (side.bounding_box() for side in page.locator(".side").all())
    assert left["y"] == right["y"] and left["x"] + left["width"] <= right["x"]

    page.fill("#smoothing", "0.9")
    (eval_trace,) = get_traces(page, "eval/reward/mean")
    assert eval_trace["y"] == pytest.approx(eval_rewards, abs=1e-4)

    page.set_viewport_size({"width": 400, "height": 900})
    page.wait_for_function("() => document.documentElement.scrollWidth <= 400")
    page.set_viewport_size({"width": 1300, "height": 900})


def test_each_evaluation_set_is_compared_within_a_small_size(open_report):
    with Run("a") as run:
        for step in range(12):
            batches = {}
            for name, reward in ("rises", step), (MARKUP, -step):
                batches[name] = sample_batch(f"Step {step}", [float(reward)] * 6)
            run.save_rollouts(merge_rollouts(batches), step, prefix="eval")
            run.log({"loss": 1}, step=step)
    page = open_report("a", "size=0")
    assert [row[1:] for row in get_rows(page, "sets")[1:]] == [
        ["rises", "0 → 11", "0", "11", "+11", "3", "0", "0"],
        [MARKUP, "0 → 11", "0", "-11", "-11", "0", "3", "0"],
    ]
    page.select_option("#comparison [name=order]", label="most regressed first")
    expect(page.locator("#pair-count")).to_have_text(f"Prompt 1 of 2: {MARKUP}, reward change -11")
    page.select_option("[name=set]", "rises")
    expect(page.locator("#pair-count")).to_have_text("Prompt 1 of 1: rises, reward change +11")
    expect(page.locator(".side .message .text")).to_have_text(["Step 0", "Step 0", "Step 11", "Step 11"])


def test_reward_bounds_are_inclusive_and_groups_sort_by_reward(open_report):
    batch = sample_batch("Yes", [0.4, 0.9, 0.7, 1 / 3, 12345, -0.1, 0.8, torch.nan])
    with Run("a") as run:
        run.save_tokenizer(tiny_tokenizer())
        run.log({"loss": 1}, batch.set("advantage", torch.nan * batch["action_mask"]))
    page = open_report("a")
    matching_titles = page.locator(".episode:not(.unmatched) > b")
    for bound in "0.4", "0.7", "0.3333", "-0.1", "12345":  # In float32, 0.4 is above its bound and 0.7 is below it.
        page.fill("[name=low]", bound)
        page.fill("[name=high]", bound)
        expect(matching_titles).to_have_text([f"reward {bound}"])
    page.fill("[name=low]", "")
    page.fill("[name=high]", "")
    for order, expected_rewards in [
        ("worst first", ["missing", "-0.1", "0.3333", "0.4"]),
        ("best first", ["12345", "0.9", "0.8", "0.7"]),
    ]:
        page.select_option("#filters [name=order]", label=order)
        for reward in expected_rewards:
            expect(matching_titles.first).to_have_text(f"reward {reward}")
            page.click("#group-pager >> text=Next")


def test_reasoning_and_programs_in_tool_calls_are_displayed_and_searched(open_report):
    def run_files(code: str, files: dict) -> str:
        """Run code."""
        return "ok"

    program = 'for name in "ab":\n    print(name + "\\n")'
    arguments = {"code": program, "files": {"util.py": "x = 1\ny = 2"}}
    call = f"<tool_call>{json.dumps({'name': 'run_files', 'arguments': arguments})}</tool_call>"
    batch = sample_batch(
        lambda prompt: "Done." if "suffices" in prompt else f"<think>A loop (İ) suffices.</think>{call}",
        [1.0, 1.0],
        [Tools([run_files])],
    )
    with Run("a") as run:
        run.save_tokenizer(tiny_tokenizer())
        for key in REASONING_KEYS:  # Version 0.1.0 saved the key that the tokenizer's parser returned.
            run.log({"loss": 1}, batch)
            path = Path(f"a/rollouts/step-{run.step:06d}.jsonl")
            path.write_bytes(path.read_bytes().replace(b'"reasoning_content"', f'"{key}"'.encode()))
    page = open_report("a")
    page.fill("[name=text]", "LOOP (İ) suf")
    for step in 1, 2, 3:
        expect(page.locator("#count")).to_have_text(f"Group {step} of 3: step {step}")
        expect(page.locator(".reasoning")).to_have_text(["A loop (İ) suffices."] * 2)
        assert get_highlights(page) == ["loop (İ) suf"] * 2
        page.click("#group-pager >> text=Next")
    page.fill("[name=text]", 'in "ab"')
    texts = page.locator(".call").first.locator(".text").all_inner_texts()
    assert texts == ["run_files", "code", program, "files.util.py", "x = 1\ny = 2"]
    assert get_highlights(page) == ['in "ab"'] * 2
    page.fill("[name=text]", "</think>")  # Only the tokens have the delimiters.
    assert get_highlights(page) == ["</think>"] * 2


def test_a_long_run_keeps_its_raw_values_and_its_times(open_report):
    with Run("a") as run:
        run.log({"eval/reward/mean": 0.1, "eval/loss": 0, "time/eval": 9}, step=0)
        for step in range(1, 1201):
            metrics = {"reward/mean": step % 2, "eval/loss": step, "time/sample": 2, "time/update": 1}
            if step % 400 == 100:
                metrics |= {"eval/reward/mean": 0.55, "time/eval": 9, "judge_score": step}
            run.log(metrics)
    page = open_report("a", draws_charts=True)
    page.fill("#smoothing", "0.9")
    assert [trace["y"] for trace in get_traces(page, "eval/reward/mean")] == [[0.1, 0.55, 0.55, 0.55]]
    (loss,) = get_traces(page, "eval/loss")
    assert loss["y"] == loss["x"] and loss["x"][-1] == 1200
    raw, smoothed = get_traces(page, "reward/mean")
    assert set(raw["y"]) == {0.33333, 0.66667} and smoothed["y"][-1] == pytest.approx(0.5, abs=0.02)
    assert get_traces(page, "judge_score")[1]["y"] == pytest.approx([100, 500, 900], abs=0.1)

    page.locator("#time").scroll_into_view_if_needed()
    plot = page.locator("#time-by-step.js-plotly-plot")
    stacked_seconds = plot.evaluate("plot => plot.calcdata.at(-1).map(point => point.y)")
    assert set(stacked_seconds) == {3, 6} and stacked_seconds.count(6) == 3  # A point is the mean of 3 steps.


def test_many_runs_are_distinguishable_and_back_restores_the_view(open_report):
    batch = sample_batch("Yes", [0.0, 1.0, 0.0, 1.0])
    names = [f"20270101-120000-{index:04d}" for index in range(14)]
    for index, name in enumerate(names):
        with Run(f"runs/{name}", config={"seed": index}) as run:
            run.log({"loss": index}, batch, step=index + 1)
    page = open_report("runs", draws_charts=True)
    lines = [trace["line"] for trace in get_traces(page, "loss")]
    assert len({line["color"] for line in lines[:12]}) == 12 and len({str(line) for line in lines}) == 14
    expect(page.locator(".run .differences")).to_have_text([f"seed={index}" for index in range(14)])
    assert get_rows(page, "differences")[:2] == [["Differs", "seed"], [names[0], "0"]]
    page.locator("#run-legend label").nth(3).hover()
    expect(page.locator(".chart .trace:not(.faded)")).to_have_count(1)
    page.evaluate("Plotly.Fx.hover(document.querySelector('.chart > div'), [{curveNumber: 13, pointNumber: 0}])")
    expect(page.locator(".hovertext .name")).to_have_text(names[13])

    page.locator("#run-legend input").first.uncheck()
    page.click("nav >> text=Rollouts")
    page.select_option("#filters [name=run]", names[5])
    page.click("#group-pager >> text=Next")
    Path("other.html").touch()
    page.goto(Path("other.html").resolve().as_uri())
    for _ in range(2):  # Back to the report, and then to before the link within it.
        page.go_back()
        expect(page.locator("#filters [name=run]")).to_have_value(names[5])
        expect(page.locator("#count")).to_have_text("Group 2 of 2: step 6")
        page.locator(".chart").scroll_into_view_if_needed()
        expect(page.locator("#run-legend input:checked")).to_have_count(13)
        expect(page.locator(".chart .trace")).to_have_count(13)


def test_labels_name_the_options_that_separate_the_runs():
    first = {"logger": "[]", "recipe": "grpo", "data": "a", "reward": "a", "seed": "0", "algorithm.reducer": "null"}
    second = {"logger": "[csv]", "recipe": "dpo", "data": "b", "reward": "b", "seed": "0"}
    comparison = compare_configs([first, second, second | {"seed": "1"}])
    assert "algorithm.reducer" in comparison.same
    assert comparison.format_label(2) == "recipe=dpo, seed=1, data=b, …"


def test_in_memory_data_is_compared_by_content(open_report, model_dir):
    options = {"steps": 1, "prompts_per_step": 1, "group_size": 2, "max_new_tokens": 1, "reward_fn": count_letters}
    for name in "ab":
        rows = [{"prompt": name}]
        tasks = {"same": {"data": [{"prompt": "One"}], "eval_data": rows}, "other": {"data": rows}}
        train(model_dir, tasks=tasks, eval_dataset={"test": [{"prompt": "Two"}]}, output_dir=name, **options)
    page = open_report("a", "b")
    expected_names = ["Differs", "tasks.other.data (content)", "tasks.same.eval_data (content)"]
    assert [row[0] for row in get_rows(page, "differences")] == expected_names
    assert [row[0] for row in get_rows(page, "unknown")] == ["May differ", "reward"]
    assert [row[:2] for row in get_rows(page, "sets")[1:3]] == [["a", "test"], ["a", "same"]]

    Path("b/run_status.json").unlink()  # Version 0.1.0 saved no checksums.
    comparison = compare_configs([summarize_run(Path(name), name, range(0), 0)["config"] for name in "ab"])
    assert not comparison.different and {"tasks.other.data", "eval_data.test.data"} <= comparison.unknown.keys()


def test_each_state_of_a_run_is_labelled(open_report):
    for name, error in ("failed", ValueError), ("interrupted", KeyboardInterrupt), ("terminated", SigtermExit):
        with pytest.raises(error), Run(f"runs/{name}") as run:
            run.log({"loss": 1})
            raise error
    with Run("runs/finished") as run:
        run.log({"loss": 1})
    shutil.copytree(FIXTURES / "run", "runs/old")
    with Run("runs/running", config={"steps": 9}) as run:
        run.log({"loss": 1})
        shutil.copytree("runs/running", "runs/unfinished")  # A killed process leaves these files, and no lock.
        page = open_report("runs")
    states = ["failed", "finished", "interrupted", "finished", "running", "interrupted", "unfinished"]
    expect(page.locator(".state")).to_have_text(states)
    expect(page.locator(".run").first).to_contain_text("The run failed with ValueError after step 1.")
    expect(page.locator(".run").nth(4)).to_contain_text("1 of 9 steps")
    page.select_option("#filters [name=run]", "old")
    expect(page.locator(".episode > b")).to_have_text(["reward 4"])
