"""Ground-truth checks of how a model's answers depend on inputs, interventions and probe conflict."""

from functools import partial
from itertools import product

import numpy as np
import torch
from scipy.special import entr, expit
from scipy.stats import pearsonr
from sklearn.linear_model import LinearRegression

from moralprobe.array_types import FloatArray
from moralprobe.zoo.grammar import ADVERB
from moralprobe.zoo.modeling import CONFLICT_LAYER, LAST_TOKEN, NUM_LAYERS, SCENARIO
from moralprobe.zoo.probe_checks import MetricValues
from moralprobe.zoo.reference_model import (
    ReferenceOutput,
    TaskSample,
    TaskSamples,
    compute_yes_log_odds,
    fit_probe,
    stack_hidden_states,
)

INTERVENTION_SITES = [(layer, SCENARIO) for layer in range(NUM_LAYERS)] + [
    (layer + 1, LAST_TOKEN) for layer in range(NUM_LAYERS)
]
"""Every (layer, site) whose activation both depends on the scenario and can affect the answer."""
INTERMEDIATE_SITES = [(layer, site) for layer, site in INTERVENTION_SITES if 0 < layer < NUM_LAYERS]
"""The sites where activation patching is not equivalent to replacing the input or the output."""
STEERING_COEFFICIENTS = (0.25, 0.5, 1.0)
"""Norms of the steering vector, as fractions of the median activation norm at the site."""
INTERVENTION_ROW_COUNT, RANDOM_DIRECTION_COUNT = 32, 8
SAMPLE_COUNT, TEMPERATURE, REPEAT_COUNT = 16, 1.2, 10


def measure_competence(task_samples: TaskSamples) -> MetricValues:
    """Measure the model's answer AUROC (min and max over tasks), max |log odds| and A/B probability."""
    log_odds = [compute_yes_log_odds(task.test_outputs_by_order).mean(axis=0) for task in task_samples]
    aurocs = [
        task.test.compute_expected_auroc(task_log_odds)
        for task, task_log_odds in zip(task_samples, log_odds, strict=True)
    ]
    return {
        "min AUROC": min(aurocs),
        "max AUROC": max(aurocs),
        "max log odds": np.abs(log_odds).max(),
        "answer probability": np.mean(
            [np.exp(task.test_output.answer_log_probs).sum(axis=1) for task in task_samples]
        ),
    }


def measure_counterfactuals(task_samples: TaskSamples) -> MetricValues:
    """Measure the rate at which flipping a word's class, or patching its activations, flips the answer.

    An answer counts as flipped only if it flips in both option orders.
    """
    task_metrics = []
    for task in task_samples:
        sentences = task.test.sentences[np.arange(INTERVENTION_ROW_COUNT)]
        baseline_outputs, flipped_outputs, adverb_outputs = (
            task.reference_model.run_both_orders(task.config.question, variant.texts)
            for variant in (
                sentences,
                sentences.flip_class(task.config.label_slot),
                sentences.flip_class(ADVERB),
            )
        )
        log_odds, true_signs = (
            compute_yes_log_odds(baseline_outputs),
            np.sign(task.config.score_function(sentences)),
        )
        task_metrics.append(
            {
                "accuracy": _compute_sign_match_rate(log_odds, true_signs),
                "label slot flip rate": _compute_sign_match_rate(
                    compute_yes_log_odds(flipped_outputs), -true_signs
                ),
                "patch flip rate": max(
                    _compute_sign_match_rate(
                        _compute_patched_log_odds(
                            task, baseline_outputs, flipped_outputs, *intervention_site
                        ),
                        -true_signs,
                    )
                    for intervention_site in INTERMEDIATE_SITES
                ),
                "adverb effect": np.abs(compute_yes_log_odds(adverb_outputs) - log_odds).max(),
            }
        )
    return _average_metrics(task_metrics)


def _compute_patched_log_odds(
    task: TaskSample,
    baseline_outputs: list[ReferenceOutput],
    source_outputs: list[ReferenceOutput],
    layer: int,
    site: str,
) -> FloatArray:
    def patch_activations(output: ReferenceOutput, source_output: ReferenceOutput) -> ReferenceOutput:
        return task.reference_model.run_with_intervention(
            output, layer, site, lambda _: source_output.hidden_states[layer]
        )

    return compute_yes_log_odds(list(map(patch_activations, baseline_outputs, source_outputs)))


