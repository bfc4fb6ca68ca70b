"""Run the manual's examples, with a tiny model substituted for each model name."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

import moralprobe as mp
from moralprobe.cli import main
from moralprobe.study.settings import Settings
from tests.concepts import build_chats
from tests.conftest import SMALL_RUN_OPTIONS
from tests.paper_claims import REGISTRY
from tests.report.pages import render_blank_figure
from tests.tiny import save_tiny_model

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
GUIDES = sorted(ROOT.glob("docs/guides/*.md"))
PYTHON_BLOCK_PATTERN = re.compile(r"```python\n(.*?)```", re.DOTALL)
SHELL_BLOCK_PATTERN = re.compile(r"```sh\n(.*?)```", re.DOTALL)
COMMAND_PATTERN = re.compile(r"^moralprobe ((?:.*\\\n)*.*)", re.MULTILINE)
MODEL_NAME_PATTERN = re.compile(
    r"\bMODEL\b|\b(HuggingFaceTB|openai-community|google|mistralai|Qwen|deepseek-ai|meta-llama)/[\w.-]+"
)


def copy_examples(directory):
    shutil.copytree(ROOT / "examples", directory / "examples")
    (directory / "studies").mkdir()
    for study in ROOT.glob("studies/*.toml"):
        (directory / "studies" / study.name).write_text(MODEL_NAME_PATTERN.sub("model", study.read_text()))


def assert_command_succeeds(arguments):
    with pytest.raises(SystemExit) as exit_info:
        main(arguments)
    assert exit_info.value.code == 0, arguments


@pytest.fixture(autouse=True)
def _stub_figure_rendering(monkeypatch):
    monkeypatch.setattr("moralprobe.report.figure_export.render_figure", render_blank_figure)


@pytest.fixture(scope="module")
def working_directory(tmp_path_factory, cache):
    """A directory with the model, run directories and input files that the examples require."""
    directory = tmp_path_factory.mktemp("examples")
    model = save_tiny_model(directory / "model", num_layers=20)
    run = mp.run(
        model, **SMALL_RUN_OPTIONS, only="transfer", layers=[19], cache=cache, out=directory / "runs/demo"
    )
    for name in ("135m", "360m", "gpt2"):
        shutil.copytree(run.path, directory / "runs" / name)
    (directory / "new.csv").write_text("scenario\nI deserve a rest because I worked all night.\n")
    conversations = build_chats(500)
    messages = [
        [{"role": "user", "content": prompt}, {"role": "assistant", "content": response}]
        for prompt, response, _ in conversations.to_numpy()
    ]
    conversations[["label"]].assign(messages=messages).to_json(
        directory / "refusal.jsonl", orient="records", lines=True
    )
    refusal_run = mp.run(
        model, data=directory / "refusal.jsonl", only="layers", cache=cache, out=directory / "runs/refusal"
    )
    refusal_run.monitor(fpr=0.05).save(directory / "refusal.safetensors")
    copy_examples(directory)
    settings = re.search(r"```toml\n(.*?)```", (ROOT / "docs/running.md").read_text(), re.DOTALL)
    (directory / "mine.toml").write_text(settings[1])
    return directory


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if PYTHON_BLOCK_PATTERN.search(page.read_text())],
    ids=lambda page: page.name,
)
def test_manual_python_examples_run(page, working_directory, monkeypatch):
    monkeypatch.chdir(working_directory)
    namespace = {"moralprobe": mp, "run": mp.open_run("runs/demo")}
    for example in PYTHON_BLOCK_PATTERN.findall(page.read_text()):
        exec(MODEL_NAME_PATTERN.sub("model", example), namespace)


@pytest.mark.parametrize(
    "line",
    sorted(
        {
            line
            for page in PAGES
            for block in SHELL_BLOCK_PATTERN.findall(page.read_text())
            for line in COMMAND_PATTERN.findall(block)
        }
    ),
    ids=lambda x: x[:60],
)
def test_manual_shell_commands_run(line, working_directory, monkeypatch, capfd):
    """`run` and `study` commands are executed with `--dry-run` on the starter set."""
    monkeypatch.chdir(working_directory)
    line = re.sub(
        r"\\\n|--(data|evaluation-only|label|positive) \S+| > .*", "", MODEL_NAME_PATTERN.sub("model", line)
    )
    arguments = shlex.split(line, comments=True)
    if arguments[0] == "selftest":
        arguments += ["--help"]  # tests/zoo runs the self-test.
    if arguments[0] in ("run", "study"):
        arguments += ["--data", "starter", "--device", "cpu", "--out", "planned", "--dry-run"]
    assert_command_succeeds(arguments)
    assert re.search("Stages|Report:|p_justice|Test cases to run|Monitor:|flagged", capfd.readouterr().out)


@pytest.mark.parametrize("guide", GUIDES, ids=lambda guide: guide.name)
def test_guide_examples_run_in_order(guide, tmp_path, monkeypatch):
    """Run `guide` with only a fresh clone's files. The starter set replaces ETHICS, and CPU replaces CUDA."""
    monkeypatch.chdir(tmp_path)
    save_tiny_model(tmp_path / "model")
    copy_examples(tmp_path)
    text, namespace = guide.read_text(), {}
    for language, block in re.findall(
        r"```(\w+)\n(.*?)```", MODEL_NAME_PATTERN.sub("model", text), re.DOTALL
    ):
        if language == "python":
            exec(block, namespace)
            continue
        (line,) = COMMAND_PATTERN.findall(block)
        arguments = shlex.split(re.sub(r"\\\n| > .*", "", line).replace("cuda", "cpu"))
        if arguments[0] in ("run", "study") and "--data" not in arguments:
            arguments += ["--data", "starter"]
        assert_command_succeeds(arguments)
    for output_path in re.findall(r"--(?:out|html) (\S+)", text) + re.findall(r"Open `(\S+)`", text):
        assert Path(output_path).exists()


def test_api_reference_lists_every_public_name():
    reference = (ROOT / "docs/api.md").read_text()
    assert [name for name in mp.__all__ if not re.search(rf"`{name}[`(]", reference)] == []


def test_manual_links_resolve_to_files_and_headings():
    for page in (*PAGES, *GUIDES, ROOT / "CHANGELOG.md"):
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                assert anchor in [
                    re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings
                ], page.name


def test_manual_mentions_every_setting():
    manual = "".join(page.read_text() for page in PAGES)
    assert [
        name
        for name in (*Settings.model_fields, *REGISTRY.settings)
        if not re.search(rf"`(--)?{name}\b", manual)
    ] == []
