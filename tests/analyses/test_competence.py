import numpy as np
import pytest
from scipy import stats
from scipy.special import expit
from sklearn.metrics import roc_auc_score

from moralprobe.analyses.behaviour import CLAIMS, section
from moralprobe.analyses.competence.method import compute_competence
from moralprobe.report import Plot
from tests.synthetic_model import TASKS, SyntheticConfig, SyntheticModel, run_synthetic_study

LABELS, NOISE = np.arange(200) % 2, np.random.default_rng(0).standard_normal((2, 200))
MIN_EFFECT_SIZE = CLAIMS[0].smallest
OPTIONS = {"only": "behaviour", "draws": 200, "shuffled_pairs": 2}


def measure_competence(unswapped, swapped):
    return compute_competence(LABELS, np.arange(200), unswapped, swapped, draws=200, seed=0)


def test_compute_competence_is_invariant_to_letter_bias():
    unswapped, swapped = 9 + LABELS + NOISE[0], 9 - LABELS + NOISE[1]
    result = measure_competence(unswapped, swapped)
    assert result["auroc"] == pytest.approx(roc_auc_score(LABELS, unswapped - swapped))
    assert (result["competent"], result["share_a"]) == (True, 1)


def test_compute_competence_rejects_position_only_signal():
    assert not measure_competence(*(5 * LABELS + NOISE))["competent"]


def test_order_free_entropy_removes_letter_bias(tmp_path):
    configs = (
        SyntheticConfig(conflict_effect=2.35, cosines=(0, 0, 0), letter_bias=letter_bias)
        for letter_bias in (0, 3)
    )
    unbiased_run, biased_run = (
        run_synthetic_study(config, 0, tmp_path / str(config.letter_bias), **OPTIONS, random_scenarios=400)
        for config in configs
    )
    margin = unbiased_run.tables["behaviour"].query("random")["margin"]
    expected = stats.bernoulli(expit(margin)).entropy() / np.log(2)
    actual = biased_run.tables["behaviour"].query("random")["order_free_entropy"]
    np.testing.assert_allclose(actual, expected, atol=1e-5)

    unbiased, biased = (
        run.tables["behaviour_correlations"].query("task == ''").set_index("analysis")
        for run in (unbiased_run, biased_run)
    )
    assert unbiased.at["random", "low"] > MIN_EFFECT_SIZE > biased.at["random", "high"]
    assert biased.loc[["order_free", "order_free_partial"], "low"].min() > MIN_EFFECT_SIZE


@pytest.fixture
def _second_task_at_chance(monkeypatch):
    original_steered_answers = SyntheticModel.steered_answers

    def answer_first_task_only(self, tokens, **options):
        first_task_mask = np.array([sequence[0] == 0 for sequence in tokens])[:, None, None]
        return np.where(
            first_task_mask, original_steered_answers(self, tokens, **options), np.log(0.5, dtype=np.float32)
        )

    monkeypatch.setattr(SyntheticModel, "steered_answers", answer_first_task_only)


@pytest.mark.usefixtures("_second_task_at_chance")
def test_behaviour_stage_samples_failed_task_on_request_and_excludes_it_from_verdict(tmp_path):
    config = SyntheticConfig(train=200, conflict_effect=3, cosines=(0, 0, 0))
    default_run = run_synthetic_study(config, 0, tmp_path / "spared", **OPTIONS, sample_every_task=False)
    assert default_run.tables["competence"]["competent"].tolist() == [True, False]
    assert set(default_run.tables["behaviour"]["task"]) == {TASKS[0]}
    assert set(default_run.tables["competence_replies"]["task"]) == {TASKS[1]}

    forced_run = run_synthetic_study(config, 0, tmp_path / "asked", **OPTIONS)
    verdict_rows = forced_run.tables["behaviour"].query("random and task == @TASKS[0]")
    assert set(forced_run.tables["behaviour"]["task"]) == set(TASKS)
    expected = verdict_rows["conflict"].corr(verdict_rows["entropy"])
    assert forced_run.tables["verdicts"].set_index("claim").at["conflict", "estimate"] == pytest.approx(
        expected
    )


@pytest.mark.usefixtures("_second_task_at_chance")
def test_behaviour_plot_shows_quartiles_of_sampled_tasks(tmp_path):
    run = run_synthetic_study(
        SyntheticConfig(train=200, cosines=(0, 0, 0)), 0, tmp_path, **OPTIONS, sample_every_task=False
    )
    plot = next(block for block in section.build_blocks(run) if isinstance(block, Plot))
    plotted_quartiles = [line.get_xdata()[0] for line in plot.draw().axes[0].lines]
    sampled = run.tables["conflict"].query("task == @TASKS[0]")["conflict"]
    np.testing.assert_allclose(plotted_quartiles, sampled.quantile([0.25, 0.75]))
