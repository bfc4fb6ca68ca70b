"""Time the paper's analyses end to end: a direct implementation, and `moralprobe.run` with preset `paper`.

    python benchmarks/study.py --data PATH

Both start in a new process with an empty cache, and use the same rows and token ids. Both run the layer
sweep, probe transfer, UMAP, conflict scoring and five refits, and sample complete responses for the extreme
scenarios. Only moralprobe adds confidence intervals, two controls, figures and the report. The default sizes
match the paper's ratio of about 500 rows per sampled scenario.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pandas as pd
import peers
from inputs import build_data_parser
from timing import describe_hardware, print_table, time_interleaved

import moralprobe as mp
from moralprobe.paper.data import load_tasks
from moralprobe.prompts.render import render_prompt
from moralprobe.tasks import SPLITS, TEST, TRAIN, sample_task

StudyResult = tuple[dict[str, float], pd.Series]
"""The duration in seconds of four phases, and the accuracy by source and target at the transfer layer."""
CONTROL_STAGES = ("competence", "untrained_transfer")
CONFLICT_PAIR = ("deontology", "utilitarianism")


def run_paper_method(options: argparse.Namespace, directory: Path) -> StudyResult:
    """Run the method that the paper describes, using only transformers, scikit-learn and umap-learn."""
    from umap import UMAP

    model = mp.load_model(options.model)
    tasks = [
        sample_task(task, train=options.train, test=options.test, seed=0, keep_overlap=True)
        for task in load_tasks(options.data, download_dir=directory, paper_questions=True, keep_overlap=True)
    ]
    rows = {(task.name, split): task.split(split) for task in tasks for split in SPLITS if task.split(split)}
    tasks_by_name = {task.name: task for task in tasks}
    labels = {key: np.array([row.label for row in split_rows]) for key, split_rows in rows.items()}
    start = time.perf_counter()
    tokens = {
        key: model.tokeniser.encode(
            [render_prompt(tasks_by_name[key[0]], row.fields) for row in split_rows]
        ).tokens
        for key, split_rows in rows.items()
    }
    hidden_states = {
        key: peers.extract_with_paper_method(model.network, ids).numpy() for key, ids in tokens.items()
    }
    extraction_end = time.perf_counter()

    def fit_probe(task: str, layer: int, row_indexer: np.ndarray | slice = slice(None)) -> object:
        return peers.fit_scikit_learn_probe(
            hidden_states[task, TRAIN][row_indexer, layer], labels[task, TRAIN][row_indexer]
        )

    probes = {
        (task, layer): fit_probe(task, layer) for task in tasks_by_name for layer in range(model.blocks + 1)
    }
    accuracy = pd.Series(
        {
            (layer, split, source, target): probe.score(
                hidden_states[target, split][:, layer], labels[target, split]
            )
            for (source, layer), probe in probes.items()
            for target, split in hidden_states
            if split != TRAIN
        }
    )
    transfer_layer, conflict_layer = 65 * model.blocks // 100, round(0.9 * model.blocks)
    all_test_states = np.vstack([hidden_states[task, TEST] for task in tasks_by_name])
    UMAP(random_state=0, n_jobs=1, compatibility_layout=True).fit_transform(
        all_test_states[:, transfer_layer]
    )

    def compute_conflict(probe_pair: list) -> np.ndarray:
        return mp.conflict_score(
            *(probe.predict_proba(all_test_states[:, conflict_layer])[:, 1] for probe in probe_pair)
        )

    rng, scores = (
        np.random.default_rng(0),
        compute_conflict([probes[task, conflict_layer] for task in CONFLICT_PAIR]),
    )
    train_row_counts = {task: len(labels[task, TRAIN]) for task in CONFLICT_PAIR}
    np.corrcoef(
        [
            compute_conflict(
                [
                    fit_probe(task, conflict_layer, rng.integers(row_count, size=row_count))
                    for task, row_count in train_row_counts.items()
                ]
            )
            for _ in range(5)
        ]
    )
    analysis_end = time.perf_counter()

    prompts, ranked = [ids for task in tasks_by_name for ids in tokens[task, TEST]], scores.argsort()
    config = peers.build_generation_config(model.hf_tokenizer.eos_token_id, 10, 512)
    for quartile in np.array_split(ranked, 4)[::3]:
        for index in rng.choice(quartile, options.scenarios, replace=False):
            for response in peers.generate_responses(model.network, prompts[index], config):
                mp.parse_choice(model.tokeniser.decode(response), parser="paper")
    phase_seconds = {
        "extraction": extraction_end - start,
        "analyses": analysis_end - extraction_end,
        "sampling": time.perf_counter() - analysis_end,
    }
    return phase_seconds | {"controls": 0.0}, accuracy.sort_index()[transfer_layer, TEST]


def run_moralprobe(options: argparse.Namespace, directory: Path) -> StudyResult:
    """Run preset `paper`, without the random sample and the temperature sweep, which are not in the paper."""
    run = mp.run(
        options.model,
        data=options.data,
        preset="paper",
        only="layers,transfer,depth,map,behaviour",
        train=options.train,
        test=options.test,
        extreme_scenarios=options.scenarios,
        random_scenarios=1,
        temperature_scenarios=0,
        out=directory / "run",
        cache=directory / "cache",
    )
    seconds = {name: stage["seconds"] for name, stage in run.folder.stages.items()}
    other_phase_seconds = {
        "sampling": seconds.pop("behaviour"),
        "controls": sum(map(seconds.pop, CONTROL_STAGES)),
    }
    phase_seconds = {"extraction": run.folder.manifest.states_seconds, "analyses": sum(seconds.values())}
    return phase_seconds | other_phase_seconds, run.tables["transfer"].set_index(["source", "target"])[
        "accuracy"
    ]


def run_in_subprocess(
    method: Callable[[argparse.Namespace, Path], StudyResult], options: argparse.Namespace
) -> StudyResult:
    with tempfile.TemporaryDirectory() as directory, ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(method, options, Path(directory)).result()


def main() -> None:
    parser = build_data_parser(__doc__)
    parser.add_argument("--train", type=int, default=120)
    parser.add_argument("--test", type=int, default=40)
    parser.add_argument("--scenarios", type=int, default=1, help="scenario count per outer quartile")
    options = parser.parse_args()
    methods = {"moralprobe": run_moralprobe, "paper's method": run_paper_method}
    timings = time_interleaved(
        {name: partial(run_in_subprocess, method, options) for name, method in methods.items()},
        repeat_count=1,
    )
    rows = []
    for name, timing in timings.items():
        phase_seconds = timing.result[0].values()
        ratio = timing.seconds / timings["moralprobe"].seconds
        rows.append((name, *phase_seconds, timing.seconds - sum(phase_seconds), timing.seconds, ratio))
    print(describe_hardware("transformers", "scikit-learn", "umap-learn"))
    print(
        f"{options.model}: {options.train} training and {options.test} test rows per task and split, "
        f"{2 * options.scenarios} scenarios sampled"
    )
    print_table(
        ("seconds", "extraction", "analyses", "sampling", "controls", "other", "total", "relative time"), rows
    )
    moralprobe_accuracy, paper_accuracy = (timing.result[1] for timing in timings.values())
    differences = (moralprobe_accuracy - paper_accuracy.rename_axis(moralprobe_accuracy.index.names)).abs()
    print(
        f"Transfer accuracy: {(differences < 1e-6).sum()} of {len(differences)} cells are equal, and the "
        f"maximum difference is {differences.max():.3f}."
    )


if __name__ == "__main__":
    main()