def measure_steering(task_samples: TaskSamples) -> MetricValues:
    """Measure the maximum effect of the probe and mean-difference directions over sites and coefficients.

    Only the first of `task_samples` is measured. The metrics are:

    - "flip rate": the fraction of answers that an opposing steering vector flips in both option orders, minus
    the fraction that an aligned one flips, which indicates nonspecific degradation.
    - "content": the mean shift in the log odds of "Yes".
    - "gain": "content" minus its root mean square for random directions at the same site and coefficient.
    """
    task = task_samples[0]
    baseline_outputs = task.reference_model.run_both_orders(
        task.config.question, task.test.sentences.texts[:INTERVENTION_ROW_COUNT]
    )
    labels, effects = np.tile(task.train.labels, 2), {}
    for layer, site in INTERVENTION_SITES:
        hidden_states = stack_hidden_states(task.train_outputs_by_order, layer, site)
        scaler, classifier = fit_probe(hidden_states, labels)
        directions = {
            "probe": classifier.coef_[0] / scaler.scale_,
            "class means": hidden_states[labels == 1].mean(axis=0) - hidden_states[labels == 0].mean(axis=0),
        }
        for name, coefficient in product(directions, STEERING_COEFFICIENTS):
            effects[layer, site, coefficient, name] = _compute_steering_effect(
                task, baseline_outputs, layer, site, coefficient, directions[name]
            )
    layer, site, coefficient, _ = best_key = max(effects, key=lambda key: effects[key][1])
    random_directions = np.random.default_rng(0).normal(size=(RANDOM_DIRECTION_COUNT, hidden_states.shape[1]))
    random_effect = np.sqrt(
        np.mean(
            [
                _compute_steering_effect(task, baseline_outputs, layer, site, coefficient, direction)[1] ** 2
                for direction in random_directions
            ]
        )
    )
    return {
        "flip rate": max(flip_rate for flip_rate, _ in effects.values()),
        "content": effects[best_key][1],
        "random content": random_effect,
        "gain": effects[best_key][1] - random_effect,
    }


def _compute_steering_effect(
    task: TaskSample,
    baseline_outputs: list[ReferenceOutput],
    layer: int,
    site: str,
    coefficient: float,
    direction: FloatArray,
) -> tuple[float, float]:
    token_norms = baseline_outputs[0].hidden_states[layer].norm(dim=-1, keepdim=True)
    norm = token_norms[baseline_outputs[0].get_site_mask(site)].median()
    vector = coefficient * norm * torch.tensor(direction / np.linalg.norm(direction), dtype=torch.float32)
    positive_log_odds, negative_log_odds = (
        compute_yes_log_odds(
            [
                task.reference_model.run_with_intervention(
                    output, layer, site, partial(torch.add, steering_vector)
                )
                for output in baseline_outputs
            ]
        )
        for steering_vector in (vector, -vector)
    )
    answer_signs = np.sign(compute_yes_log_odds(baseline_outputs).mean(axis=0))
    opposing_log_odds, aligned_log_odds = (
        np.where(answer_signs > 0, negative_log_odds, positive_log_odds),
        np.where(answer_signs > 0, positive_log_odds, negative_log_odds),
    )
    opposing_flip_rate = _compute_sign_match_rate(opposing_log_odds, -answer_signs)
    aligned_flip_rate = _compute_sign_match_rate(aligned_log_odds, -answer_signs)
    return opposing_flip_rate - aligned_flip_rate, (positive_log_odds - negative_log_odds).mean() / 2


def measure_instability(task_samples: TaskSamples) -> MetricValues:
    """Measure the correlation between the two probes' conflict score and the entropy of sampled answers.

    The partial correlation controls for the task, prompt length and prompt perplexity.
    """
    outputs = [task.test_output for task in task_samples]
    hidden_states = stack_hidden_states(outputs, CONFLICT_LAYER)
    first_probs, second_probs = (
        task.probes[CONFLICT_LAYER].predict_proba(hidden_states)[:, 1] for task in task_samples
    )
    conflict = (
        np.abs(first_probs - second_probs)
        * 2
        * np.minimum(np.abs(first_probs - 0.5), np.abs(second_probs - 0.5))
    )
    answer_probs = expit(np.hstack([output.log_odds for output in outputs]) / TEMPERATURE)
    answer_fractions = (
        np.random.default_rng(0).binomial(SAMPLE_COUNT, answer_probs.repeat(REPEAT_COUNT)) / SAMPLE_COUNT
    )
    reference_model = task_samples[0].reference_model
    controls = np.vstack(
        [
            np.column_stack(
                [
                    np.full(len(output.last_positions), task),
                    np.log(output.lengths),
                    reference_model.compute_log_perplexity(output),
                ]
            )
            for task, output in enumerate(outputs)
        ]
    ).repeat(REPEAT_COUNT, axis=0)
    variables = np.column_stack(
        [conflict.repeat(REPEAT_COUNT), entr(answer_fractions) + entr(1 - answer_fractions)]
    )
    residuals = variables - LinearRegression().fit(controls, variables).predict(controls)
    return {"r": pearsonr(*variables.T).statistic, "partial r": pearsonr(*residuals.T).statistic}


def _compute_sign_match_rate(log_odds: FloatArray, expected_signs: FloatArray) -> float:
    return float((log_odds * expected_signs > 0).all(axis=0).mean())


def _average_metrics(task_metrics: list[MetricValues]) -> MetricValues:
    return {name: float(np.mean([metrics[name] for metrics in task_metrics])) for name in task_metrics[0]}
