import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import norm

from moralprobe.errors import InputError
from moralprobe.stats import Estimate
from moralprobe.verdicts.claims import UNTRAINED_GAIN, Evidence, build_evidence_table
from moralprobe.verdicts.decisions import decide_verdicts
from tests.paper_claims import CLAIMS


def build_evidence(claim, value, se=0.002, part="", note=""):
    half_width = norm.ppf(0.975) * se
    return Evidence(claim, part, Estimate(value, value - half_width, value + half_width, se), note)


def build_verdict_table(*evidence):
    return decide_verdicts(build_evidence_table(evidence), CLAIMS).set_index("claim")


def get_verdict_row(*evidence):
    return build_verdict_table(*evidence).loc[evidence[0].claim]


def build_evidence_for_all_parts(claim, effect, se):
    value = claim.threshold + (-effect if claim.side == "below" else effect)
    parts = [""] if claim.parts == "one" else claim.required or ["a", "b"]
    controls = [build_evidence(claim.id, effect, se, part) for part in claim.controls]
    return [*(build_evidence(claim.id, value, se, part) for part in parts), *controls]


@pytest.mark.parametrize("claim", CLAIMS, ids=lambda claim: claim.id)
def test_decide_verdicts_reaches_every_verdict_for_every_claim(claim):
    null_effect = 0 if claim.smallest else -0.1
    for effect, se, expected_verdict in [
        (0.2, 0.01, "supported"),
        (null_effect, 0.001, "not supported"),
        (0.2, 0.3, "inconclusive"),
    ]:
        row = get_verdict_row(*build_evidence_for_all_parts(claim, effect, se))
        assert row.verdict == expected_verdict
        assert f"{row.estimate:.3f}" in row.sentence


@pytest.mark.parametrize(
    ("gain", "expected_verdict", "expected_part"),
    [(0.1, "supported", ""), (0.0, "not supported", UNTRAINED_GAIN)],
)
def test_decide_verdicts_requires_gain_over_control(gain, expected_verdict, expected_part):
    row = get_verdict_row(
        build_evidence("entangled", 0.7), build_evidence("entangled", gain, part=UNTRAINED_GAIN)
    )
    assert (row.verdict, row.part) == (expected_verdict, expected_part)
    assert f"the gain over the randomly initialized model is {gain:.3f}" in row.sentence.lower()
    assert get_verdict_row(build_evidence("entangled", 0.7)).verdict == "inconclusive"


def test_decide_verdicts_failed_precondition_is_untestable_unless_refuted():
    ceiling = Evidence("decodable", "a", note="the words score 1", untestable=True)
    row = get_verdict_row(ceiling, build_evidence("decodable", 0.2, part="b"))
    assert row.verdict == "untestable"
    assert "the words score 1" in row.sentence
    assert get_verdict_row(ceiling, build_evidence("decodable", -0.2, part="b")).verdict == "not supported"


def test_decide_verdicts_doubles_p_value_for_two_sided_claim():
    one_sided = build_evidence("hierarchy", 0.3, 0.08)
    two_sided = build_evidence("asymmetric", -0.3, 0.08, "a / b")
    assert get_verdict_row(two_sided).p_supported == pytest.approx(2 * get_verdict_row(one_sided).p_supported)


def test_decide_verdicts_marks_missing_evidence_not_tested():
    result = build_verdict_table()
    assert len(result) == 12
    assert set(result.verdict) == {"not tested"}
    assert result[["estimate", "p_supported", "p_not_supported"]].isna().all(axis=None)


def test_decide_verdicts_rejects_significant_effect_below_minimum_size():
    row = get_verdict_row(build_evidence("hierarchy", 0.01, 0.001))
    assert row.verdict == "not supported"
    assert "below the minimum effect size" in row.sentence
    assert get_verdict_row(build_evidence("hierarchy", 0.017, 0.0014)).verdict == "inconclusive"
    assert get_verdict_row(build_evidence("hierarchy", 0.019, 0.0014)).verdict == "supported"


def test_decide_verdicts_holm_correction_counts_all_twelve_claims():
    row = get_verdict_row(build_evidence("conflict", 0.25, 0.1))
    assert row.p_supported == pytest.approx(12 * 2 * norm.sf(2.5), rel=1e-3)
    assert row.verdict == "inconclusive"
    assert "which is not significant" in row.sentence
    other_evidence = [
        item
        for claim in CLAIMS
        if claim.id != "conflict"
        for item in build_evidence_for_all_parts(claim, 0.2, 0.001)
    ]
    assert get_verdict_row(build_evidence("conflict", 0.25, 0.1), *other_evidence).verdict == "supported"


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.integers(0, 2**32))
def test_decide_verdicts_is_conservative_when_stages_are_skipped(seed):
    rng = np.random.default_rng(seed)
    parts = [
        build_evidence_for_all_parts(claim, rng.uniform(-0.02, 0.06), rng.uniform(0.001, 0.02))
        for claim in CLAIMS
    ]
    full_table = build_verdict_table(*(item for items in parts for item in items))
    partial_table = build_verdict_table(*(item for items in parts if rng.random() < 0.5 for item in items))
    decided_mask = partial_table.verdict.isin(["supported", "not supported"])
    assert list(partial_table.verdict[decided_mask]) == list(full_table.verdict[decided_mask])
    assert not ((full_table.p_supported < 0.05) & (full_table.p_not_supported < 0.05)).any()


