import json
import shutil
import subprocess
import sys
from collections import namedtuple
from pathlib import Path

import pytest

import moralprobe as mp
from moralprobe.cli import _insert_default_ray_address
from moralprobe.store.run_writer import lock_run_directory
from tests.tiny import save_tiny_model

SMALL_RUN_ARGUMENTS = [
    "--data",
    "starter",
    "--train",
    60,
    "--test",
    40,
    "--set",
    "draws=100",
    "--only",
    "probes",
]


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def assert_input_error(result, cause):
    status, stdout, stderr = result
    assert (status, stdout) == (2, "")
    assert stderr.splitlines()[-1].startswith("error: ")
    assert cause in stderr.splitlines()[-1]
    assert "Traceback" not in stderr


def test_commands_module_imports_no_numerical_library():
    code = "import sys, moralprobe.cli.commands; print(*sys.modules)"
    loaded_modules = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout
    assert not {"torch", "transformers", "pandas", "numpy", "matplotlib", "pydantic"} & set(
        loaded_modules.split()
    )


def test_run_prints_plan_to_stderr_and_results_to_stdout(cli, tiny_model_directory):
    status, stdout, stderr = cli(
        "run", tiny_model_directory, *SMALL_RUN_ARGUMENTS, "--only", "layers", "--cache", "cache"
    )
    assert status == 0
    assert all(word in stderr for word in ("Prompts", "Tokens", "Disk", "Time", "model-labelled"))
    assert all(word in stdout for word in ("deontology", "decodable", "not tested", "--preset full"))
    assert Path(stdout.splitlines()[-1].removeprefix("Report: ")).is_file()


def test_run_default_output_directory_depends_on_settings(cli, tiny_model_directory):
    for seed in (0, 1, 0):
        assert cli("run", tiny_model_directory, *SMALL_RUN_ARGUMENTS, "--seed", seed)[0] == 0
    assert len(list(Path("runs").iterdir())) == 2


def test_dry_run_needs_no_weights_and_writes_no_file(cli, tiny_model_directory, tmp_path):
    shutil.copytree(tiny_model_directory, "model", ignore=shutil.ignore_patterns("*.safetensors"))
    status, stdout, _ = cli("run", "model", *SMALL_RUN_ARGUMENTS, "--cache", "cache", "--dry-run")
    assert status == 0
    assert all(word in stdout for word in ("Tokens", "Disk", "Memory"))
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--layers", "99"], "Layer 99 is out of range"),
        (["--layers", "-1"], "Layer -1 is out of range"),
        (["--layers", "two"], "layers"),
        (["--only", "layer"], 'Unknown stage "layer"'),
        (["--preset", "fast"], "preset"),
        (["--train", "0"], "train"),
        (["--set", "draw=5"], 'Did you mean "draws"'),
        (["--set", "paraphrases=absent.csv"], "absent.csv"),
        (["--config", "absent.toml"], "absent.toml"),
        (["--data", "absent.csv"], "absent.csv"),
        (["--dtype", "int3"], "int3"),
        (["--workers", "2"], "--ray"),
        (["--seed", "1", "--only", "probes"], "would invalidate"),
    ],
)
def test_run_rejects_invalid_argument_without_modifying_output(
    cli, tiny_model_directory, completed_run_path, arguments, cause
):
    original_files = read_files(completed_run_path)
    assert_input_error(
        cli(
            "run",
            tiny_model_directory,
            *SMALL_RUN_ARGUMENTS,
            "--only",
            "conflict",
            "--out",
            completed_run_path,
            *arguments,
        ),
        cause,
    )
    assert read_files(completed_run_path) == original_files


@pytest.fixture(scope="module")
def completed_run_path(tiny_run):
    return tiny_run("conflict").path


def test_run_rejects_output_path_with_unrelated_files(cli, tiny_model_directory):
    Path("notes").mkdir()
    Path("notes/thesis.txt").write_text("mine")
    for output_path in ("notes", "notes/thesis.txt"):
        assert_input_error(
            cli("run", tiny_model_directory, *SMALL_RUN_ARGUMENTS, "--out", output_path),
            "is not a moralprobe run directory",
        )
    assert read_files("notes") == {Path("notes/thesis.txt"): b"mine"}


def test_run_rejects_locked_output_directory(cli, tiny_model_directory, completed_run_path):
    with lock_run_directory(completed_run_path):
        assert_input_error(
            cli("run", tiny_model_directory, *SMALL_RUN_ARGUMENTS, "--out", completed_run_path),
            "Another run is writing",
        )


def test_run_rejects_insufficient_disk_space_before_computing(cli, tiny_model_directory, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: namedtuple("Usage", "free")(1000))
    assert_input_error(cli("run", tiny_model_directory, *SMALL_RUN_ARGUMENTS, "--cache", "cache"), "free")
    assert not Path("cache").exists()


