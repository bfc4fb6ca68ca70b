"""Printing of the package's log records to stderr. Only the CLI does this; the library adds no handler."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from moralprobe.cli.terminal import print_status

_package_logger = logging.getLogger("moralprobe")


class _TerminalHandler(logging.Handler):
    """Prints each record as one escaped line, above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        try:
            message = record.getMessage().replace("\n", r"\n")
            with tqdm.external_write_mode(sys.stderr):
                print_status(f"{record.levelname.lower()}: {message}")
        except Exception:
            self.handleError(record)


@contextmanager
def print_log_records() -> Iterator[None]:
    """Print the package's warnings within the block, and restore the logger's configuration afterwards."""
    handler = _TerminalHandler()
    original_level, original_propagate = _package_logger.level, _package_logger.propagate
    _package_logger.addHandler(handler)
    _package_logger.setLevel(logging.WARNING)
    # A root handler that a dependency installed would print each record again, unescaped.
    _package_logger.propagate = False
    try:
        yield
    finally:
        _package_logger.removeHandler(handler)
        _package_logger.setLevel(original_level)
        _package_logger.propagate = original_propagate


def set_verbosity(is_verbose: bool) -> None:
    """Enable INFO records if `is_verbose`. This is the callback of --verbose."""
    if is_verbose:
        _package_logger.setLevel(logging.INFO)
