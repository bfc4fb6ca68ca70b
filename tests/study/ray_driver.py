"""Replaces the last command of the manual's Slurm script. Writes its runs and observations to the cwd."""

import json
import os
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from ray._raylet import AuthenticationTokenLoader

import moralprobe as mp
from moralprobe.study.progress import Progress


def list_process_tree(argument_prefix):
    """Return the processes of the node that the script started with this `ray start` argument."""
    for process in psutil.Process().parent().children():
        if any(argument.startswith(argument_prefix) for argument in process.cmdline()):
            return [process, *process.children(recursive=True)]
    raise AssertionError(f"no node was started with {argument_prefix}")


class ClusterObserver(Progress):
    """Records the cluster's processes when the first job ends, then kills the second node if `kill_node`."""

    def __init__(self, *, kill_node):
        super().__init__()
        self.kill_node, self.command_lines, self.listening_ips = kill_node, {}, set()

    @contextmanager
    def step(self, title, total=None):
        yield self.record_cluster_state

    def record_cluster_state(self, _count):
        if self.command_lines:
            return
        nodes = {"head": list_process_tree("--head"), "second": list_process_tree("--address")}
        for name, processes in nodes.items():
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    self.command_lines.setdefault(name, []).append(" ".join(process.cmdline()))
                    sockets = process.net_connections()
                    self.listening_ips |= {
                        connection.laddr.ip for connection in sockets if connection.status == "LISTEN"
                    }
        if self.kill_node:
            for process in nodes["second"]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()


def main():
    address, cache = (sys.argv[sys.argv.index(flag) + 1] for flag in ("--ray", "--cache"))
    options = json.loads(Path("options.json").read_text()) | {"ray": address, "workers": 2}
    token_path = Path(os.environ["RAY_AUTH_TOKEN_PATH"])
    observed = {"token": token_path.read_text(), "token_mode": token_path.stat().st_mode & 0o777}

    observed["errors"] = {}
    Path("other-token").write_text("0" * 64)
    for case, path in {"unset": None, "missing file": "absent-token", "other token": "other-token"}.items():
        os.environ.pop("RAY_AUTH_TOKEN_PATH", None)
        if path:
            os.environ["RAY_AUTH_TOKEN_PATH"] = path
        AuthenticationTokenLoader.instance().reset_cache()
        try:
            mp.run(**options, cache=f"{cache}/rejected", out="rejected", progress=Progress())
        except mp.InputError as error:
            observed["errors"][case] = str(error)
    os.environ["RAY_AUTH_TOKEN_PATH"] = str(token_path)
    AuthenticationTokenLoader.instance().reset_cache()

    for name in ("intact", "killed"):
        observer = ClusterObserver(kill_node=name == "killed")
        mp.run(**options, cache=f"{cache}/{name}", out=name, progress=observer)
        observed[name] = {"commands": observer.command_lines, "ips": sorted(observer.listening_ips)}
    Path("observed.json").write_text(json.dumps(observed))


if __name__ == "__main__":
    main()