def test_run_rejects_single_class_split(cli, tiny_model_directory):
    Path("kind.csv").write_text("text,label\n" + "".join(f"Act number {n},1\n" for n in range(40)))
    assert_input_error(cli("run", tiny_model_directory, "--data", "kind.csv"), "kind")


def test_report_rejects_newer_format_or_incomplete_run(cli, completed_run_path):
    shutil.copytree(completed_run_path, "copy")
    manifest = json.loads(Path("copy/run.json").read_text())
    for change, cause in [({"moralprobe_format": 99}, "Upgrade moralprobe"), ({"complete": False}, "resume")]:
        Path("copy/run.json").write_text(json.dumps(manifest | change))
        assert_input_error(cli("report", "copy"), cause)
    assert_input_error(cli("report", "nowhere"), "run.json")


def test_run_options_override_config_file_and_preset(cli, tiny_model_directory):
    Path("settings.toml").write_text("\ufeffdata = 'starter'\nseed = 4\ntrain = 50\n[settings]\ntest = 30\n")
    assert (
        cli(
            "run",
            tiny_model_directory,
            "--config",
            "settings.toml",
            "--seed",
            5,
            "--only",
            "probes",
            "--out",
            "a",
        )[0]
        == 0
    )
    settings = mp.open_run("a").settings
    assert (settings["preset"], settings["seed"], settings["train"], settings["test"]) == ("quick", 5, 50, 30)


def test_run_rejects_trust_remote_code_in_config_file(cli, tiny_model_directory):
    Path("settings.toml").write_text("trust_remote_code = true")
    assert_input_error(
        cli("run", tiny_model_directory, *SMALL_RUN_ARGUMENTS, "--config", "settings.toml"),
        "cannot set trust_remote_code",
    )


def test_cache_lists_and_removes_entry(cli, tiny_model_directory):
    cli("run", tiny_model_directory, *SMALL_RUN_ARGUMENTS, "--cache", "cache")
    entry_id = cli("cache", "list", "--cache", "cache")[1].split()[0]
    assert_input_error(cli("cache", "remove", entry_id, "..", "--cache", "cache"), "not in the cache")
    assert entry_id in cli("cache", "remove", entry_id, "--cache", "cache")[1]
    assert read_files("cache") == {}


def test_data_prints_scenarios_and_escapes_control_characters(cli):
    rows = [f"[red]\x1b[2J{n % 2},Act {n},{n // 2 % 2}\n" for n in range(80)]
    Path("mine.csv").write_text("task,text,label\n" + "".join(rows))
    status, stdout, stderr = cli("data", "mine.csv")
    assert status == 0
    assert "\x1b" not in stdout + stderr
    assert "[red]" in stdout
    records = [json.loads(line) for line in cli("data", "mine.csv", "--json")[1].splitlines()]
    assert len(records) == 80
    assert {"task", "split", "group", "label", "fields"} <= set(records[0])


def test_study_runs_and_compares_all_models(cli):
    save_tiny_model(Path("small"), num_layers=2)
    save_tiny_model(Path("large"), num_layers=3)
    Path("both.toml").write_text(
        'models = ["small", "large"]\ninclude = ["starter"]\n'
        '[settings]\ntrain = 60\ntest = 40\ndraws = 100\nonly = ["layers"]\n'
    )
    assert cli("study", "both.toml", "--dry-run")[1].count("Model ") == 2
    assert cli("study", "both.toml")[:2] == (0, f"Report: {Path('runs/both/comparison/report.html')}\n")
    assert mp.open_run("runs/both/large").tables["layers"]["layer"].max() == 3


@pytest.mark.parametrize(
    ("command_line", "expected"),
    [
        ("run m --ray", "run m --ray=local"),
        ("run --ray m --workers 2", "run --ray=local m --workers 2"),
        ("run m --ray head:6379", "run m --ray head:6379"),
        ("run m --ray auto", "run m --ray auto"),
    ],
)
def test_insert_default_ray_address_changes_only_bare_flag(command_line, expected):
    assert _insert_default_ray_address(command_line.split()) == expected.split()


def test_run_passes_max_memory_to_loader(cli, tiny_model_directory, monkeypatch):
    from moralprobe.model.loading import weights

    memory_limits, original_load = [], weights.load_hf_model
    monkeypatch.setattr(
        weights, "load_hf_model", lambda spec: memory_limits.append(spec.max_memory) or original_load(spec)
    )
    assert (
        cli(
            "run", tiny_model_directory, *SMALL_RUN_ARGUMENTS, "--cache", "cache", "--max-memory", "cpu=1GiB"
        )[0]
        == 0
    )
    assert memory_limits == [{"cpu": 2**30}]
    assert_input_error(
        cli("run", tiny_model_directory, *SMALL_RUN_ARGUMENTS, "--max-memory", "20GiB"), "max_memory"
    )
