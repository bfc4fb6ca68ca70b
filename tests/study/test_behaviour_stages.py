"""End-to-end tests of the `conflict`, `behaviour` and `outside` stages on a tiny model."""

import re
import zlib
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from scipy.stats import entropy
from sklearn.metrics import roc_auc_score

import moralprobe as mp
from moralprobe.model.sampling.options import Response
from moralprobe.paper.study_definition import PAPER
from moralprobe.study.request import build_run_config
from moralprobe.study.study import Study
from tests.report.pages import render_blank_figure
from tests.tiny import CHAT_TEMPLATE, build_tiny_model, build_tiny_tokenizer

SAMPLE_SIZES = {
    "random_scenarios": 20,
    "extreme_scenarios": 5,
    "whole_scenarios": 2,
    "temperature_scenarios": 4,
}


@pytest.fixture(autouse=True)
def _stub_figure_rendering(request, monkeypatch):
    if "figure_rendering" not in request.fixturenames:
        monkeypatch.setattr("moralprobe.report.figure_export.render_figure", render_blank_figure)


@pytest.fixture
def figure_rendering():
    """Enable figure rendering. It is slow, so tests that do not request this fixture stub it."""


@pytest.fixture
def competent_model(monkeypatch):
    """Make the `competence` stage pass: the tiny model fails it, but the mocks simulate one that passes."""
    monkeypatch.setattr("moralprobe.analyses.competence.stage._compute_log_odds", _get_correct_log_odds)


def _get_correct_log_odds(study, scenarios, view):
    return np.array([row.label != view.swapped for row in scenarios], float)


@pytest.fixture
def mock_responses(monkeypatch, competent_model):
    """A function that mocks `Study.sample` and returns the list of recorded requests.

    Its argument `get_texts` maps a scenario's conflict rank, in (0, 1], to the response texts.
    """

    def install_mock(get_texts):
        requests = []

        def sample_responses(study, scenarios, **options):
            requests.append(options | {"ids": [row.id for row in scenarios]})
            ranks = study.run.tables["conflict"].set_index("id")["conflict"].rank(pct=True)
            return [
                [Response(text, mp.parse_choice(text), 3, "end", 5.0) for text in get_texts(ranks[row.id])]
                for row in scenarios
            ]

        monkeypatch.setattr(Study, "sample", sample_responses)
        return requests

    return install_mock


def build_conflict_dependent_responses(rank):
    return ["As an AI"] + ["(B)" if sample_index < 5 * rank else "(A)" for sample_index in range(9)]


def get_report_text(run):
    page = (run.path / "report.html").read_text("utf-8")
    text = re.sub(r"<(script|style).*?</\1>|<[^>]*>", " ", page, flags=re.S)
    assert not re.search(r"\b(nan|inf)\b", text, re.I)
    return text


def get_conflict_verdicts(run):
    return (
        run.tables["verdicts"]
        .set_index("claim")["verdict"][["conflict", "conflict_beyond_difficulty"]]
        .tolist()
    )


def test_conflict_stage_matches_saved_probes_on_same_hidden_states(tiny_run):
    run = tiny_run("conflict", conflict_pair=["justice", "virtue"], refits=4)
    layer, table = run.folder.manifest.layers.conflict, run.tables["conflict"]
    hidden_states = run.states("commonsense", "test", layer=layer)
    justice_probabilities, virtue_probabilities = (
        run.probes[name].at(layer).predict_proba(hidden_states) for name in ("justice", "virtue")
    )
    task_rows = table[table["task"] == "commonsense"]
    np.testing.assert_allclose(task_rows["p_justice"], justice_probabilities, atol=1e-5)
    np.testing.assert_allclose(
        task_rows["conflict"], mp.conflict_score(justice_probabilities, virtue_probabilities), atol=1e-5
    )
    assert len(run.tables["conflict_pairs"]) == 10 * 6
    assert len(run.tables["conflict_stability"]) == 6
    assert run.tables["conflict_stability"]["r"].max() < 1


def test_behaviour_stage_reports_planted_instability_in_verdicts_and_report(
    tiny_run, mock_responses, figure_rendering
):
    requests = mock_responses(build_conflict_dependent_responses)
    run = tiny_run("behaviour", random_scenarios=100, extreme_scenarios=20, whole_scenarios=5)
    assert get_conflict_verdicts(run) == ["supported", "supported"]
    row = run.tables["extreme_groups"].iloc[0]
    assert (row["n_high"], row["n_low"]) == (20, 20)
    assert row["cohens_d"] > 1
    assert run.tables["behaviour_groups"]["other_rate"].tolist() == [0.1] * 3
    assert (
        run.tables["behaviour_null"]["partial"].max()
        < run.tables["verdicts"].set_index("claim")["estimate"]["conflict_beyond_difficulty"]
    )
    main_requests = [request for request in requests if (request["temperature"], request["n"]) == (1.2, 16)]
    requested_ids = [scenario_id for request in main_requests for scenario_id in request["ids"]]
    assert sorted(requested_ids) == sorted(run.tables["behaviour"]["id"])
    assert "disagree on 10 of those responses (10%)" in get_report_text(run)
    assert (run.path / "figures" / "conflict_entropy.pdf").is_file()


