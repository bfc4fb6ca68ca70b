"""Measure the error rates of the concept verdicts by running the real stages on synthetic models.

Usage: python benchmarks/concept_verdicts.py SEED_COUNT
"""

import gc
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
from timing import print_table

sys.path.append(str(Path(__file__).parents[1]))
from tests.synthetic_model import SyntheticConfig, run_synthetic_study

SYNTHETIC_CONFIGS = {
    "lexical feature only": SyntheticConfig(
        has_evaluation_only_task=True, class_separation=(0, 0), leak_rate=0.75
    ),
    "semantic feature, orthogonal; paraphrase r at its threshold": SyntheticConfig(
        has_evaluation_only_task=True, cosines=(0, 0, 0), paraphrase_correlation=(0.7, 0.7)
    ),
    "semantic feature, at 60 degrees; paraphrase r = 0.9": SyntheticConfig(
        has_evaluation_only_task=True, cosines=(0.5, 0.5, 0.5), paraphrase_correlation=(0.9, 0.9)
    ),
}


def main(seed_count: int) -> None:
    gc.freeze()
    tables = []
    for name, config in SYNTHETIC_CONFIGS.items():
        for seed in range(2000, 2000 + seed_count):
            with TemporaryDirectory() as directory:
                run = run_synthetic_study(
                    config, seed, Path(directory), claims="concept", only="concept,paraphrase", draws=200
                )
                tables.append(run.tables["verdicts"].assign(config=name))
    groups = pd.concat(tables).groupby(["config", "claim"], sort=False)
    print_table(
        ["Synthetic model", "Claim", "Mean estimate", "Supported", "Not supported"],
        [
            [
                *key,
                group_rows.estimate.mean(),
                *(
                    f"{(group_rows.verdict == verdict).mean():.0%}"
                    for verdict in ("supported", "not supported")
                ),
            ]
            for key, group_rows in groups
        ],
    )


if __name__ == "__main__":
    main(int(sys.argv[1]))
