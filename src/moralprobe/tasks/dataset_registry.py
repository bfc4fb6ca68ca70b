"""The interface through which the task loader resolves published datasets. It defines no dataset."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from moralprobe.tasks.spec import TaskSpec
from moralprobe.tasks.task import UnsplitTask

LoadResult = tuple[list[UnsplitTask], Collection[Path]]
"""The loaded tasks, and the paths that were consumed to load them."""


@dataclass(frozen=True, kw_only=True)
class DatasetRegistry:
    """Datasets recognized by name or file layout. The base class is empty; a study subclasses it."""

    names: tuple[str, ...] = ()
    """Dataset names that are accepted instead of a path."""
    specs: Mapping[str, TaskSpec] = field(default_factory=dict)
    """Registered tasks, which sort first. A table with the same name and columns uses their templates."""
    optional_tasks: tuple[str, ...] = ()
    """Task names that `clear_cases` may reference even if the study does not include them."""

    def load_by_name(self, name: str, seed: int) -> list[UnsplitTask]:
        """Load the tasks of the dataset `name`, which must be in `names`."""
        raise KeyError(name)

    def load_from_path(self, path: Path, seed: int) -> LoadResult:
        """Load the registered tasks in the file or directory `path`."""
        return [], ()

    def load_from_files(self, paths: Sequence[Path], seed: int) -> LoadResult:
        """Load the registered tasks whose rows may span several of the files in `paths`."""
        return [], ()
