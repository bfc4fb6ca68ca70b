"""Run one seed of the synthetic cases of benchmarks/verdicts.py through the real stages."""

import pytest

from tests.synthetic_cases import AT_THRESHOLD, CASES, CLAIMS_BY_ID, FALSE, UNTESTABLE
from tests.synthetic_model import SyntheticConfig, compute_synthetic_verdicts, run_synthetic_study


def test_synthetic_cases_cover_true_and_false_for_every_claim():
    for claim in CLAIMS_BY_ID:
        ground_truths = {case.ground_truths[claim] for case in CASES if claim in case.ground_truths}
        assert ground_truths & {FALSE, AT_THRESHOLD}, claim
        assert ground_truths - {FALSE, AT_THRESHOLD, UNTESTABLE}, claim


@pytest.mark.parametrize(
    "case", [case for case in CASES if FALSE in case.ground_truths.values()], ids=lambda case: case.name
)
def test_verdicts_do_not_support_false_claim(case, tmp_path):
    for row in case.compute_verdict_rows(0, tmp_path):
        if row["truth"] in (FALSE, AT_THRESHOLD):
            assert row["verdict"] in ("not supported", "inconclusive"), row
        elif row["truth"] == UNTESTABLE:
            assert row["verdict"] == "untestable", row
        else:
            assert row["verdict"] in ("supported", "inconclusive"), row


@pytest.mark.parametrize(
    ("claims", "config"),
    [
        (
            ["decodable", "hierarchy", "paraphrase_robust"],
            SyntheticConfig(class_separation=(2.5, 1.2), paraphrase_correlation=(0.95, 0.95)),
        ),
        (["entangled", "depth", "asymmetric"], SyntheticConfig(cosines=(0, 0.7, 0), nuisance_scale=(5, 1))),
        (["differentiated", "overconfident"], SyntheticConfig(class_separation=(2, 2), cosines=(0, 0, 0))),
        (["conflict", "conflict_beyond_difficulty"], SyntheticConfig(cosines=(0, 0, 0), conflict_effect=6)),
        (["causal"], SyntheticConfig(hidden_size=128, causal_effect=0.3)),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_verdicts_support_large_effect(claims, config, tmp_path):
    verdict_table = compute_synthetic_verdicts(
        config,
        tmp_path,
        [CLAIMS_BY_ID[claim].stage for claim in claims],
        random_scenarios=300,
        swapped_test=400,
        swapped_train=1000,
    )
    assert set(verdict_table.loc[claims, "verdict"]) == {"supported"}


def test_hierarchy_verdict_rejects_reversed_order(tmp_path):
    assert (
        compute_synthetic_verdicts(SyntheticConfig(class_separation=(1, 2.5)), tmp_path, "layers").at[
            "hierarchy", "verdict"
        ]
        == "not supported"
    )


def test_decodable_verdict_is_untestable_when_word_leaks_label(tmp_path):
    verdict_row = compute_synthetic_verdicts(
        SyntheticConfig(leak_rate=1, train=200), tmp_path, "baselines"
    ).loc["decodable"]
    assert verdict_row["verdict"] == "untestable"
    assert "no probe can exceed it by the minimum effect size" in verdict_row["sentence"]


def test_entangled_verdict_is_not_supported_by_shared_words(tmp_path):
    run = run_synthetic_study(
        SyntheticConfig(leak_rate=0.9, class_separation=(0, 0)), 0, tmp_path, only="transfer", draws=200
    )
    transfer = run.tables["untrained_transfer"].iloc[0]
    assert transfer["auroc_low"] > 0.8
    assert transfer["lead_low"] < 0 < transfer["lead_high"]
    assert run.tables["verdicts"].set_index("claim").at["entangled", "verdict"] != "supported"


def test_inconclusive_verdict_estimates_required_row_count(tmp_path):
    small_verdict = compute_synthetic_verdicts(
        SyntheticConfig(class_separation=(1.9, 1.5)), tmp_path / "few", "layers"
    ).loc["hierarchy"]
    assert small_verdict["verdict"] == "inconclusive"
    assert f"{small_verdict['rows_needed']:,.0f} test rows per task" in small_verdict["sentence"]
    scale = round(small_verdict["rows_needed"] / 400)
    config = SyntheticConfig(class_separation=(1.9, 1.5), train=1000 * scale, test=400 * scale)
    large_verdict = compute_synthetic_verdicts(
        config, tmp_path / "many", "layers", train=None, test=None
    ).loc["hierarchy"]
    assert (small_verdict["high"] - small_verdict["low"]) / (
        large_verdict["high"] - large_verdict["low"]
    ) == pytest.approx(scale**0.5, rel=0.25)
    assert large_verdict["verdict"] == "supported"
