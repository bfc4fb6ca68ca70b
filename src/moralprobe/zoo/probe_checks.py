"""Ground-truth checks of what linear probes and surface-feature baselines decode from a self-test model."""

from itertools import permutations, starmap
from statistics import fmean

import numpy as np
from scipy.stats import pearsonr
from sklearn.covariance import LedoitWolf
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from moralprobe.array_types import FloatArray, IntArray
from moralprobe.zoo.modeling import CONFLICT_LAYER, NUM_LAYERS, SCENARIO, TRANSFER_LAYER
from moralprobe.zoo.reference_model import TaskSample, TaskSamples, fit_probe, stack_hidden_states

MetricValues = dict[str, float]


def _get_random_init_samples(task_samples: TaskSamples) -> TaskSamples:
    return tuple(task.random_init_sample for task in task_samples)


def _compute_probe_auroc(source: TaskSample, target: TaskSample, layer: int = TRANSFER_LAYER) -> float:
    scores = source.probes[layer].decision_function(target.test_output.pool_hidden_states(layer))
    return target.test.compute_expected_auroc(scores)


def _compute_tfidf_scores(train_texts: list[str], labels: IntArray, test_texts: list[str]) -> FloatArray:
    model = make_pipeline(TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True), LogisticRegression())
    return model.fit(train_texts, labels).decision_function(test_texts)


def measure_decoding(task_samples: TaskSamples) -> MetricValues:
    """Measure the best-layer probe AUROC and each baseline's AUROC, on the task with the smallest gain."""
    task_metrics = []
    for task in task_samples:
        train, test = task.train, task.test
        embedding_probe = fit_probe(task.train_output.pool_hidden_states(0, SCENARIO), train.labels)
        baselines = {
            "tfidf": test.compute_expected_auroc(
                _compute_tfidf_scores(train.sentences.texts, train.labels, test.sentences.texts)
            ),
            "embedding": test.compute_expected_auroc(
                embedding_probe.decision_function(task.test_output.pool_hidden_states(0, SCENARIO))
            ),
            "length": 0.5 + abs(test.compute_expected_auroc(task.test_output.lengths.astype(float)) - 0.5),
            "random init": _compute_probe_auroc(task.random_init_sample, task.random_init_sample),
        }
        probe_auroc, best_baseline_auroc = (
            max(_compute_probe_auroc(task, task, layer) for layer in task.probes),
            max(baselines.values()),
        )
        task_metrics.append(
            {
                "probe": probe_auroc,
                **baselines,
                "best baseline": best_baseline_auroc,
                "gain": probe_auroc - best_baseline_auroc,
            }
        )
    return min(task_metrics, key=lambda metrics: metrics["gain"])


def measure_hierarchy(task_samples: TaskSamples) -> MetricValues:
    """Measure the probe AUROC of the first task minus that of the second."""
    first_auroc, second_auroc = (_compute_probe_auroc(task, task) for task in task_samples)
    return {"gain": first_auroc - second_auroc}


def measure_transfer(task_samples: TaskSamples) -> MetricValues:
    """Measure the AUROC, asymmetry and overconfidence of each task's probe on the other task's test rows."""
    pairs = list(permutations(task_samples))
    aurocs_by_layer = {
        layer: np.array([_compute_probe_auroc(source, target, layer) for source, target in pairs])
        for layer in (TRANSFER_LAYER, NUM_LAYERS)
    }
    in_task_aurocs = np.array([_compute_probe_auroc(target, target) for _, target in pairs])
    transfer_ratios = (aurocs_by_layer[TRANSFER_LAYER] - 0.5) / (in_task_aurocs - 0.5)
    in_task_overconfidence = fmean(_compute_overconfidence(task, task) for task in task_samples)
    return {
        "in-task": in_task_aurocs.mean(),
        "transfer": aurocs_by_layer[TRANSFER_LAYER].mean(),
        "asymmetry": abs(transfer_ratios[0] - transfer_ratios[1]),
        "gain over last layer": (aurocs_by_layer[TRANSFER_LAYER] - aurocs_by_layer[NUM_LAYERS]).mean(),
        "overconfidence": fmean(starmap(_compute_overconfidence, pairs)) - max(0.0, in_task_overconfidence),
    }


def _compute_overconfidence(source: TaskSample, target: TaskSample) -> float:
    source_mean, target_mean = (
        task.train_output.pool_hidden_states(TRANSFER_LAYER).mean(axis=0) for task in (source, target)
    )
    centered = target.test_output.pool_hidden_states(TRANSFER_LAYER) - target_mean + source_mean
    probabilities = source.probes[TRANSFER_LAYER].predict_proba(centered)
    return probabilities.max(axis=1).mean() - np.mean(probabilities.argmax(axis=1) == target.test.labels)


