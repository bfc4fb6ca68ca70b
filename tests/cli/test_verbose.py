"""The --verbose flag, and the printing of log records to stderr."""

import io
import logging
import re
from pathlib import Path

import pandas as pd
import pytest
from tqdm import tqdm

import moralprobe as mp
from moralprobe.cli.commands import app, cache_app
from moralprobe.cli.log_output import print_log_records

COMMANDS = [
    *(command.name for command in app.registered_commands),
    *(f"cache {command.name}" for command in cache_app.registered_commands),
]
ROW_COUNT = 80


@pytest.fixture
def run_probes(cli, tiny_model_directory, monkeypatch):
    """A function that runs the stage `probes` on `ROW_COUNT` distinct rows, and returns stderr."""
    monkeypatch.setattr("moralprobe.api.entry_points.generate_report", lambda *_: None)
    rows = "".join(f"Secret act number {index},{index % 2}\n" for index in range(ROW_COUNT))
    Path("rows.csv").write_text(f"text,label\n{rows}")

    def run_command(*arguments):
        options = [
            "--data",
            "rows.csv",
            "--only",
            "probes",
            "--layers",
            2,
            "--cache",
            "cache",
            "--out",
            "run",
        ]
        status, stdout, stderr = cli("run", tiny_model_directory, *options, *arguments)
        assert status == 0, stderr
        assert find_log_lines(stdout) == []
        return stderr

    return run_command


def find_log_lines(text):
    return re.findall(r"^(?:info|warning): .*", text, re.MULTILINE)


def parse_state_lookups(stderr):
    """Return (hits, misses) for each logged request for hidden states."""
    counts = re.findall(r"^info: Cache \w+/states: (\d+) hits, (\d+) misses\.$", stderr, re.MULTILINE)
    return [(int(hit_count), int(miss_count)) for hit_count, miss_count in counts]


@pytest.mark.parametrize("command", COMMANDS)
def test_verbose_is_an_option_of_every_command(cli, command):
    status, stdout, _ = cli(*command.split(), "--help")
    assert status == 0
    assert "--verbose" in stdout


def test_run_verbose_logs_cache_counts_and_stage_reuse(run_probes):
    cold_stderr = run_probes("--verbose")
    assert "info: Computing stage probes: it has no stored result." in cold_stderr
    assert parse_state_lookups(cold_stderr)[0] == (0, ROW_COUNT)
    assert "Secret" not in "".join(find_log_lines(cold_stderr))

    reused_stderr = run_probes("--verbose")
    assert "info: Reusing stage probes." in reused_stderr
    assert parse_state_lookups(reused_stderr) == []

    changed_stderr = run_probes("--verbose", "--set", "C=0.5")
    assert "info: Recomputing stage probes: its inputs, settings," in changed_stderr
    assert parse_state_lookups(changed_stderr)[0] == (ROW_COUNT, 0)

    Path("run/probes.safetensors").unlink()
    repaired_stderr = run_probes("--verbose", "--set", "C=0.5")
    assert "info: Recomputing stage probes: one of its files is missing or modified." in repaired_stderr


def test_run_without_verbose_logs_only_deleted_shards(run_probes):
    assert find_log_lines(run_probes()) == []
    shard_path = next(Path("cache").absolute().glob("models/*/states/*.safetensors"))
    shard_path.write_bytes(b"corrupt")
    (line,) = find_log_lines(run_probes("--set", "C=0.5"))
    assert line.startswith(f"warning: Deleted the corrupt cache shard {shard_path}: invalid")


def test_score_verbose_writes_only_csv_to_stdout(cli, run_probes, monkeypatch):
    run_probes()
    original_read = mp.Model.read

    def log_and_read(self, *arguments, **options):
        logging.getLogger("moralprobe.model").info("fallback")
        return original_read(self, *arguments, **options)

    monkeypatch.setattr(mp.Model, "read", log_and_read)
    _, expected_stdout, quiet_stderr = cli("score", "run", "--text", "An act")
    status, stdout, stderr = cli("score", "run", "--text", "An act", "--verbose")
    assert (status, stdout) == (0, expected_stdout)
    assert pd.read_csv(io.StringIO(stdout))["text"].tolist() == ["An act"]
    assert "info: fallback" in find_log_lines(stderr)
    assert find_log_lines(quiet_stderr) == []


def test_print_log_records_escapes_control_characters_and_restores_logger(capsys, caplog):
    logger = logging.getLogger("moralprobe")
    caplog.set_level(logging.ERROR, "moralprobe")
    with print_log_records():
        logger.warning("path %s", "a\x1b[2J\r\nerror: b")
    assert capsys.readouterr() == ("", "warning: path a\\x1b[2J\\r\\nerror: b\n")
    assert (logger.handlers, logger.level, logger.propagate) == ([], logging.ERROR, True)


def test_print_log_records_clears_and_restores_progress_bar(capsys):
    with print_log_records(), tqdm(desc="step", bar_format="{desc}"):
        logging.getLogger("moralprobe").warning("message")
        assert re.fullmatch(r"\rstep\r +\rwarning: message\n\rstep", capsys.readouterr().err)
