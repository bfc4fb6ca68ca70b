"""The manual's Slurm script, run with a Ray head and a second node on loopback."""

import json
import os
import re
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.conftest import SMALL_RUN_OPTIONS
from tests.study.assertions import assert_same_results
from tests.study.test_ray_executor import SAMPLE_SIZES

ROOT = Path(__file__).parents[2]
STAGES = ("layers", "behaviour")
TIMEOUT_SECONDS = 600
MOCK_COMMANDS = """
hostname() { echo 127.0.0.1; }
python() { "$TEST_PYTHON" "$@"; }
srun() { while [[ $1 == --* ]]; do shift; done; "$@"; }
ray() { exec "$TEST_PYTHON" -u -m tests.study.ray_node "$@"; }
moralprobe() { "$TEST_PYTHON" -m tests.study.ray_driver "$@"; }
node_count=0
sleep() {
  node_count=$((node_count + 1))
  until (($(grep -c "Ray runtime started" job.log) >= node_count)); do kill -0 $!; command sleep 0.2; done
}
"""
RAY_SETTINGS = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Listen on loopback only.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_health_check_period_ms": "300",  # Detect the killed node sooner; the timeout is unchanged.
}


def kill_session(session_id):
    for process in psutil.process_iter():
        with suppress(psutil.NoSuchProcess, ProcessLookupError):
            if os.getsid(process.pid) == session_id:
                process.kill()


@pytest.fixture(scope="module")
def job_directory(tiny_model_directory):
    """The working directory of the finished script. Its path is short enough for Ray's Unix sockets."""
    script = re.search(r"```sh\n(#!/bin/bash\n#SBATCH.*?)```", (ROOT / "docs/scale.md").read_text(), re.S)[1]
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as name:
        directory = Path(name)
        script = script.replace("6379", str(port)).replace("/shared/", f"{name}/shared/")
        options = {
            **SMALL_RUN_OPTIONS,
            **SAMPLE_SIZES,
            "model": str(tiny_model_directory),
            "only": STAGES,
            "device": "cpu",
        }
        (directory / "options.json").write_text(json.dumps(options))
        (directory / "job.sh").write_text(MOCK_COMMANDS + script)
        environment = {key: value for key, value in os.environ.items() if not key.startswith("RAY_")}
        python_path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        environment |= RAY_SETTINGS | {"HOME": name, "RAY_TMPDIR": name}
        environment |= {"TEST_PYTHON": sys.executable, "PYTHONPATH": python_path}
        with (directory / "job.log").open("a") as log:
            job = subprocess.Popen(
                ["bash", "job.sh"], cwd=name, env=environment, stdout=log, stderr=log, start_new_session=True
            )
        try:
            with suppress(subprocess.TimeoutExpired):
                job.wait(TIMEOUT_SECONDS)
            assert job.returncode == 0, (directory / "job.log").read_text()
        finally:
            kill_session(job.pid)
            job.wait()
        yield directory


@pytest.fixture
def observations(job_directory):
    return json.loads((job_directory / "observed.json").read_text())


@pytest.mark.parametrize("run_name", ["intact", "killed"])
def test_slurm_script_tables_match_local_run(job_directory, observations, tiny_run, run_name):
    for node in ("head", "second"):
        assert sum(line.startswith("ray::_Actor") for line in observations[run_name]["commands"][node]) == 1
    assert set(observations[run_name]["ips"]) <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    assert_same_results(tiny_run(*STAGES, device="cpu", **SAMPLE_SIZES).path, job_directory / run_name, 1e-4)


def test_slurm_script_keeps_the_token_private(job_directory, observations):
    token = observations["token"]
    assert (len(token), observations["token_mode"]) == (64, 0o600)
    assert token not in json.dumps(observations["intact"]["commands"])
    files = [path for path in job_directory.rglob("*") if path.is_file()]
    assert any(path.name == "raylet.out" for path in files)
    assert [path.name for path in files if token.encode() in path.read_bytes()] == ["observed.json"]


@pytest.mark.parametrize("case", ["unset", "missing file", "other token"])
def test_ray_connection_error_names_the_token(observations, case):
    assert "Set RAY_AUTH_TOKEN_PATH" in observations["errors"][case]
    assert "Check the address" not in observations["errors"][case]
