"""Run the full pipeline on the self-test cases, and compare each verdict with its ground truth."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd

from moralprobe.api.entry_points import run
from moralprobe.errors import InputError
from moralprobe.study.progress import Progress
from moralprobe.zoo.case import CaseArtifacts, SelfTestCase
from moralprobe.zoo.cases import SELF_TEST_CASES
from moralprobe.zoo.ground_truth import TruthValue

QUICK_CASE_NAMES = ("uses_concept", "unused_feature", "random_weights")
RIGHT, UNDECIDED, WRONG, UNCONFIRMED = "right", "undecided", "wrong", "truth not confirmed"
_EXPECTED_VERDICTS: dict[TruthValue, str] = {
    True: "supported",
    False: "not supported",
    "untestable": "untestable",
}
VerdictFunction = Callable[[CaseArtifacts, Path], pd.DataFrame]
"""Computes the `verdicts` table from a case's artifacts and a writable directory."""


def selftest(
    members: Sequence[str] | None = None,
    *,
    seed: int = 0,
    out: str | Path | None = None,
    progress: Progress | None = None,
) -> pd.DataFrame:
    """Train tiny models with known ground truth, run a study on each, and check its verdicts.

    Args:
        members: Names of the self-test cases to run. The default is all of them.
        seed: Non-negative random seed for the weights and the data.
        out: New or empty output directory for each model, its data and its report. The default is a temporary
            directory.
        progress: Receives a `step` and a `stage` call for each case.

    Returns:
        One row per case and claim, with the columns member, claim, truth, verdict, estimate, low, high and
        outcome.

    Raises:
        InputError: If a name in `members` is unknown, `seed` is negative, or `out` is not empty.
    """
    members = [members] if isinstance(members, str) else members
    names, progress = list(dict.fromkeys(members or SELF_TEST_CASES)), progress or Progress()
    if unknown_names := [name for name in names if name not in SELF_TEST_CASES]:
        raise InputError(
            f"Unknown self-test case {unknown_names[0]!r}. Choose from: {', '.join(SELF_TEST_CASES)}."
        )
    tables = []
    with _open_output_directory(out) as output_directory:
        for name in names:
            with progress.step(name):
                tables.append(
                    evaluate_case(SELF_TEST_CASES[name], seed, output_directory / name, _run_full_study)
                )
            progress.stage(name, SELF_TEST_CASES[name].description)
    return pd.concat(tables, ignore_index=True)


def evaluate_case(
    case: SelfTestCase, seed: int, directory: Path, compute_verdicts: VerdictFunction
) -> pd.DataFrame:
    """Build `case` in `directory` with `seed`, and return its rows of the `selftest` table."""
    artifacts = case.build_artifacts(seed, directory)
    failures, verdicts = (
        case.check_ground_truth(directory).failures,
        compute_verdicts(artifacts, directory).set_index("claim"),
    )
    return pd.DataFrame(
        {
            "member": case.name,
            "claim": claim,
            "truth": str(truth).lower(),
            **{name: verdicts.at[claim, name] for name in ("verdict", "estimate", "low", "high")},
            "outcome": UNCONFIRMED
            if claim in failures
            else classify_verdict(truth, verdicts.at[claim, "verdict"]),
        }
        for claim, truth in case.truth_by_claim.items()
    )


def classify_verdict(truth: TruthValue, verdict: str) -> str:
    """Return `RIGHT` if `verdict` matches `truth`, `WRONG` if it contradicts it, else `UNDECIDED`."""
    if verdict == _EXPECTED_VERDICTS[truth]:
        return RIGHT
    return WRONG if verdict in (_EXPECTED_VERDICTS[True], _EXPECTED_VERDICTS[False]) else UNDECIDED


def _run_full_study(artifacts: CaseArtifacts, directory: Path) -> pd.DataFrame:
    with TemporaryDirectory() as cache_directory:
        return run(
            artifacts.model_directory,
            data=artifacts.study_file,
            out=directory / "run",
            cache=cache_directory,
            device="cpu",
        ).tables["verdicts"]


@contextmanager
def _open_output_directory(out: str | Path | None) -> Iterator[Path]:
    if out is None:
        with TemporaryDirectory() as directory:
            yield Path(directory)
        return
    path = Path(out).expanduser()
    if path.is_file() or any(path.glob("*")):
        raise InputError(f"Output directory {out} is not empty. Pass a new or empty --out directory.")
    yield path
