import pytest

from moralprobe.cli import main


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """A function that runs the CLI in an empty directory and returns (exit status, stdout, stderr)."""
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main([str(argument) for argument in arguments])
        return exit_info.value.code, *capsys.readouterr()

    return run_command
