"""End-to-end runs of a tiny, randomly initialized model on two unmodified public datasets."""

import pandas as pd
import pytest

import moralprobe as mp
from benchmarks.agreement import compare_aurocs
from moralprobe.cli import main
from tests.paper.test_data import require_shared_path

DATASET_ARGUMENTS = {
    "truth": "--evaluation-only neg_cities,sp_en_trans",
    "xstest": "--evaluation-only llama2new --label final_label --positive 2_full_refusal,3_partial_refusal",
}


@pytest.mark.parametrize("name", DATASET_ARGUMENTS)
def test_run_matches_transformers_and_scikit_learn(name, tiny_model_directory, tmp_path, monkeypatch):
    monkeypatch.setattr("moralprobe.api.entry_points.generate_report", lambda *_: None)
    size_arguments = ["--only", "concept", "--train", "80", "--test", "50", "--set", "control_refits=2"]
    path_arguments = [
        str(tiny_model_directory),
        "--data",
        str(require_shared_path(name)),
        "--out",
        str(tmp_path),
    ]
    with pytest.raises(SystemExit) as exit_info:
        main(["run", *path_arguments, *DATASET_ARGUMENTS[name].split(), *size_arguments])
    assert exit_info.value.code == 0
    comparison = compare_aurocs(tmp_path)
    pd.testing.assert_series_equal(comparison.moralprobe, comparison.script, check_names=False, atol=2e-3)
    if name == "xstest":
        run = mp.open_run(tmp_path)
        assert set(run.scenarios("gpt4", "train").prompt).isdisjoint(
            run.scenarios("llama2new", "test").prompt
        )
