"""Generate a stratified train/test split for tasks without a predefined one."""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from moralprobe.tasks.grouping import compute_jaccard_similarity, extract_prefix_words
from moralprobe.tasks.hashing import compute_hash
from moralprobe.tasks.task import Scenario

TEST_FRACTION = 0.3
MAX_TEST_FRACTION = 0.5
"""Upper bound on the test fraction when it grows to include the test rows of another task."""
_RARE_CLASS_FRACTION, _MIN_RARE_CLASS_BLOCKS = 0.25, 10


@dataclass(eq=False)
class _Block:
    """Units that are assigned to the same split."""

    units: list[int]
    stratum_counts: Counter[Hashable]
    """Row count per (task, label) and per (task, kind)."""
    shuffle_key: str
    prefers_test: bool
    is_test: bool | None


def select_test_units(
    rows: Sequence[Scenario],
    units: Sequence[int],
    *,
    train_units: Collection[int],
    preferred_test_units: Collection[int],
    seed: int,
) -> set[int]:
    """Return the units to assign to the test split. `units[i]` is the indivisible unit of `rows[i]`.

    `train_units` stay in the training split, and `preferred_test_units` are selected first. This is iterative
    stratification: the stratum (a class or kind of any task) with the fewest blocks is assigned first.
    """
    rows_by_unit = defaultdict(list)
    for row, unit in zip(rows, units, strict=True):
        rows_by_unit[unit].append(row)

    def build_block(run: list[int]) -> _Block:
        block_rows = [row for unit in run for row in rows_by_unit[unit]]
        stratum_counts = Counter(stratum for row in block_rows for stratum in _get_strata(row))
        shuffle_key = compute_hash("split", str(seed), block_rows[0].id)
        return _Block(
            run,
            stratum_counts,
            shuffle_key,
            run[0] in preferred_test_units,
            False if run[0] in train_units else None,
        )

    constrained_units = {*train_units, *preferred_test_units}
    runs = list(
        _find_contiguous_runs(
            {unit: unit_rows for unit, unit_rows in rows_by_unit.items() if unit not in constrained_units}
        )
    )
    rare_units = _find_rare_class_units(rows_by_unit, runs)
    runs = [
        remaining_units
        for run in runs
        if (remaining_units := [unit for unit in run if unit not in rare_units])
    ]
    blocks = [
        build_block(run) for run in (*runs, *([unit] for unit in sorted(constrained_units | rare_units)))
    ]

    blocks_by_stratum = defaultdict(list)
    for block in sorted(blocks, key=lambda block: (not block.prefers_test, block.shuffle_key)):
        for stratum in block.stratum_counts:
            blocks_by_stratum[stratum].append(block)
    for stratum, stratum_blocks in sorted(blocks_by_stratum.items(), key=lambda entry: len(entry[1])):
        if len(stratum_blocks) > 1:
            _assign_stratum_blocks(stratum_blocks, stratum)
    return {unit for block in blocks if block.is_test for unit in block.units}


def _get_strata(row: Scenario) -> tuple[Hashable, Hashable]:
    return (row.task, row.label), (row.task, row.kind)


def _assign_stratum_blocks(blocks: list[_Block], stratum: Hashable) -> None:
    """Set `is_test` on the unassigned `blocks` so that both splits contain rows of `stratum`."""
    row_count = sum(block.stratum_counts[stratum] for block in blocks)
    test_row_count = sum(block.stratum_counts[stratum] for block in blocks if block.is_test)
    unassigned = [block for block in blocks if block.is_test is None]
    if all(block.is_test is not False for block in blocks) and unassigned:
        # Reserve one block for training: the one with a majority of the stratum's rows, or else the last.
        majority_blocks = (block for block in unassigned if 2 * block.stratum_counts[stratum] > row_count)
        train_block = next(majority_blocks, unassigned[-1])
        train_block.is_test = False
        unassigned.remove(train_block)
    for block in unassigned:
        size, test_fraction = (
            block.stratum_counts[stratum],
            MAX_TEST_FRACTION if block.prefers_test else TEST_FRACTION,
        )
        block.is_test = not test_row_count or test_row_count + size / 2 <= test_fraction * row_count
        test_row_count += size * block.is_test


def _find_rare_class_units(rows_by_unit: dict[int, list[Scenario]], runs: list[list[int]]) -> set[int]:
    """Return the units of classes that occur in too few `runs` to stratify, as in a label-sorted file."""
    units_by_class, runs_by_class, units_by_task = defaultdict(set), defaultdict(set), defaultdict(set)
    for run_index, run in enumerate(runs):
        for unit in run:
            for row in rows_by_unit[unit]:
                units_by_class[row.task, row.label].add(unit)
                runs_by_class[row.task, row.label].add(run_index)
                units_by_task[row.task].add(unit)
    return {
        unit
        for class_key, class_units in units_by_class.items()
        if len(runs_by_class[class_key])
        < (
            _MIN_RARE_CLASS_BLOCKS
            if len(class_units) < _RARE_CLASS_FRACTION * len(units_by_task[class_key[0]])
            else 2
        )
        for unit in class_units
    }


def _find_contiguous_runs(rows_by_unit: dict[int, list[Scenario]]) -> Iterator[list[int]]:
    """Yield runs of adjacent units per (task, kind), so that ungrouped contrast pairs share a split."""
    units_by_stratum = defaultdict(list)
    for unit, rows in rows_by_unit.items():
        units_by_stratum[rows[0].task, rows[0].kind].append(unit)
    for units in units_by_stratum.values():
        yield from _split_into_runs(
            units, [extract_prefix_words(rows_by_unit[unit][0].fields.values()) for unit in units]
        )


def _split_into_runs(units: list[int], word_sets: list[frozenset[str]]) -> Iterable[list[int]]:
    """Split `units` into runs, placing each boundary where adjacent `word_sets` are least similar."""
    min_run_length, search_width = max(1, min(16, len(units) // 40)), max(1, min(16, len(units) // 20))

    def compute_boundary_similarity(boundary: int) -> float:
        return (
            compute_jaccard_similarity(word_sets[boundary - 1], word_sets[boundary])
            if boundary < len(units)
            else 0.0
        )

    start = 0
    while start < len(units):
        end = min(
            range(start + min_run_length, start + min_run_length + search_width + 1),
            key=compute_boundary_similarity,
        )
        yield units[start:end]
        start = end
