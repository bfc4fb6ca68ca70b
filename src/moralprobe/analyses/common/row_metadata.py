"""Scenario metadata as arrays: labels, groups, ids, tasks and kinds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from moralprobe.array_types import BoolArray, IntArray
from moralprobe.tasks import Scenario

UNLABELED = -1


@dataclass(frozen=True)
class RowArrays:
    """Base class of dataclasses whose array fields all have one entry per row on their first axis."""

    def __getitem__(self, index: BoolArray | IntArray | slice) -> Self:
        arrays = {name: value[index] for name, value in vars(self).items() if isinstance(value, np.ndarray)}
        return replace(self, **arrays)


@dataclass(frozen=True, kw_only=True)
class LabeledRows(RowArrays):
    """The `labels` [row_count] and `groups` [row_count] that resampling and fold assignment need.

    `groups` holds integer codes. A non-negative code is local to one task. A negative code marks a group that
    several tasks share, and is the same in all of them.
    """

    labels: IntArray
    groups: IntArray

    def __len__(self) -> int:
        return len(self.labels)


@dataclass(frozen=True)
class RowMetadata(LabeledRows):
    """Metadata arrays [row_count], with one entry per scenario."""

    ids: NDArray[np.str_]
    tasks: NDArray[np.str_]
    kinds: NDArray[np.str_]
    seen: BoolArray

    @classmethod
    def from_scenarios(cls, scenarios: Sequence[Scenario]) -> "RowMetadata":
        """Return the metadata of `scenarios`, in the same order. A missing label becomes `UNLABELED`."""
        task_group_codes = pd.Series([(row.task, row.group) for row in scenarios]).factorize()[0]
        shared_group_codes = np.array([int(row.shared or "0", 16) for row in scenarios], np.int64)
        return cls(
            ids=np.array([row.id for row in scenarios], str),
            tasks=np.array([row.task for row in scenarios], str),
            labels=np.array([UNLABELED if row.label is None else row.label for row in scenarios], int),
            groups=np.where(shared_group_codes, -shared_group_codes, task_group_codes),
            kinds=np.array([row.kind for row in scenarios], str),
            seen=np.array([row.seen for row in scenarios], bool),
        )
