"""Entry point for `python -m moralprobe`."""

from moralprobe.cli import main

main()
