"""Figures and HTML reports, rendered from a run directory without loading a model."""

from moralprobe.report.blocks import Block, Html, Plot, Table, Text
from moralprobe.report.formatting import format_interval, format_intervals, format_number, format_table
