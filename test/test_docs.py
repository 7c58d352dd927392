"""Run the code blocks of the manual with tiny models, and check its links and paths."""

import json
import re
import shlex
from importlib import import_module
from pathlib import Path

import pytest
from chat_templates import load_template_tokenizer

from rlmods.cli import main
from rlmods.testing import tiny_model, tiny_tokenizer

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
PAGES = [README, *sorted(ROOT.glob("docs/*.md"))]
CODE_BLOCK = re.compile(r'^```(\w+)(?: title="(.+?)")?\n(.*?)^```', re.MULTILINE | re.DOTALL)
RUNNABLE_PAGES = [page for page in PAGES if re.search("^```(python|bash)", page.read_text(), re.MULTILINE)]


def save_tiny_model(tokenizer, **config):
    tiny_model(**config).save_pretrained("tiny")
    tokenizer.save_pretrained("tiny")
    return "tiny"


def run_commands(script):
    for command, *arguments in map(shlex.split, script.replace("\\\n", "").splitlines()):
        assert command == "rlmods"
        try:
            main(arguments)
        except SystemExit as error:
            assert error.code == 0


@pytest.mark.filterwarnings("ignore:No group passed")
@pytest.mark.parametrize("page", RUNNABLE_PAGES, ids=lambda page: page.name)
def test_code_blocks_run(page, model_dir, request):
    text = page.read_text()
    if page.name in ("scaling.md", "sweeps.md"):
        request.getfixturevalue("cluster")
    elif page.name in (
        "agents.md",
        "existing-agents.md",
    ):  # Tool schemas need a long context with a byte-level tokenizer.
        model_dir = save_tiny_model(tiny_tokenizer(), max_position_embeddings=4096)
    elif page.name == "reasoning.md":
        tokenizer = load_template_tokenizer("qwen3")
        model_dir = save_tiny_model(tokenizer, vocab_size=len(tokenizer))
        text = text.replace("=4096", "=32").replace("=3584", "=16")
    elif page.name == "images.md":
        text = text.replace("HuggingFaceTB/SmolVLM-256M-Instruct", request.getfixturevalue("tiny_vlm"))
        text = text.replace("image_size=512", "image_size=32")
    text = re.sub(r"HuggingFaceTB/SmolLM2-135M-Instruct|Qwen/Qwen3-1\.7B", model_dir, text)
    text = re.sub(r"\bsteps=(5|20|200)\b", "steps=2", text)
    text = re.sub(r"(max_new_tokens(?:=|: ))(48|64)\b", r"\g<1>16", text)
    text = text.replace("trials: 2", "trials: 1")

    rows = [{"prompt": f"What is {a} + 2?", "answer": a + 2} for a in range(8)]
    Path("train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    namespace = {}
    for language, filename, code in CODE_BLOCK.findall(text):
        if filename:
            Path(filename).write_text(code)
        elif language == "python":
            exec(compile(code, page.name, "exec"), namespace)
        elif language == "bash":
            run_commands(code)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (path or page.name)
        assert target.exists()
        heading = f"^#+ {anchor.replace('-', r'\W+')}$"
        assert not anchor or re.search(heading, target.read_text(), re.IGNORECASE | re.MULTILINE), anchor


def test_every_page_is_in_the_tables_of_contents():
    page_names = {page.name for page in PAGES} - {"README.md", "index.md"}
    for contents in (README, ROOT / "docs/index.md", ROOT / "zensical.toml"):
        assert page_names <= set(re.findall(r"[\w-]+\.md", contents.read_text())), contents


def test_api_page_lists_every_export():
    entries = re.findall(r"^::: (.+)", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    modules = {import_module(entry.rpartition(".")[0]) for entry in entries}
    assert sorted(entries) == sorted(f"{module.__name__}.{name}" for module in modules for name in module.__all__)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_repository_paths_exist(page):
    pattern = r"(?<![\w/.-])(?:rlmods|envs|objectives|collectors|benchmarks|examples|test)/[a-z_][\w/]*+(?!=)(?:\.\w+)?"
    assert [path for path in re.findall(pattern, page.read_text()) if not (ROOT / path).exists()] == []


def test_regression_tests_of_known_bugs_exist():
    table_lines = (ROOT / "test/README.md").read_text().splitlines()[6:]
    rows = [re.findall(r"`(.+?)::(.+?)`", line) for line in table_lines]
    assert len(rows) == 49 and all(rows)
    missing_tests = [
        name for row in rows for file, name in row if f"def {name}(" not in (ROOT / "test" / file).read_text()
    ]
    assert missing_tests == []