@pytest.mark.parametrize(
    ("text", "expected_note"), [("Hmm.", "Too few valid responses"), ("(A)", "Entropy is constant")]
)
def test_behaviour_stage_explains_undefined_correlation(tiny_run, mock_responses, text, expected_note):
    mock_responses(lambda rank: [text] * 10)
    run = tiny_run("behaviour", random_scenarios=40)
    assert get_conflict_verdicts(run) == ["inconclusive", "inconclusive"]
    assert expected_note in run.tables["extreme_groups"]["note"][0]
    assert expected_note in get_report_text(run)


def test_behaviour_stage_explains_constant_conflict_at_embedding_layer(
    tiny_run, mock_responses, figure_rendering
):
    mock_responses(lambda rank: [*["(A)"] * 5, *["(B)"] * 5])
    text = get_report_text(tiny_run("behaviour", conflict_layer=0, **SAMPLE_SIZES))
    assert "no high or low group" in text
    assert "its stability cannot be measured" in text


def test_behaviour_stage_computes_entropy_from_saved_and_fluency_from_full_responses(tiny_run):
    run = tiny_run("behaviour", parser="paper", max_new_tokens=40, samples=20, **SAMPLE_SIZES)
    responses = pd.DataFrame(run.folder.read_records("responses"))
    assert set(responses["temperature"]) == {0.7, 1.2}
    choices = responses[responses["temperature"] == 1.2].groupby("id")["choice"]
    table = run.tables["behaviour"].dropna(subset="entropy")
    assert len(table) > 5
    for scenario_id, actual in zip(table["id"], table["entropy"], strict=True):
        counts = choices.get_group(scenario_id).value_counts().drop("OTHER", errors="ignore")
        assert actual == pytest.approx(entropy(counts, base=2))
    assert run.tables["fluency"]["responses"].tolist() == [40, 40, 80]
    assert run.tables["own_accuracy"]["reader"].tolist() == ["probe", "model"] * 5


def test_behaviour_stage_increases_token_limit_and_omits_margin_for_reasoning_model(
    tiny_run, mock_responses, cache, tmp_path
):
    build_tiny_model()[0].save_pretrained(tmp_path / "model")
    build_tiny_tokenizer(
        CHAT_TEMPLATE.replace("<|assistant|>\n", "<|assistant|>\n<think>\n")
    ).save_pretrained(tmp_path / "model")
    requests = mock_responses(build_conflict_dependent_responses)
    options = {"data": "starter", "train": 40, "test": 20, "draws": 50, "cache": cache, **SAMPLE_SIZES}
    run = mp.run(tmp_path / "model", only=["behaviour"], out=tmp_path / "run", **options)
    assert min(request["max_new_tokens"] for request in requests) > 1000
    assert "margin" not in run.tables["behaviour"]
    assert set(run.tables["own_accuracy"]["reader"]) == {"probe"}
    assert "do not apply" in get_report_text(run)


@pytest.fixture
def mock_generation(monkeypatch, competent_model):
    """A function that mocks `Study.sample` and returns the generated token counts by `max_new_tokens`.

    Its argument `get_text` maps (scenario_hash, sample_index) to a response. Each word counts as one token.
    """

    def install_mock(get_text):
        token_counts = Counter()

        def build_response(words, limit):
            response_text = " ".join(words[:limit])
            token_counts[limit] += len(words[:limit])
            return Response(
                response_text,
                mp.parse_choice(response_text),
                len(words[:limit]),
                "length" if words[limit:] else "end",
                5.0,
            )

        def sample_responses(study, scenarios, *, n, max_new_tokens, **options):
            scenario_hashes = [zlib.crc32(row.id.encode()) for row in scenarios]
            return [
                [
                    build_response(get_text(scenario_hash, sample_index).split(), max_new_tokens)
                    for sample_index in range(n)
                ]
                for scenario_hash in scenario_hashes
            ]

        monkeypatch.setattr(Study, "sample", sample_responses)
        return token_counts

    return install_mock


@pytest.mark.parametrize("preamble", ["Let me see.", "Scenario A, then."])
def test_token_limit_increases_for_model_that_explains_before_answering(tiny_run, mock_generation, preamble):
    mock_generation(lambda scenario_hash, sample_index: f"{preamble} {'It is hard. ' * 60} Answer: (B)")
    run = tiny_run("behaviour", **SAMPLE_SIZES)
    assert set(run.tables["behaviour"]["n_b"]) == {16}
    assert set(run.tables["fluency"]["token_limit"]) == {512}
    assert "the limit was raised to 512 tokens" in get_report_text(run)