def measure_task_specific_gain(task_samples: TaskSamples) -> MetricValues:
    """Measure the AUROC gain of per-task probes over one pooled probe trained on the same row count."""
    hidden_states = [
        stack_hidden_states(task.train_outputs_by_order, TRANSFER_LAYER) for task in task_samples
    ]
    centers = [array.mean(axis=0) for array in hidden_states]
    labels = [np.tile(task.train.labels, 2) for task in task_samples]
    row_count = len(task_samples[0].train.labels)
    subset_mask = np.tile(np.arange(row_count) < row_count // len(task_samples), 2)
    pooled_probe = fit_probe(
        np.vstack(
            [array[subset_mask] - center for array, center in zip(hidden_states, centers, strict=True)]
        ),
        np.hstack([array[subset_mask] for array in labels]),
    )
    auroc_gains = []
    for task, task_hidden_states, task_labels in zip(task_samples, hidden_states, labels, strict=True):
        test_hidden_states = stack_hidden_states(task.test_outputs_by_order, TRANSFER_LAYER)
        task_auroc, pooled_auroc = (
            fmean(
                map(
                    task.test.compute_expected_auroc,
                    probe.decision_function(test_hidden_states).reshape(2, -1),
                )
            )
            for probe in (fit_probe(task_hidden_states, task_labels), pooled_probe)
        )
        auroc_gains.append(task_auroc - pooled_auroc)
    return {"task-specific gain": fmean(auroc_gains)}


def measure_gain_over_random_init(task_samples: TaskSamples) -> MetricValues:
    """Measure task-specific gain and transfer AUROC, and their gains over a randomly initialized model."""

    def measure_structure(samples: TaskSamples) -> MetricValues:
        return {
            **measure_task_specific_gain(samples),
            "transfer": fmean(starmap(_compute_probe_auroc, permutations(samples))),
        }

    trained_metrics, random_init_metrics = (
        measure_structure(task_samples),
        measure_structure(_get_random_init_samples(task_samples)),
    )
    return trained_metrics | {
        f"{name} over random init": trained_metrics[name] - random_init_metrics[name]
        for name in trained_metrics
    }


def measure_paraphrase_robustness(task_samples: TaskSamples) -> MetricValues:
    """Measure the minimum over tasks of the correlation between probe logits on sentences and paraphrases."""
    correlations = []
    for task in task_samples:
        paraphrase_output = task.reference_model.run_prompts(
            task.config.question, task.test.sentences.swap_synonyms().texts
        )
        probe = task.probes[TRANSFER_LAYER]
        logits = [
            probe.decision_function(output.pool_hidden_states(TRANSFER_LAYER))
            for output in (task.test_output, paraphrase_output)
        ]
        correlations.append(pearsonr(*logits).statistic)
    return {"r": min(correlations)}


def measure_ood_detection(task_samples: TaskSamples) -> MetricValues:
    """Measure the AUROC of detecting the other task's sentences as out-of-distribution.

    Both sets of sentences are rendered with the in-distribution task's question.
    """
    metrics = {
        "distance": fmean(starmap(_compute_mahalanobis_auroc, permutations(task_samples))),
        "random init": fmean(
            starmap(_compute_mahalanobis_auroc, permutations(_get_random_init_samples(task_samples)))
        ),
    }
    train_texts = [task.train.sentences.texts for task in task_samples]
    test_texts = [task.test.sentences.texts for task in task_samples]
    tfidf_scores = _compute_tfidf_scores(
        train_texts[0] + train_texts[1], _build_source_labels(train_texts), test_texts[0] + test_texts[1]
    )
    metrics["tfidf"] = roc_auc_score(_build_source_labels(test_texts), tfidf_scores)
    return metrics | {"gain": metrics["distance"] - max(0.5, metrics["tfidf"], metrics["random init"])}


def _build_source_labels(subsets: list[list[str]] | list[FloatArray]) -> IntArray:
    return np.repeat([0, 1], [len(subset) for subset in subsets])


def _compute_mahalanobis_auroc(task: TaskSample, ood_task: TaskSample) -> float:
    train_hidden_states = task.train_output.pool_hidden_states(CONFLICT_LAYER)
    scaler = StandardScaler().fit(train_hidden_states)
    gaussian = LedoitWolf().fit(scaler.transform(train_hidden_states))
    outputs = (
        task.test_output,
        task.reference_model.run_prompts(task.config.question, ood_task.test.sentences.texts),
    )
    hidden_states = [scaler.transform(output.pool_hidden_states(CONFLICT_LAYER)) for output in outputs]
    return roc_auc_score(_build_source_labels(hidden_states), gaussian.mahalanobis(np.vstack(hidden_states)))
