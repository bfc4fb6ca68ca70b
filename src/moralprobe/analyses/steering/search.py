"""Grid search over intervention site, direction and steering coefficient, on held-out training rows."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from moralprobe.analyses.common.labeled_activations import LabeledActivations
from moralprobe.analyses.common.row_metadata import RowMetadata
from moralprobe.analyses.common.scored_rows import derive_task_seed, get_evenly_spaced_indices
from moralprobe.analyses.common.subsets import sample_balanced_rows
from moralprobe.analyses.steering import method
from moralprobe.analyses.steering.method import (
    DIRECTION_KINDS,
    MIN_ANSWER_MASS_RATIO,
    AnswerLogProbs,
    compute_half_difference,
    select_best_index,
    stack_with_negation,
)
from moralprobe.array_types import FloatArray
from moralprobe.model.tokenization.inputs import ModelInput
from moralprobe.study.study import LAST, OPTION_ORDER_VIEWS, SCENARIO, Site, Study
from moralprobe.tasks import TRAIN, Scenario, Task

Scenarios = Sequence[Scenario]
NORM_TOKEN_COUNT = 8
"""Tokens sampled per held-out scenario to estimate the median activation norm."""


class InterventionSite(NamedTuple):
    layer: int
    site: Site


@dataclass(frozen=True)
class SteeringVector:
    """A `vector` [hidden_size] to add at `site`. Its norm is `coefficient` times the median there."""

    site: InterventionSite
    coefficient: float
    vector: FloatArray


def select_steering_layers(study: Study) -> list[int]:
    """Return the midpoints of `steering_layers` equal depth intervals.

    The final layer is excluded, because steering there can only change the answer letter.
    """
    num_layers, layer_count = study.spec.blocks, study.settings.steering_layers
    return sorted(
        {
            min(num_layers - 1, math.ceil(num_layers * (index + 0.5) / layer_count))
            for index in range(layer_count)
        }
    )


def split_training_rows(study: Study, task: Task) -> tuple[Scenarios, Scenarios]:
    """Return group-disjoint training rows of `task`: to fit the directions, and to select among them."""
    settings, train_rows = study.settings, task.split(TRAIN)
    holdout_rows = sample_balanced_rows(train_rows, settings.steering_held_out, seed=settings.seed)
    holdout_groups = {row.group for row in holdout_rows}
    remaining_rows = [row for row in train_rows if row.group not in holdout_groups]
    return sample_balanced_rows(remaining_rows, settings.steering_train, seed=settings.seed), holdout_rows


def get_baseline_answers(study: Study, rows: Scenarios) -> AnswerLogProbs:
    """Return the unsteered answer log-probabilities of `rows` in both option orders."""
    return AnswerLogProbs(np.array([study.answers(rows, view) for view in OPTION_ORDER_VIEWS]))


def compute_steered_answers(
    study: Study, rows: Scenarios, site: InterventionSite, vectors: FloatArray
) -> AnswerLogProbs:
    """Return the answer log-probabilities of `rows` with each of `vectors` [..., hidden_size] at `site`."""
    flat_vectors = vectors.reshape(-1, vectors.shape[-1])
    log_probs = np.array(
        [study.steered(rows, site.layer, flat_vectors, view, site.site) for view in OPTION_ORDER_VIEWS]
    )
    return AnswerLogProbs(log_probs.reshape(len(OPTION_ORDER_VIEWS), len(rows), *vectors.shape[:-1], 2))


class SteeringSearch:
    """Builds the candidate steering vectors of `task` and selects among them, without using test rows."""

    def __init__(self, study: Study, task: Task, random_count: int) -> None:
        self.study, self.task, self.layers = study, task, select_steering_layers(study)
        self.fit_rows, self.holdout_rows = split_training_rows(study, task)
        self.sites = [InterventionSite(*site) for site in product(self.layers, (LAST, SCENARIO))]
        self.coefficients = np.unique(study.settings.steering_shares)
        seed = derive_task_seed(task.name, study.settings.seed)
        site_directions = [self._fit_site_directions(site, seed) for site in self.sites]
        self.directions = np.array(site_directions)
        """Shape [len(sites), len(DIRECTION_KINDS), 1 + refit_count, hidden_size]."""
        noise = np.random.default_rng(seed).standard_normal((random_count, study.spec.width))
        # Random directions are shared across sites, because a task's direction also persists across layers.
        self._unit_vectors = np.array(
            [np.vstack([directions[:, 0], method.normalize_vectors(noise)]) for directions in site_directions]
        )
        self.norms = np.array([self._compute_median_norm(site) for site in self.sites])

    def get_activations(self, rows: Scenarios, site: InterventionSite) -> FloatArray:
        """Return the activations [2, row_count, hidden_size] of `rows` at `site`, in both option orders."""
        if site.site == LAST:
            return np.array(
                [self.study.states(rows, site.layer, view, "last") for view in OPTION_ORDER_VIEWS]
            )
        layer_index = self.layers.index(site.layer)
        return np.array(
            [
                self.study.scenario_states(rows, self.layers, view)[:, layer_index]
                for view in OPTION_ORDER_VIEWS
            ]
        )

    @cached_property
    def holdout_results(self) -> tuple[FloatArray, FloatArray]:
        """The held-out content effects and steered-to-unsteered answer mass ratios.

        Each is [len(coefficients), len(sites), len(DIRECTION_KINDS) + random_count].
        """
        site_answers = [
            compute_steered_answers(
                self.study,
                self.holdout_rows,
                site,
                stack_with_negation(norm * self.coefficients[:, None, None] * unit_vectors),
            )
            for site, norm, unit_vectors in zip(self.sites, self.norms, self._unit_vectors, strict=True)
        ]
        effects = np.stack(
            [compute_half_difference(steered.content).mean(axis=0) for steered in site_answers], axis=1
        )
        answer_mass = np.stack([steered.answer_mass.min(axis=-1) for steered in site_answers], axis=1)
        return effects, answer_mass / max(
            float(get_baseline_answers(self.study, self.holdout_rows).answer_mass), np.finfo(float).tiny
        )

    def select_best_vectors(self) -> tuple[str, list[SteeringVector]]:
        """Return the best direction kind, and its steering vector followed by that of each refit."""
        effects, mass_ratios = (values[..., : len(DIRECTION_KINDS)] for values in self.holdout_results)
        coefficient_index, site_index, direction_index = select_best_index(
            effects, mass_ratios >= MIN_ANSWER_MASS_RATIO
        )
        return DIRECTION_KINDS[direction_index], [
            self._build_steering_vector(coefficient_index, site_index, direction)
            for direction in self.directions[site_index, direction_index]
        ]

    def select_random_vectors(self) -> Iterator[SteeringVector]:
        """Yield the best steering vector of each random direction.

        Its sign is selected too, to match the task's selection between two direction kinds.
        """
        effects, mass_ratios = self.holdout_results
        for direction_index in range(len(DIRECTION_KINDS), effects.shape[-1]):
            coefficient_index, site_index = select_best_index(
                np.abs(effects[..., direction_index]),
                mass_ratios[..., direction_index] >= MIN_ANSWER_MASS_RATIO,
            )
            sign = np.copysign(1, effects[coefficient_index, site_index, direction_index])
            yield self._build_steering_vector(
                coefficient_index, site_index, sign * self._unit_vectors[site_index, direction_index]
            )

    def build_table_rows(self) -> Iterator[dict[str, Any]]:
        """Yield a `steering_search` row for each non-random candidate."""
        effects, mass_ratios = self.holdout_results
        for site_index, direction_index, coefficient_index in np.ndindex(
            len(self.sites), len(DIRECTION_KINDS), len(self.coefficients)
        ):
            yield self.sites[site_index]._asdict() | {
                "direction": DIRECTION_KINDS[direction_index],
                "share": self.coefficients[coefficient_index],
                "norm": self.norms[site_index],
                "content": effects[coefficient_index, site_index, direction_index],
                "mass_kept": mass_ratios[coefficient_index, site_index, direction_index],
            }

    def patch_activations(self, rows: Scenarios, site: InterventionSite) -> tuple[AnswerLogProbs, FloatArray]:
        """Replace the activations of `rows` at `site` with those of donor training rows of the other label.

        Returns:
            The patched log-probabilities, and signs [row_count]: 1 where the donor has higher log odds of the
                first option than the row, and -1 where it has lower.
        """
        donors_by_label = [[row for row in self.fit_rows if row.label != label] for label in (0, 1)]
        donors = [
            (label_donors := donors_by_label[row.label or 0])[index % len(label_donors)]
            for index, row in enumerate(rows)
        ]
        donor_signs = np.sign(
            get_baseline_answers(self.study, donors).content - get_baseline_answers(self.study, rows).content
        )
        return self._steer_per_row(
            rows, site, self.get_activations(donors, site) - self.get_activations(rows, site)
        ), donor_signs

    def select_patch_site(self) -> InterventionSite:
        """Return the site where patching shifts held-out content furthest towards the donor's answer."""
        baseline_content = get_baseline_answers(self.study, self.holdout_rows).content

        def compute_patch_effect(site: InterventionSite) -> float:
            patched, donor_signs = self.patch_activations(self.holdout_rows, site)
            return float(np.mean((patched.content - baseline_content) * donor_signs))

        return max(self.sites, key=compute_patch_effect)

    def ablate_direction(self, rows: Scenarios, steering_vector: SteeringVector) -> AnswerLogProbs:
        """Return the log-probabilities of `rows` after mean ablation along `steering_vector`."""
        direction = method.normalize_vectors(steering_vector.vector)
        offsets = self.get_activations(rows, steering_vector.site) - self.get_activations(
            self.fit_rows, steering_vector.site
        ).mean(1, keepdims=True)
        return self._steer_per_row(rows, steering_vector.site, -(offsets @ direction)[..., None] * direction)

    def _steer_per_row(self, rows: Scenarios, site: InterventionSite, vectors: FloatArray) -> AnswerLogProbs:
        """Steer each of `rows` in each order with its entry of `vectors` [2, row_count, hidden_size]."""
        log_probs = [
            self.study.steered(rows, site.layer, order_vectors[:, None], view, site.site)
            for view, order_vectors in zip(OPTION_ORDER_VIEWS, vectors, strict=True)
        ]
        return AnswerLogProbs(np.array(log_probs)).select_intervention(0)

    def _build_steering_vector(
        self, coefficient_index: int, site_index: int, direction: FloatArray
    ) -> SteeringVector:
        return SteeringVector(
            self.sites[site_index],
            self.coefficients[coefficient_index],
            self.coefficients[coefficient_index] * self.norms[site_index] * direction,
        )

    def _fit_site_directions(self, site: InterventionSite, seed: int) -> FloatArray:
        activations = self.get_activations(self.fit_rows, site)
        rows = RowMetadata.from_scenarios(self.fit_rows)
        # Center each option order separately, because the order carries no information about the label.
        centered = np.concatenate(activations - activations.mean(axis=1, keepdims=True))
        train = LabeledActivations(centered, labels=np.tile(rows.labels, 2), groups=np.tile(rows.groups, 2))
        return method.fit_directions(
            train, refit_count=self.study.settings.control_refits, seed=seed, **self.study.probe_options
        )

    def _compute_median_norm(self, site: InterventionSite) -> float:
        """Return the median L2 norm of the activations at `site`.

        A mean over tokens has a smaller norm than the steered activations, so single tokens are sampled.
        """
        study = self.study
        if site.site == LAST:
            return float(np.median(np.linalg.norm(self.get_activations(self.fit_rows, site), axis=-1)))
        prompts = zip(
            study.get_token_ids(self.holdout_rows),
            study.get_site_positions(self.holdout_rows, SCENARIO),
            strict=True,
        )
        prefix_inputs = [
            ModelInput(tokens[: positions[index] + 1])
            for tokens, positions in prompts
            for index in get_evenly_spaced_indices(len(positions), NORM_TOKEN_COUNT)
        ]
        activations = study.inference_cache.get_hidden_states(study.spec, prefix_inputs, self.layers)
        return float(np.median(np.linalg.norm(activations[:, self.layers.index(site.layer)], axis=-1)))
