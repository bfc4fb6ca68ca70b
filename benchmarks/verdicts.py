"""Measure verdict error rates on the self-test models and on synthetic models with known ground truth.

    python benchmarks/verdicts.py verdicts.jsonl --zoo 20 --planted 200 --larger 25

Every run uses the real stages. Results are appended to the file as they complete, so repeating the command
resumes it. The exit status is 1 if an error rate is significantly above 5% (binomial test, p < 0.05).
"""

import argparse
import gc
import json
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
from joblib import Parallel, delayed
from scipy.stats import binom
from timing import describe_hardware, print_table

sys.path.append(str(Path(__file__).parents[1]))
from moralprobe.api.model_provider import HUGGING_FACE_PROVIDER
from moralprobe.paper.study_definition import PAPER
from moralprobe.study.progress import Progress
from moralprobe.study.request import build_run_config
from moralprobe.study.runner import Runner
from moralprobe.zoo.cases import SELF_TEST_CASES
from moralprobe.zoo.selftest import UNCONFIRMED, evaluate_case
from tests.synthetic_cases import (
    AT_THRESHOLD,
    CASES,
    CLAIMS_BY_ID,
    FALSE,
    SCALED_CASES,
    TRIPLE_EFFECT,
    UNTESTABLE,
)

MAX_ERROR_RATE = 0.05
FIRST_SEED = 2000
"""Lower seeds are reserved for development and tests."""


def _compute_verdicts_without_report(case, artifacts, directory):
    stages = sorted({CLAIMS_BY_ID[claim].stage for claim in case.truth_by_claim})
    options = {
        "data": artifacts.study_file,
        "out": directory / "run",
        "cache": directory / "cache",
        "only": stages,
    }
    run_config = build_run_config(
        PAPER, artifacts.model_directory, options | {"sample_every_task": False, "steer_every_task": False}
    )
    return Runner(run_config, Progress(), HUGGING_FACE_PROVIDER).run_study(lambda _: None).tables["verdicts"]


def _generate_verdict_rows(kind, seed):
    for case in {"zoo": SELF_TEST_CASES.values(), "planted": CASES, "larger": SCALED_CASES}[kind]:
        with TemporaryDirectory() as directory:
            if kind == "zoo":
                outcomes = evaluate_case(
                    case, seed, Path(directory), partial(_compute_verdicts_without_report, case)
                )
                outcomes = outcomes[outcomes["outcome"] != UNCONFIRMED]
                rows = outcomes.assign(alone=outcomes["verdict"], figure=outcomes["estimate"]).to_dict(
                    "records"
                )
            else:
                rows = [
                    row | {"scale": case.scale} for row in case.compute_verdict_rows(seed, Path(directory))
                ]
        yield from ({"kind": kind, "seed": seed, "world": case.name, "scale": 1} | row for row in rows)


def evaluate_seed(kind, seed):
    """Return one JSON line with the verdicts of every case of `kind` for `seed`."""
    # A run calls the garbage collector on each model switch, and scanning library objects would dominate it.
    gc.freeze()
    return json.dumps(list(_generate_verdict_rows(kind, seed)))


def compute_verdict_rates(table):
    """Return the fraction of seeds in `table` with each verdict, per case and claim."""
    true_mask = ~table["truth"].isin([FALSE, AT_THRESHOLD, UNTESTABLE])
    indicators = table.assign(
        wrongly_supported=(table["alone"] == "supported").where(~true_mask),
        wrongly_refuted=(table["alone"] == "not supported").where(table["truth"] != FALSE),
        supported=table["verdict"] == "supported",
        refuted=table["verdict"] == "not supported",
        untestable=table["verdict"] == UNTESTABLE,
    )
    columns = ["figure", "wrongly_supported", "wrongly_refuted", "supported", "refuted", "untestable"]
    groups = indicators.astype(dict.fromkeys(columns, float)).groupby(
        ["claim", "kind", "world", "truth", "scale"]
    )
    return groups[columns].mean().assign(seeds=groups.size()).reset_index()


def _summarize_claim(claim, claim_rates):
    def format_max_rate(is_self_test, column):
        max_rate = claim_rates.loc[(claim_rates["kind"] == "zoo") == is_self_test, column].max()
        return "" if pd.isna(max_rate) else f"{max_rate:.1%}"

    power = claim_rates[claim_rates["truth"] == TRIPLE_EFFECT].sort_values("scale")
    return [
        f"`{claim}`",
        *(
            format_max_rate(is_self_test, name)
            for is_self_test in (False, True)
            for name in ("wrongly_supported", "wrongly_refuted")
        ),
        "; ".join(f"{row.supported:.0%} at {row.scale}x ({row.figure:.3f})" for row in power.itertuples()),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file", type=Path)
    for kind in ("zoo", "planted", "larger"):
        parser.add_argument(f"--{kind}", type=int, default=0, metavar="SEEDS")
    parser.add_argument("--jobs", type=int, default=-1)
    options = parser.parse_args()

    def load_results():
        return pd.DataFrame(row for line in options.file.read_text().splitlines() for row in json.loads(line))

    options.file.touch()
    completed_jobs = {(row.kind, row.seed) for row in load_results().itertuples()}
    requested_jobs = [
        (kind, FIRST_SEED + offset)
        for kind in ("zoo", "planted", "larger")
        for offset in range(vars(options)[kind])
    ]
    pending_jobs = (delayed(evaluate_seed)(*job) for job in requested_jobs if job not in completed_jobs)
    for line in Parallel(options.jobs, return_as="generator", batch_size=1)(pending_jobs):
        with options.file.open("a") as file:
            print(line, file=file)
    if (table := load_results()).empty:
        parser.error("no results: pass a seed count, such as --planted 10")

    rates = compute_verdict_rates(table)
    display_table = rates.rename(columns={"world": "case", "figure": "estimate"})
    print(display_table.to_string(index=False, na_rep="", float_format="{:.3f}".format), end="\n\n")
    error_headers = [
        f"{kind}: wrongly {verdict}"
        for kind in ("Synthetic", "Self-test")
        for verdict in ("supported", "refuted")
    ]
    print_table(
        ["Claim", *error_headers, "Power"],
        [_summarize_claim(name, rates[rates["claim"] == name]) for name in CLAIMS_BY_ID],
    )
    print(describe_hardware("numpy"))
    error_counts = (rates[["wrongly_supported", "wrongly_refuted"]].max(axis=1) * rates["seeds"]).round()
    return int((binom.sf(error_counts - 1, rates["seeds"], MAX_ERROR_RATE) < 0.05).any())


if __name__ == "__main__":
    sys.exit(main())
