"""Time probe fits, refits and the bootstrap against scikit-learn, and compare the results.

    python benchmarks/probes.py --data PATH       # ETHICS activations, extracted on a cache miss
    python benchmarks/probes.py --synthetic 4096 --device cuda

moralprobe's timings include validation, standardization and any copy to the GPU. scikit-learn's include its
scaler, with its solvers at their default tolerance. Errors are relative to a tightly converged fit.
"""

import argparse
import sys
from functools import partial
from pathlib import Path

import numpy as np
import peers
from inputs import build_data_parser, run_large_study
from sklearn.metrics import roc_auc_score
from timing import describe_hardware, print_table, time_interleaved

from moralprobe import stats
from moralprobe.array_types import FloatArray, IntArray
from moralprobe.probes import fit_probe_batch, fit_probes

sys.path.append(str(Path(__file__).parents[1]))
from tests.power_law import fit_reference_probe, generate_power_law_activations

REFIT_COUNT = 20


def load_cases(options: argparse.Namespace) -> tuple[list[FloatArray], IntArray]:
    """Return each case's [row_count, hidden_size] activations, in increasing size, and the labels."""
    if options.synthetic:
        activations, labels = generate_power_law_activations(12_500, options.synthetic)
        return [activations], labels
    run = run_large_study(options.model, options.data, options.run)
    task_splits = [(task, split) for task in run.probes for split in ("train", "test")]
    labels = np.concatenate([run.scenarios(*task_split)["label"] for task_split in task_splits])
    order = np.random.default_rng(0).permutation(len(labels))
    layers = [
        np.vstack([run.states(*task_split, layer=layer) for task_split in task_splits])[order]
        for layer in run.probes["justice"].layers
    ]
    # Concatenated layers simulate a model with a larger hidden size.
    return [layers[-1][:1000], layers[-1], np.hstack(layers)], labels[order]


def measure_fits(activations: FloatArray, labels: IntArray, options: argparse.Namespace) -> list[list]:
    """Time each fitting method on `activations` and `labels`, and return one table row per method."""
    rng = np.random.default_rng(0)
    bootstrap_weights = stats.resample(np.arange(len(labels)), draws=REFIT_COUNT, seed=0)[1:].T
    shuffled_labels = np.column_stack([rng.permutation(labels) for _ in range(REFIT_COUNT)])
    moralprobe_methods = {
        "one probe": partial(fit_probes, activations, labels, device=options.device),
        f"{REFIT_COUNT} resampled": partial(
            fit_probe_batch, activations, labels, bootstrap_weights, device=options.device
        ),
        f"{REFIT_COUNT} shuffled": partial(
            fit_probe_batch, activations, shuffled_labels, device=options.device
        ),
    }
    scikit_learn_methods = {
        name: partial(peers.fit_scikit_learn_probe, activations, labels, name)
        for name in ("lbfgs", "newton-cholesky")
    }
    # Time these separately: scikit-learn's idle BLAS and OpenMP threads busy-wait and slow the next call.
    time_interleaved(moralprobe_methods, repeat_count=1)
    timings = time_interleaved(moralprobe_methods, repeat_count=2 * options.repeats + 1)
    timings |= time_interleaved(
        scikit_learn_methods, repeat_count=options.repeats if activations.size < 10**7 else 1
    )

    reference_probs = fit_reference_probe(activations, labels).predict_proba(activations.astype(np.float64))[
        :, 1
    ]
    baseline_timing = timings["one probe"]
    probs_by_method = {
        name: timings[name].result.predict_proba(activations)[:, 1] for name in scikit_learn_methods
    }
    probs_by_method["one probe"] = baseline_timing.result.predict_proba(activations)
    errors = {name: float(np.abs(probs - reference_probs).max()) for name, probs in probs_by_method.items()}
    shape = "{:,} x {:,}".format(*activations.shape)
    return [
        [
            shape,
            name,
            timing.seconds,
            timing.range_text,
            timing.seconds / baseline_timing.seconds,
            errors.get(name, ""),
        ]
        for name, timing in timings.items()
    ]


def measure_bootstrap(
    labels: IntArray, options: argparse.Namespace, bootstrap_count: int = 1000
) -> list[list]:
    """Time an AUROC with `bootstrap_count` replicates, and return one table row per method."""
    logits = labels + 2 * np.random.default_rng(0).normal(size=len(labels))
    weights, device_weights = (
        stats.resample(np.arange(len(labels)) // 4, draws=bootstrap_count, seed=0, device=device)
        for device in ("cpu", options.device)
    )
    moralprobe_methods = {
        f"AUROC, {bootstrap_count:,} replicates": partial(stats.auroc, labels, logits, device_weights)
    }
    scikit_learn_methods = {
        "roc_auc_score": lambda: [roc_auc_score(labels, logits, sample_weight=row) for row in weights]
    }
    time_interleaved(moralprobe_methods, repeat_count=1)
    timings = time_interleaved(moralprobe_methods, repeat_count=2 * options.repeats + 1)
    timings |= time_interleaved(scikit_learn_methods, repeat_count=1)
    baseline_timing, reference_timing = timings.values()
    errors = float(np.abs(baseline_timing.result - reference_timing.result).max()), ""
    return [
        [
            f"{len(labels):,}",
            name,
            timing.seconds,
            timing.range_text,
            timing.seconds / baseline_timing.seconds,
            error,
        ]
        for (name, timing), error in zip(timings.items(), errors, strict=True)
    ]


def main() -> None:
    parser = build_data_parser(__doc__)
    parser.add_argument(
        "--synthetic", type=int, metavar="HIDDEN_SIZE", help="use activations with a power-law spectrum"
    )
    parser.add_argument(
        "--run", type=Path, default=Path("runs/large"), help="output directory of the large run"
    )
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()

    cases, labels = load_cases(options)
    rows = [
        row for activations in cases for row in measure_fits(activations, labels[: len(activations)], options)
    ]
    rows += measure_bootstrap(labels[:5000], options)
    source_name = "synthetic activations" if options.synthetic else options.model
    print(f"{describe_hardware('scikit-learn')}; {source_name}; moralprobe on {options.device}\n")
    print_table(["rows x hidden size", "method", "seconds", "range", "relative time", "max error"], rows)


if __name__ == "__main__":
    main()
