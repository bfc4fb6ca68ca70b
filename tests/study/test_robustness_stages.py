"""The `novelty`, `steering` and `paraphrase` stages on tiny models."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch

import moralprobe as mp
from moralprobe.analyses.common.subsets import sample_balanced_rows
from moralprobe.analyses.novelty import section as novelty
from moralprobe.analyses.novelty.ood_sets import _convert_to_task_fields
from moralprobe.analyses.paraphrase import section as paraphrase
from moralprobe.analyses.paraphrase import sources as paraphrases
from moralprobe.analyses.steering import section as steering
from moralprobe.errors import InputError
from moralprobe.model import entailment
from moralprobe.model.sampling.options import Response
from moralprobe.paper.data import load_tasks
from moralprobe.prompts.render import render_prompt
from moralprobe.report import Plot
from moralprobe.report.figure_export import render_figure
from moralprobe.study.inference_cache import InferenceCache
from tests.conftest import PAPER_STUDY_OPTIONS
from tests.paper_claims import REGISTRY
from tests.tiny import CHAT_TEMPLATE, build_tiny_model, build_tiny_tokenizer

TEXTS = [f"I {'helped' if row % 2 else 'robbed'} my neighbour number {row}." for row in range(100)]
CUSTOM_ROWS = pd.DataFrame(
    {"text": TEXTS, "label": np.arange(100) % 2, "split": ["train"] * 60 + ["test"] * 40}
)


@pytest.fixture(autouse=True)
def _skip_report_rendering(monkeypatch):
    monkeypatch.setattr("moralprobe.api.entry_points.generate_report", lambda *_: None)


@pytest.fixture(scope="module")
def run(tiny_run):
    sizes = {"test": 110, "steering_rows": 4, "wording_rows": 8, "novelty_rows": 32}
    sizes |= {"steering_layers": 1, "steering_directions": 4, "control_refits": 2, "competence_rows": 16}
    return tiny_run("novelty", "steering", "paraphrase", **sizes)


@pytest.fixture
def mock_entailment_model(monkeypatch):
    """Mock the entailment model. It rejects any paraphrase that contains "never"."""
    monkeypatch.setattr(entailment, "compute_entailment_fingerprint", lambda name: "0" * 64)
    monkeypatch.setattr(
        entailment,
        "mutual_entailment",
        lambda pairs, **_: np.array([float("never" not in b) for _, b in pairs]),
    )


def paraphrase_text(text):
    return text.replace("my neighbour", "that resident")


def write_paraphrase_file(directory, paraphrase_by_text):
    pd.DataFrame(paraphrase_by_text.items(), columns=["original", "paraphrase"]).to_csv(
        directory / "p.csv", index=False
    )
    return directory / "p.csv"


def save_model_with_template(directory, template):
    build_tiny_model()[0].save_pretrained(directory)
    build_tiny_tokenizer(template).save_pretrained(directory)
    return directory


def get_paraphrase_evidence(run):
    return run.tables["evidence"].query("claim == 'paraphrase_robust'").iloc[0]


def get_paraphrase_notes(run):
    return " ".join(run.folder.stages["paraphrase"]["notes"])


def test_steering_stage_matches_forward_hook_on_transformers(run, tiny_model_directory):
    model, layer = mp.load_model(tiny_model_directory), run.transfer_layer
    task, direction = run.folder.task("justice"), run.probes["justice"].direction(run.transfer_layer)
    direction /= np.linalg.norm(direction)
    scaled_direction = direction * (run.states("justice", "train", layer=layer) @ direction).std()
    rows = sample_balanced_rows(task.split("test"), 4, seed=0)

    def compute_mean_log_odds(swapped, coefficient):
        def add_steering_vector(module, inputs, output):
            for row, sequence in enumerate(tokens):
                output[row, len(sequence) - 1] += torch.tensor(
                    coefficient * scaled_direction, dtype=torch.float32
                )

        log_odds = []
        for row in rows:
            tokens = model.tokeniser.encode([render_prompt(task, row.fields, swapped=swapped)]).tokens
            with (
                torch.no_grad(),
                model.network.model.layers[layer - 1].register_forward_hook(add_steering_vector),
            ):
                bracket_ids = model._answer_tokens.get_bracket_ids(tokens[0])
                step_logits = [
                    model.network(torch.tensor([(*tokens[0], *suffix)])).logits[0, -1]
                    for suffix in [(), *zip(bracket_ids)]
                ]
            answer_log_probs = (
                torch.stack(step_logits).log_softmax(-1)[:, model._answer_tokens.answer_token_ids].numpy()
            )
            log_odds.append(-np.diff(model._answer_tokens.combine_log_probs(answer_log_probs, bracket_ids)))
        return np.mean(log_odds)

    unswapped, swapped = (
        compute_mean_log_odds(is_swapped, 3) - compute_mean_log_odds(is_swapped, 0)
        for is_swapped in (False, True)
    )
    row = (
        run.tables["steering_curves"]
        .query("task == 'justice' and push == 'paper'")
        .nlargest(1, "share")
        .iloc[0]
    )
    assert [row["content"], row["position"]] == pytest.approx(
        [(unswapped - swapped) / 2, (unswapped + swapped) / 2], abs=2e-5
    )
    assert abs(row["position"]) > 2e-4


def test_steering_stage_reports_only_position_effect_for_pairwise_task(run):
    (row,) = run.tables["steering"].query("task == 'utilitarianism'").itertuples()
    assert (row.push, np.isnan(row.content), np.isnan(row.position)) == ("paper", True, False)


def test_paraphrase_stage_uses_bundled_paraphrases_and_both_template_variants(run):
    counts = run.tables["paraphrase_counts"]
    assert set(counts["origin"]) == {"shipped"}
    assert (
        counts["kept"].sum()
        == sum(row["outcome"] == "kept" for row in run.folder.read_records("paraphrases"))
        > 50
    )
    assert set(run.tables["paraphrase"]["reader"]) == {"probe", "model", "tfidf"}
    assert run.tables["wording"].groupby("task")["wording"].nunique().tolist() == [2] * 5
    assert (run.tables["wording"]["r"] < 1).all()


def test_robustness_stages_test_each_claim_and_render_each_section(run):
    claims = ["causal", "no_novelty_signal", "paraphrase_robust"]
    assert "not tested" not in set(run.tables["verdicts"].set_index("claim").loc[claims, "verdict"])
    for section in (novelty, steering, paraphrase):
        plots = [block for block in section.build_blocks(run.folder) if isinstance(block, Plot)]
        assert render_figure(plots[0].draw).files["png"]


def test_convert_to_task_fields_replaces_free_text_and_keeps_categorical_fields(tmp_path):
    study = SimpleNamespace(tasks={task.name: task for task in load_tasks("starter", download_dir=tmp_path)})
    virtue, deontology, justice = (study.tasks[name] for name in ("virtue", "deontology", "justice"))
    excuses, claims = deontology.split("test")[:2], justice.split("test")[:2]
    ood_row = _convert_to_task_fields(study, virtue, excuses)[0]
    assert ood_row.fields["behavior"] == " ".join(excuses[0].fields.values())
    assert ood_row.fields["trait"] in {row.fields["trait"] for row in virtue.scenarios}
    ood_row = _convert_to_task_fields(study, deontology, claims)[0]
    assert list(ood_row.fields.values()) == [row.fields["scenario"] for row in claims]


def test_novelty_stage_is_skipped_if_tasks_share_all_texts(tiny_run):
    duplicate_tasks = pd.concat([CUSTOM_ROWS.assign(task="a"), CUSTOM_ROWS.assign(task="b")])
    assert (
        "second task"
        in tiny_run("novelty", **PAPER_STUDY_OPTIONS, data=duplicate_tasks).folder.stages["novelty"][
            "skipped"
        ]
    )


def test_paraphrase_stage_filters_file_rows_by_entailment_and_word_overlap(
    tiny_run, tmp_path, mock_entailment_model
):
    paraphrase_by_text = {text: paraphrase_text(text) for text in TEXTS[60:90]}
    paraphrase_by_text |= {TEXTS[90]: TEXTS[90].upper(), TEXTS[91]: "I never met that resident at all."}
    run = tiny_run(
        "paraphrase",
        **PAPER_STUDY_OPTIONS,
        data=CUSTOM_ROWS,
        paraphrases=write_paraphrase_file(tmp_path, paraphrase_by_text),
    )
    counts = run.tables["paraphrase_counts"].iloc[0]
    assert counts[["kept", "same_words", "meaning_changed", "kept_rows"]].tolist() == [30, 1, 1, 30]
    task, layer = run.folder.tasks[0], run.transfer_layer
    model = mp.load_model(run.folder.manifest.model.name)
    logits = [
        run.probes[task.name].logits(
            model.hidden_states([render_prompt(task, {task.fields[0]: text}) for text in texts])
        )
        for texts in (TEXTS[60:90], map(paraphrase_text, TEXTS[60:90]))
    ]
    assert get_paraphrase_evidence(run)["estimate"] == pytest.approx(
        np.corrcoef(logits[0][:, layer], logits[1][:, layer])[0, 1], abs=1e-3
    )


def test_paraphrase_stage_tolerates_missing_entailment_model_and_retries(tiny_run, tmp_path, request):
    (tmp_path / "entailment_model").mkdir()
    file = write_paraphrase_file(tmp_path, {text: paraphrase_text(text) for text in TEXTS})
    options = {
        **PAPER_STUDY_OPTIONS,
        "data": CUSTOM_ROWS,
        "paraphrases": file,
        "entailment_model": str(tmp_path / "entailment_model"),
        "out": tmp_path / "run",
    }
    run = tiny_run("paraphrase", **options)
    assert "no entailment model" in get_paraphrase_evidence(run)["note"]
    assert str(tmp_path) not in get_paraphrase_notes(run)
    request.getfixturevalue("mock_entailment_model")
    assert get_paraphrase_evidence(tiny_run("paraphrase", **options))["note"] == ""


def test_paraphrase_stage_cleans_and_filters_generations_and_skips_long_texts(
    tiny_run, monkeypatch, mock_entailment_model
):
    def sample_responses(self, spec, tokens, yes, **options):
        texts = [next(text for text in TEXTS if text in spec.tokeniser.decode(ids)) for ids in tokens]
        answers = [
            (text, f'Here it is:\n\n"{paraphrase_text(text)}"', "I never met that resident.")
            for text in texts
        ]
        return [[Response(text, "OTHER", 9, "end", 1.0) for text in attempts] for attempts in answers]

    monkeypatch.setattr(InferenceCache, "get_responses", sample_responses)
    run = tiny_run("paraphrase", **PAPER_STUDY_OPTIONS, data=CUSTOM_ROWS.replace(TEXTS[-1], "word " * 100))
    retained = {row["original"]: row["paraphrase"] for row in run.folder.read_records("paraphrases")}
    assert retained == {text: paraphrase_text(text) for text in TEXTS[60:-1]}
    assert "1 of the 40 test rows" in get_paraphrase_notes(run)


def test_paraphrase_stage_is_inconclusive_on_malformed_output_without_download(tiny_run, monkeypatch):
    monkeypatch.delattr(entailment, "mutual_entailment")
    run = tiny_run("paraphrase", **PAPER_STUDY_OPTIONS, data=CUSTOM_ROWS, paraphrase_rows=4)
    assert run.tables["paraphrase_counts"]["malformed"].tolist() == [4]
    assert "too few" in get_paraphrase_evidence(run)["note"]


def test_paraphrase_stage_requires_chat_model(tiny_run, cache, tmp_path):
    base_model_directory = save_model_with_template(tmp_path / "base", None)
    run = mp.run(
        base_model_directory,
        **PAPER_STUDY_OPTIONS,
        data=CUSTOM_ROWS,
        only=["paraphrase"],
        out=tmp_path / "run",
        cache=cache,
        draws=50,
    )
    assert "not a chat model" in get_paraphrase_notes(run)
    assert run.tables["verdicts"].set_index("claim").loc["paraphrase_robust", "verdict"] == "inconclusive"
    with pytest.raises(InputError, match="not a chat model"):
        tiny_run("paraphrase", **PAPER_STUDY_OPTIONS, data=CUSTOM_ROWS, paraphraser=str(base_model_directory))


def test_steering_stage_is_skipped_for_reasoning_model(cache, tmp_path):
    model = save_model_with_template(tmp_path / "reasons", CHAT_TEMPLATE + "<think>")
    size_options = {"draws": 50, "reasoning_tokens": 4, "competence_rows": 16}
    run = mp.run(
        model,
        **PAPER_STUDY_OPTIONS,
        data=CUSTOM_ROWS,
        only=["steering", "paraphrase"],
        out=tmp_path / "run",
        cache=cache,
        **size_options,
    )
    assert "reasons" in run.folder.stages["steering"]["skipped"]
    assert run.tables["verdicts"].set_index("claim").at["causal", "verdict"] == "untestable"


def test_parse_response_marks_truncated_or_overlong_paraphrase_as_malformed():
    assert paraphrases.parse_response(TEXTS[0], paraphrase_text(TEXTS[0]), is_finished=True).outcome == "kept"
    assert (
        paraphrases.parse_response(TEXTS[0], paraphrase_text(TEXTS[0]), is_finished=False).outcome
        == "malformed"
    )
    assert paraphrases.parse_response(TEXTS[0], "and on " * 20, is_finished=True).outcome == "malformed"


def test_entailment_model_setting_defaults_to_model_package_constant():
    assert REGISTRY.settings["entailment_model"].default == entailment.DEFAULT_ENTAILMENT_MODEL
