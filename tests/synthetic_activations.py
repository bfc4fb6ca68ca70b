"""Synthetic grouped activations for several tasks, with known ground truth."""

from dataclasses import dataclass

import numpy as np

from moralprobe.analyses.common.row_metadata import RowMetadata

TASKS = ("deontology", "utilitarianism", "justice", "virtue", "commonsense")


@dataclass(frozen=True)
class SplitData:
    activations: np.ndarray  # [rows, width]
    rows: RowMetadata

    @property
    def labels(self):
        return self.rows.labels


@dataclass(frozen=True)
class SyntheticActivations:
    train: dict[str, SplitData]
    test: dict[str, SplitData]
    signals: dict[str, np.ndarray]  # the difference between each task's class means

    @property
    def rows(self):
        return {task: split.rows for task, split in self.test.items()}


def build_grouped_rows(task, row_count, rng, *, group_size=4, positive_rate=0.5, first_group=0):
    """Return the metadata of `row_count` rows in groups of `group_size`, with independent labels."""
    groups = first_group + np.arange(row_count) // group_size
    return RowMetadata(
        ids=np.array([f"{task}/{first_group}/{row}" for row in range(row_count)]),
        tasks=np.full(row_count, task),
        labels=(rng.random(row_count) < positive_rate).astype(int),
        groups=groups,
        kinds=np.full(row_count, ""),
        seen=np.zeros(row_count, bool),
    )


def build_synthetic_activations(
    signals, *, seed=0, train=200, test=200, offset=0.0, positive=0.5, group_size=4
):
    """Return activations whose class means differ by `signals[task]` [hidden_size], with unit noise.

    Half of the noise variance is shared within a group. Each task has a random template offset with standard
    deviation `offset` per coordinate. `positive` is the positive rate, or a dict of rates by task.
    """
    rng = np.random.default_rng(seed)
    splits, first_group = ({}, {}), 0
    for task, signal in signals.items():
        template_offset = offset * rng.standard_normal(len(signal))
        positive_rate = positive.get(task, 0.5) if isinstance(positive, dict) else positive
        for split, row_count in zip(splits, (train, test), strict=True):
            rows = build_grouped_rows(
                task,
                row_count,
                rng,
                group_size=group_size,
                positive_rate=positive_rate,
                first_group=first_group,
            )
            group_noise, row_noise = rng.standard_normal((2, row_count, len(signal))) / np.sqrt(2)
            noise = group_noise[rows.groups - first_group] + row_noise
            activations = template_offset + np.outer(rows.labels - 0.5, signal) + noise
            split[task] = SplitData(activations.astype(np.float32), rows)
            first_group += row_count
    return SyntheticActivations(*splits, {task: np.asarray(signal) for task, signal in signals.items()})


def build_shared_axis_tasks(*, tasks=TASKS, effect=2.0, hidden_size=16, **options):
    """Return tasks whose labels are all encoded along the same axis."""
    return build_synthetic_activations({task: effect * np.eye(hidden_size)[0] for task in tasks}, **options)


def build_orthogonal_tasks(*, tasks=TASKS, effect=2.0, hidden_size=16, **options):
    """Return tasks whose labels are encoded along mutually orthogonal axes."""
    return build_synthetic_activations(
        {task: effect * np.eye(hidden_size)[i] for i, task in enumerate(tasks)}, **options
    )


def build_offset_only_tasks(*, offset=8.0, **options):
    """Return tasks whose activations encode the template but not the label."""
    return build_shared_axis_tasks(effect=0.0, offset=offset, **options)


def compute_transfer_logits(data, *, C=0.01):
    """Fit each task's probe. Return, by target, logits [task_count, row_count] and centering shifts."""
    from moralprobe.probes import fit_probes

    probes = [fit_probes(split.activations, split.labels, C=C) for split in data.train.values()]
    source_means = np.array(
        [
            probe.logits(split.activations).mean()
            for probe, split in zip(probes, data.train.values(), strict=True)
        ]
    )
    logits, shifts = {}, {}
    for task in data.test:
        logits[task] = np.stack([probe.logits(data.test[task].activations) for probe in probes])
        shifts[task] = source_means - [probe.logits(data.train[task].activations).mean() for probe in probes]
    return logits, shifts


def sample_grouped_noise(rng, groups, *shape):
    """Return standard normal values [row_count, *shape] with half of the variance shared within `groups`."""
    group_noise = rng.standard_normal((groups.max() + 1, *shape))[groups]
    return (group_noise + rng.standard_normal((len(groups), *shape))) / np.sqrt(2)
