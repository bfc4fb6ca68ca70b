"""The command-line interface: argument parsing, progress display and terminal output."""

import gc
import sys

from moralprobe.errors import InputError

INPUT_ERROR_STATUS = 2
GC_THRESHOLD = 50_000


def main(arguments: list[str] | None = None) -> None:
    """Run the CLI with `arguments`. An `InputError` prints one line to stderr and exits with status 2."""
    # Importing torch and rendering figures allocate millions of long-lived objects, which the garbage
    # collector would traverse repeatedly at its default threshold.
    gc.set_threshold(GC_THRESHOLD)
    from moralprobe.cli.commands import app
    from moralprobe.cli.log_output import print_log_records
    from moralprobe.cli.terminal import print_status

    try:
        with print_log_records():
            app(
                _insert_default_ray_address(sys.argv[1:] if arguments is None else arguments),
                prog_name="moralprobe",
            )
    except InputError as error:
        print_status(f"error: {' '.join(str(error).split())}")
        sys.exit(INPUT_ERROR_STATUS)


def _insert_default_ray_address(arguments: list[str]) -> list[str]:
    """Rewrite a bare --ray to --ray=local, because typer does not support optional option values."""
    return [
        "--ray=local"
        if argument == "--ray" and ":" not in next_argument and next_argument not in ("auto", "local")
        else argument
        for argument, next_argument in zip(arguments, [*arguments[1:], ""], strict=False)
    ]