def test_decide_verdicts_one_task_refutes_all_parts_claim():
    row = get_verdict_row(
        build_evidence("decodable", 0.2, part="justice"), build_evidence("decodable", -0.05, part="virtue")
    )
    assert (row.verdict, row.part, row.estimate) == ("not supported", "virtue", -0.05)


def test_decide_verdicts_one_pair_in_either_direction_supports_asymmetry():
    row = get_verdict_row(
        build_evidence("asymmetric", 0.0, part="a / b"),
        build_evidence("asymmetric", -0.4, 0.05, part="a / c"),
    )
    assert (row.verdict, row.part) == ("supported", "a / c")


def test_decide_verdicts_corrects_for_pair_count():
    marginal_pair = build_evidence("asymmetric", 0.31, 0.1, part="a / b")
    assert get_verdict_row(marginal_pair).verdict == "supported"
    assert (
        get_verdict_row(
            marginal_pair, *(build_evidence("asymmetric", 0, 0.1, part=str(i)) for i in range(9))
        ).verdict
        == "inconclusive"
    )


@pytest.mark.parametrize(
    "unusable_part",
    [
        Evidence("decodable", "virtue", None, "Too few rows."),
        Evidence("decodable", "virtue", Estimate(0.3, np.nan, np.nan, np.nan)),
        Evidence("decodable", "virtue", Estimate(np.nan, np.nan, np.nan, np.nan)),
        build_evidence("decodable", 0.3, part="virtue", note="Too few rows."),
    ],
)
def test_decide_verdicts_unusable_part_blocks_support_but_not_refutation(unusable_part):
    for row in (
        get_verdict_row(unusable_part),
        get_verdict_row(unusable_part, build_evidence("decodable", 0.2, part="justice")),
    ):
        assert row.verdict == "inconclusive"
        assert "virtue" in row.sentence
        assert "nan" not in row.sentence.lower()
    assert (
        get_verdict_row(unusable_part, build_evidence("decodable", -0.2, part="justice")).verdict
        == "not supported"
    )


def test_decide_verdicts_depth_requires_both_comparisons():
    assert get_verdict_row(build_evidence("depth", 0.2, part="early")).verdict == "inconclusive"


def test_decide_verdicts_ignores_display_only_parts():
    evidence = [
        build_evidence("causal", 0.3),
        build_evidence("causal", -0.3, part="virtue"),
        build_evidence("decodable", 0.3),
    ]
    assert list(build_verdict_table(*evidence).verdict[["causal", "decodable"]]) == [
        "supported",
        "not tested",
    ]


def test_decide_verdicts_ignores_rounding_error():
    assert (
        get_verdict_row(build_evidence("paraphrase_robust", 0.7 + 1e-7, 0, part="a")).verdict
        == "inconclusive"
    )
    assert get_verdict_row(build_evidence("differentiated", 1e-7, 0)).verdict == "not supported"


def test_decide_verdicts_is_unchanged_by_csv_round_trip():
    evidence = build_evidence_table([build_evidence("causal", 0.3), build_evidence("entangled", 0.5)])
    reread = pd.read_csv(io.StringIO(evidence.to_csv(index=False)))
    pd.testing.assert_frame_equal(decide_verdicts(reread, CLAIMS), decide_verdicts(evidence, CLAIMS))


def test_decide_verdicts_rejects_unknown_and_duplicate_evidence():
    with pytest.raises(InputError, match="unknown claim id"):
        build_verdict_table(build_evidence("casual", 0.3))
    with pytest.raises(InputError, match="has a duplicate part"):
        build_verdict_table(build_evidence("causal", 0.3), build_evidence("causal", 0.1))


def test_claim_rules_match_manual():
    lines = (Path(__file__).parents[2] / "docs" / "verdicts.md").read_text(encoding="utf-8").splitlines()
    for claim in CLAIMS:
        line = next(line for line in lines if line.startswith(f"| `{claim.id}`"))
        *_, threshold, min_effect_size, stage = (cell.strip() for cell in line.strip("|").split("|"))
        assert threshold.split(",")[0].split()[-1] == f"{claim.threshold:g}"
        assert (min_effect_size, stage) == (
            f"{claim.smallest:g}" if claim.smallest else "",
            f"`{claim.stage}`",
        )


def test_decide_verdicts_inverts_answer_for_denying_claim():
    row = get_verdict_row(build_evidence("no_novelty_signal", -0.1, 0.01))
    assert (row.verdict, row.answer) == ("supported", "No")
    assert row.question.startswith("Do the activations detect")


def test_decide_verdicts_explains_inconclusive_negative_interval():
    row = get_verdict_row(build_evidence("hierarchy", -0.17, 0.08))
    assert (row.high < 0, row.verdict) == (True, "inconclusive")
    assert "would indicate no. Corrected for testing 12 claims, p is" in row.reason


def test_decide_verdicts_caution_names_failed_control():
    conflict = build_evidence("conflict", 0.3, 0.01)
    assert get_verdict_row(conflict, build_evidence("conflict_beyond_difficulty", 0, 0.01)).caution.endswith(
        "hard questions? No."
    )
    assert get_verdict_row(conflict, build_evidence("conflict_beyond_difficulty", 0.3, 0.01)).caution == ""