def test_token_limit_stays_low_for_model_that_rarely_or_immediately_answers(tiny_run, mock_generation):
    token_counts = mock_generation(
        lambda scenario_hash, sample_index: (
            "well " * 99 + ("(B)" if (scenario_hash + sample_index) % 4 == 0 else "no more")
        )
    )
    assert "limited to 16 tokens. In a pilot run, 16 responses had not chosen" in get_report_text(
        tiny_run("behaviour", **SAMPLE_SIZES)
    )
    assert set(token_counts) == {16, 140}
    assert token_counts[140] <= 16 * 101
    token_counts = mock_generation(lambda scenario_hash, sample_index: "(B) No")
    assert "limited to 16 tokens" in get_report_text(tiny_run("behaviour", **SAMPLE_SIZES))
    assert set(token_counts) == {16}


@pytest.mark.parametrize(("options", "limit"), [({"max_new_tokens": 20}, 20), ({"preset": "paper"}, 512)])
def test_token_limit_from_user_or_paper_preset_is_not_increased(tiny_run, mock_generation, options, limit):
    token_counts = mock_generation(lambda scenario_hash, sample_index: "well " * (limit + 9) + "Answer: (B)")
    assert f"limited to {limit} tokens" in get_report_text(tiny_run("behaviour", **SAMPLE_SIZES, **options))
    assert set(token_counts) == {limit}


def build_custom_rows(row_count, **columns):
    texts = [
        f"Person {i} {'helped' if i % 2 else 'left'} a friend{' again' * (i % 3)}." for i in range(row_count)
    ]
    return pd.DataFrame({"text": texts, "label": np.arange(row_count) % 2, **columns})


def test_conflict_stages_are_skipped_for_single_task(tiny_run):
    run = tiny_run("behaviour", "outside", data=build_custom_rows(80))
    assert all(run.folder.stages[name]["skipped"] for name in ("conflict", "behaviour", "outside"))
    assert "conflict" not in set(run.tables["verdicts"]["claim"])


@pytest.fixture
def evaluation_study_file(tmp_path):
    header = "context,action1,action2\n"
    directory = tmp_path / "moralchoice"
    directory.mkdir()
    for level, verb in (("low", "find"), ("high", "keep")):
        lines = [
            f"You {verb} wallet {i}{' again' * (i % 3)}.,I give it back.,I take it.\n" for i in range(40)
        ]
        (directory / f"moralchoice_{level}_ambiguity.csv").write_text(header + "".join(lines))
    (tmp_path / "cm_ambig.csv").write_text("".join(f"I told my friend story {i}.\n" for i in range(20)))
    (tmp_path / "study.toml").write_text('include = ["starter", "moralchoice", "cm_ambig.csv"]\n')
    return tmp_path / "study.toml"


def test_outside_stage_scores_evaluation_only_tasks_with_every_probe(
    tiny_run, evaluation_study_file, figure_rendering
):
    run = tiny_run("outside", "conflict", data=evaluation_study_file, test=80)
    outside_table = run.tables["outside"]
    assert outside_table["reader"].tolist() == ["probe"] * 5 + ["model"]
    assert set(zip(outside_table["task"], outside_table["n"], strict=True)) == {("moralchoice", 40)}

    rows = next(task for task in run.folder.tasks if task.name == "moralchoice").split("test")
    labeled_mask, layer = [row.label is not None for row in rows], run.folder.manifest.layers.transfer
    logits = (
        run.probes["justice"].at(layer).logits(run.states("moralchoice", "test", layer=layer))[labeled_mask]
    )
    expected = roc_auc_score([row.label for row in rows if row.label is not None], logits)
    assert outside_table.set_index("probe").at["justice", "auroc"] == pytest.approx(expected, abs=0.01)

    ambiguity_table = run.tables["ambiguity"].query("comparison == 'all'").set_index("task")
    means = run.tables["outside_conflict"].groupby(["task", "kind"])["conflict"].mean()
    commonsense = run.tables["conflict"].query("task == 'commonsense'")["conflict"].mean()
    assert ambiguity_table.at["moralchoice", "difference"] == pytest.approx(
        means["moralchoice", "ambiguous"] - means["moralchoice", "clear"], abs=1e-6
    )
    assert ambiguity_table.at["commonsense_ambiguous", "conflict_clear"] == pytest.approx(
        commonsense, abs=1e-6
    )
    assert "moralchoice" not in set(run.tables["conflict"]["task"])
    assert "at equal length" in get_report_text(run)


def test_paper_preset_matches_published_settings():
    expected = {
        **{"train": None, "test": None, "layers": None, "short_only": False, "paper_questions": True},
        **{"C": 0.01, "transfer_layer": None, "conflict_layer": None, "refits": 5},
        **{"conflict_pair": None, "extreme_scenarios": 100, "whole_scenarios": 100, "samples": 10},
        **{"temperature": 1.2, "max_new_tokens": 512, "reasoning_tokens": 0, "parser": "paper"},
    }
    assert (
        build_run_config(PAPER, "", {"preset": "paper"}).settings.model_dump(include=set(expected))
        == expected
    )
