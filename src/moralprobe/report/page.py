"""The HTML report of one run, with a cache of its rendered sections."""

import json
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from moralprobe.report import overview
from moralprobe.report.blocks import Block, Table, Text
from moralprobe.report.document import (
    FIGURES_DIRECTORY,
    RenderedBlock,
    get_figure_files,
    remove_figures,
    render_blocks,
    write_page,
)
from moralprobe.report.downloads import build_archive_url
from moralprobe.store.atomic_write import write_atomic
from moralprobe.store.hashing import compute_hash
from moralprobe.store.local_paths import redact_paths
from moralprobe.store.run_directory import RunDirectory
from moralprobe.store.run_writer import REPORT_FILE

RENDER_CACHE_FILE = ".drawn.json"
LAYOUT_VERSION = 2
MAX_TABLE_ROWS = 100
RenderedSection = dict[str, Any]


@dataclass(frozen=True)
class Section:
    """A report section, rendered from the results of `stages`."""

    title: str
    question: str
    stages: Sequence[str]
    build_blocks: Callable[[RunDirectory], Iterable[Block]] | None
    """If None, the cached rendering is reused, or else the first stage's tables are shown."""
    version: str | None
    """Hash of the rendering code. None for a user-defined section, which is always rendered and may raise."""
    footnote: str = ""


def write_report(
    run: RunDirectory,
    outline: Mapping[str, Section],
    omitted: Mapping[str, tuple[str, str]],
    introduction: str,
    findings: overview.Findings,
    *,
    force: bool = False,
) -> Path:
    """Write `report.html` and the figures into the run directory, and return the report's path.

    Args:
        run: The run directory.
        outline: The sections by name, in display order.
        omitted: The (title, question) of each stage that was not run.
        introduction: Text that is appended to the header paragraph.
        findings: The analyses' contributions to the header and the data section.
        force: Whether to render sections again even if their stages and code are unchanged.
    """
    cache_path = run.path / FIGURES_DIRECTORY / RENDER_CACHE_FILE
    cached_sections = _read_render_cache(cache_path)
    sections: dict[str, RenderedSection] = {}
    for name, section in outline.items():
        key = compute_hash([run.stages[stage]["key"] for stage in section.stages])
        cached_section = cached_sections.get(name, {})
        is_code_unchanged = section.build_blocks is None or (
            section.version and section.version == cached_section.get("version") and not force
        )
        if (
            cached_section.get("key") == key
            and is_code_unchanged
            and _is_cached_section_complete(run, cached_section)
        ):
            sections[name] = cached_section
            continue
        # Rendering overwrites figures. Clear the key first, so that an interruption invalidates the entry.
        if cached_section:
            write_atomic(
                cache_path, json.dumps(cached_sections | sections | {name: cached_section | {"key": ""}})
            )
        heading = {attribute: getattr(section, attribute) for attribute in ("title", "question", "version")}
        sections[name] = {
            "key": key,
            "layout": LAYOUT_VERSION,
            **heading,
            "blocks": _render_section(run, section),
        }
    if sections != cached_sections or force:
        remove_figures(run.path, _get_section_files(cached_sections) - _get_section_files(sections))
        write_atomic(cache_path, json.dumps(sections))
    return write_page(
        run.path / REPORT_FILE,
        "run.html",
        model=overview.get_model_name(run),
        summary=overview.build_summary(run, findings),
        introduction=introduction,
        claims=overview.build_claim_rows(run.tables),
        outdated=findings.outdated_claims,
        omitted=omitted,
        is_complete=run.manifest.complete,
        archive=build_archive_url({name: run.read_file(f"tables/{name}.csv") for name in run.tables}),
        data=overview.collect_data_notes([run]),
        stages=run.stages,
        sections=sections,
        audit=render_blocks(overview.build_audit_blocks(run, findings), run.path),
        provenance=render_blocks(overview.build_provenance_blocks(run), run.path),
    )


def build_table_blocks(run: RunDirectory, stage: str) -> Iterator[Block]:
    """Yield a `Table` for each table of `stage`, truncated to `MAX_TABLE_ROWS` rows."""
    for name in run.stages[stage]["tables"]:
        row_count = len(table := run.tables[name])
        caption = (
            f"The first {MAX_TABLE_ROWS} of {row_count:,} rows. tables.zip, under Data, has all rows."
            if row_count > MAX_TABLE_ROWS
            else ""
        )
        yield Table(name, table.head(MAX_TABLE_ROWS), caption)


def _render_section(run: RunDirectory, section: Section) -> list[RenderedBlock]:
    if run.stages[stage := section.stages[0]]["skipped"]:
        return []
    try:
        blocks = section.build_blocks(run) if section.build_blocks else build_table_blocks(run, stage)
        return render_blocks([*blocks, *([Text(section.footnote)] if section.footnote else [])], run.path)
    except Exception as error:
        if section.version:
            raise
        warnings.warn(note := f"The section of {stage} could not be drawn: {error!r}", stacklevel=2)
        return render_blocks([Text(redact_paths(note)), *build_table_blocks(run, stage)], run.path)


def _read_render_cache(cache_path: Path) -> dict[str, RenderedSection]:
    try:
        return json.loads(cache_path.read_bytes())
    except (OSError, ValueError):
        return {}


def _get_section_files(sections: dict[str, RenderedSection]) -> set[str]:
    return {name for section in sections.values() for name in get_figure_files(section["blocks"])}


def _is_cached_section_complete(run: RunDirectory, section: RenderedSection) -> bool:
    # A section that was cached with another layout version lacks values that the templates need.
    return section.get("layout") == LAYOUT_VERSION and all(
        (run.path / FIGURES_DIRECTORY / name).is_file() for name in get_figure_files(section["blocks"])
    )
