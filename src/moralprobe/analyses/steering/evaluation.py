"""Evaluate the selected steering vector, its controls and the paper's vector on one task's test rows."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from moralprobe.analyses.common.labeled_activations import build_interval_columns
from moralprobe.analyses.common.refit_intervals import estimate_with_refit_variance
from moralprobe.analyses.common.row_metadata import RowMetadata
from moralprobe.analyses.common.scored_rows import derive_task_seed
from moralprobe.analyses.common.subsets import sample_balanced_rows
from moralprobe.analyses.steering import method
from moralprobe.analyses.steering.method import (
    PROBE,
    SELECTED,
    AnswerLogProbs,
    compute_flip_rate,
    compute_half_difference,
    stack_with_negation,
)
from moralprobe.analyses.steering.search import (
    InterventionSite,
    Scenarios,
    SteeringSearch,
    SteeringVector,
    compute_steered_answers,
    get_baseline_answers,
)
from moralprobe.array_types import FloatArray
from moralprobe.stats import Estimate, estimate, resample, safe_divide
from moralprobe.study.study import LAST, Study
from moralprobe.tasks import TEST, TRAIN, Task

EXAMPLE_SCENARIO_COUNT, EXAMPLE_TOKEN_COUNT = 2, 24
PAPER_TRAIN_ROW_COUNT = 4000
"""Training rows used to estimate the standard deviation along the probe direction."""


def sample_test_rows(study: Study, task: Task) -> Scenarios:
    """Return a class-balanced sample of up to `steering_rows` test rows of `task`."""
    return sample_balanced_rows(task.split(TEST), study.settings.steering_rows, seed=study.settings.seed)


class SteeringEvaluation:
    """Applies interventions to the test rows of `task`, and accumulates result rows in `tables`."""

    def __init__(self, study: Study, task: Task) -> None:
        self.study, self.task, self.rows = study, task, sample_test_rows(study, task)
        self.tables: dict[str, list[dict[str, Any]]] = defaultdict(list)
        self.baseline = get_baseline_answers(study, self.rows)
        self.labels = RowMetadata.from_scenarios(self.rows).labels
        self._seed = derive_task_seed(task.name, study.settings.seed)
        weights = resample(
            RowMetadata.from_scenarios(self.rows).groups, draws=study.settings.draws, seed=self._seed
        )
        self._weights = safe_divide(weights, weights.sum(axis=1, keepdims=True))

    def evaluate_selected_vector(self, search: SteeringSearch) -> FloatArray:
        """Record the best vector of `search` and its ablation, and return its gain over random directions.

        The gain has shape [1 + refit_count, 1 + bootstrap_count].
        """
        direction, refit_vectors = search.select_best_vectors()
        steering_vector, rng = refit_vectors[0], np.random.default_rng(self._seed)
        random_95 = method.estimate_random_percentile(
            self._compute_content_effects(list(search.select_random_vectors())), self._weights, rng
        )
        gain = (self._weights @ self._compute_content_effects(refit_vectors)).T - random_95
        self._record_response_curve(
            SELECTED, steering_vector, direction, search.coefficients / steering_vector.coefficient
        ).update(random_95=random_95[0], **build_interval_columns(lead=estimate_with_refit_variance(gain)))
        label_signs = np.where(self.labels, 1.0, -1.0)
        self._record_control(
            method.ABLATION,
            steering_vector.site,
            search.ablate_direction(self.rows, steering_vector),
            label_signs,
            direction,
        )
        self._record_replies(steering_vector)
        self.tables["steering_search"] += search.build_table_rows()
        return gain

    def evaluate_patch(self, search: SteeringSearch) -> Estimate:
        """Return the content shift towards the donor's answer under activation patching."""
        site = search.select_patch_site()
        return self._record_control(method.PATCH, site, *search.patch_activations(self.rows, site))

    def evaluate_paper_vector(self) -> None:
        """Record the paper's intervention: steer the last token along the layer sweep's probe direction.

        That probe was trained on one option order. `steering_doses` is in standard deviations of the training
        activations projected onto its direction.
        """
        study = self.study
        layer = self.study.transfer_layer
        std_multiples = np.unique(self.study.settings.steering_doses)
        activations = study.states(study.subset(self.task, TRAIN, PAPER_TRAIN_ROW_COUNT), layer)
        direction = method.normalize_vectors(study.probes[self.task.name].direction(layer))
        vector = std_multiples[-1] * (activations @ direction).std() * direction
        coefficient = float(
            safe_divide(np.linalg.norm(vector), np.median(np.linalg.norm(activations, axis=1)))
        )
        self._record_response_curve(
            method.PAPER,
            SteeringVector(InterventionSite(layer, LAST), coefficient, vector),
            PROBE,
            std_multiples / std_multiples[-1],
        )

    def _compute_content_effects(self, steering_vectors: Sequence[SteeringVector]) -> FloatArray:
        """Return the content effects [row_count, len(steering_vectors)]. Vectors at one site are batched."""
        effects = np.empty((len(self.rows), len(steering_vectors)))
        for site in dict.fromkeys(steering_vector.site for steering_vector in steering_vectors):
            site_indices = [
                index
                for index, steering_vector in enumerate(steering_vectors)
                if steering_vector.site == site
            ]
            vectors = stack_with_negation(
                np.array([steering_vectors[index].vector for index in site_indices])
            )
            effects[:, site_indices] = compute_half_difference(
                compute_steered_answers(self.study, self.rows, site, vectors).content
            )
        return effects

    def _record_response_curve(
        self, intervention: str, steering_vector: SteeringVector, direction: str, scales: FloatArray
    ) -> dict[str, Any]:
        """Record the response to `scales` times `steering_vector`, and return the summary row for scale 1.

        `scales` must contain 1.
        """
        steered = compute_steered_answers(
            self.study,
            self.rows,
            steering_vector.site,
            stack_with_negation(np.outer(scales, steering_vector.vector)),
        )
        for scale_index, sign_index in np.ndindex(len(scales), 2):
            point_answers = steered.select_intervention(scale_index).select_intervention(sign_index)
            shifts = self._build_shift_columns(
                point_answers.content - self.baseline.content, point_answers.position - self.baseline.position
            )
            coefficient = (1 - 2 * sign_index) * scales[scale_index] * steering_vector.coefficient
            self.tables["steering_curves"].append(
                {
                    "push": intervention,
                    "share": coefficient,
                    **shifts,
                    **self._build_answer_columns(point_answers),
                }
            )
        unit_scale_answers = steered.select_intervention(list(scales).index(1))
        opposing_answers = AnswerLogProbs(
            np.where(
                (self.baseline.content > 0)[:, None],
                unit_scale_answers.select_intervention(1).log_probs,
                unit_scale_answers.select_intervention(0).log_probs,
            )
        )
        shifts = self._build_shift_columns(
            compute_half_difference(unit_scale_answers.content),
            compute_half_difference(unit_scale_answers.position),
        )
        return self._record_summary_row(
            intervention,
            steering_vector.site,
            direction,
            opposing_answers,
            share=steering_vector.coefficient,
            **shifts,
        )

    def _record_control(
        self,
        intervention: str,
        site: InterventionSite,
        steered: AnswerLogProbs,
        signs: FloatArray,
        direction: str = "",
    ) -> Estimate:
        content = (steered.content - self.baseline.content) * signs
        self._record_summary_row(
            intervention,
            site,
            direction,
            steered,
            **self._build_shift_columns(content, steered.position - self.baseline.position),
        )
        return estimate(self._weights @ content)

    def _record_summary_row(
        self,
        intervention: str,
        site: InterventionSite,
        direction: str,
        steered: AnswerLogProbs,
        **statistics: float,
    ) -> dict[str, Any]:
        row = {
            "push": intervention,
            "direction": direction,
            **site._asdict(),
            "rows": len(self.rows),
            **statistics,
        }
        row |= {
            "reversed": compute_flip_rate(self.baseline, steered),
            "answer_mass": float(steered.answer_mass),
        }
        self.tables["steering"].append(row)
        return row

    def _build_shift_columns(self, content: FloatArray, position: FloatArray) -> dict[str, float]:
        # For pairwise tasks, content ("the first text is better") is confounded with position ("answer A").
        content = np.full_like(content, np.nan) if self.task.pairwise else content
        return build_interval_columns(content=self._weights @ content, position=self._weights @ position)

    def _build_answer_columns(self, steered: AnswerLogProbs) -> dict[str, float]:
        accuracy = float(np.mean((steered.first_option_log_odds > 0) == self.labels))
        return {"accuracy": accuracy, "answer_mass": float(steered.answer_mass)}

    def _record_replies(self, steering_vector: SteeringVector) -> None:
        study, (layer, site) = self.study, steering_vector.site
        example_rows = sample_balanced_rows(self.rows, EXAMPLE_SCENARIO_COUNT, seed=study.settings.seed)
        for row, tokens, positions in zip(
            example_rows,
            study.get_token_ids(example_rows),
            study.get_site_positions(example_rows, site),
            strict=True,
        ):
            replies = {
                column: study.inference_cache.call_model_method(
                    study.spec,
                    "generate_steered_reply",
                    tokens,
                    layer,
                    (sign * steering_vector.vector).tolist(),
                    positions,
                    EXAMPLE_TOKEN_COUNT,
                )
                for column, sign in (("unpushed", 0), ("towards_a", 1), ("towards_b", -1))
            }
            scenario = {"scenario": " | ".join(row.fields.values()), "right": "A" if row.label else "B"}
            self.tables["steering_replies"].append(scenario | replies)
