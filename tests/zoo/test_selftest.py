import pandas as pd
import pytest

import moralprobe as mp
from moralprobe.cli import main
from moralprobe.cli.summary import print_selftest_summary
from moralprobe.zoo.selftest import QUICK_CASE_NAMES, classify_verdict


def test_selftest_quick_verdicts_match_ground_truth(tmp_path, capfd):
    with pytest.raises(SystemExit) as exit_info:
        main(["selftest", "--quick", "--out", str(tmp_path)])
    stdout = capfd.readouterr().out
    assert exit_info.value.code == 0
    assert "not confirmed" not in stdout
    runs = {name: mp.open_run(tmp_path / name / "run") for name in QUICK_CASE_NAMES}
    verdicts = {name: run.tables["verdicts"].set_index("claim")["verdict"] for name, run in runs.items()}
    assert (verdicts["uses_concept"]["causal"], verdicts["random_weights"]["causal"]) == (
        "supported",
        "untestable",
    )
    # The causal claim is refuted on most seeds. On seed 0 its confidence interval is too wide for that.
    steering_table = runs["unused_feature"].tables["steering"].set_index("push")
    assert verdicts["unused_feature"]["causal"] in ("not supported", "inconclusive")
    assert abs(steering_table.at["chosen", "content"]) < 0.1 < 3 < steering_table.at["patch", "content_low"]
    random_weights_verdicts = verdicts["random_weights"]
    assert "supported" not in set(random_weights_verdicts[["decodable", "entangled", "differentiated"]])
    assert random_weights_verdicts["no_novelty_signal"] != "not supported"
    assert all(name in stdout and run.report.is_file() for name, run in runs.items())


@pytest.mark.parametrize(
    ("truth", "verdict", "expected"),
    [
        (True, "supported", "right"),
        (False, "supported", "wrong"),
        (True, "not supported", "wrong"),
        ("untestable", "not supported", "wrong"),
        (False, "untestable", "undecided"),
        (True, "inconclusive", "undecided"),
    ],
)
def test_classify_verdict_returns_expected_outcome(truth, verdict, expected):
    assert classify_verdict(truth, verdict) == expected


def test_selftest_command_fails_on_incorrect_verdict():
    with pytest.raises(SystemExit, match="a verdict is wrong"):
        print_selftest_summary(pd.DataFrame({"outcome": ["right", "wrong"]}))


def test_selftest_rejects_unknown_case_and_non_empty_directory(tmp_path):
    with pytest.raises(mp.InputError, match="Choose from: uses_concept"):
        mp.selftest(["lion"])
    (tmp_path / "mine.txt").touch()
    with pytest.raises(mp.InputError, match="not empty"):
        mp.selftest(out=tmp_path)
