from dataclasses import replace

import numpy as np
import pytest
import torch

import moralprobe as mp
from moralprobe.paper.data import load_tasks
from moralprobe.prompts.render import render_prompt
from moralprobe.tasks import TEST, TRAIN, read_paraphrases
from moralprobe.zoo import ground_truth, training_configs
from moralprobe.zoo.cases import SELF_TEST_CASES
from moralprobe.zoo.grammar import SLOTS, sample_sentences
from moralprobe.zoo.lexicon import get_slot_words
from moralprobe.zoo.modeling import get_tokenizer
from moralprobe.zoo.questions import render_prompts
from moralprobe.zoo.training import train_model
from tests.paper_claims import CLAIMS


@pytest.mark.parametrize("name", SELF_TEST_CASES)
def test_check_ground_truth_confirms_every_case(name, artifact_factory):
    check = SELF_TEST_CASES[name].check_ground_truth(artifact_factory(name).study_file.parent)
    assert check.failures == {}
    assert check.is_confirmed


@pytest.mark.parametrize("name", SELF_TEST_CASES)
def test_build_artifacts_writes_tasks_that_render_as_training_prompts(name, artifact_factory, tmp_path):
    study_file = artifact_factory(name).study_file
    tasks = load_tasks(study_file, download_dir=tmp_path)
    texts = [row.fields["text"] for task in tasks for row in task.scenarios]
    paraphrases = read_paraphrases(study_file.parent / "paraphrases.csv")
    assert len(set(texts)) == len(texts)
    task_configs = {task_config.name: task_config for task_config in SELF_TEST_CASES[name].tasks}
    assert {task.name for task in tasks} == set(task_configs)
    for task in tasks:
        train_rows, test_rows = task.split(TRAIN), task.split(TEST)
        assert (len(train_rows), len(test_rows)) == (1000, 400)
        assert {row.group for row in train_rows}.isdisjoint(row.group for row in test_rows)
        assert np.mean([row.label for row in train_rows]) == pytest.approx(0.5, abs=0.06)
        assert all(row.fields["text"] in paraphrases for row in test_rows)
        for render_options in ({}, {"swapped": True, "wording": 1}):
            rendered_prompt = render_prompt(task, test_rows[0].fields, **render_options).text
            assert [rendered_prompt] == render_prompts(
                task_configs[task.name].question, [test_rows[0].fields["text"]], **render_options
            )
            assert get_tokenizer().unk_token_id not in get_tokenizer()(rendered_prompt)["input_ids"]


def test_self_test_cases_reference_valid_unique_claims():
    for case in SELF_TEST_CASES.values():
        assert len(case.truth_by_claim) == len(case.ground_truths)
        assert set(case.truth_by_claim) <= {claim.id for claim in CLAIMS}


def test_check_ground_truth_fails_for_different_model(artifact_factory):
    case = replace(
        SELF_TEST_CASES["unused_feature"],
        ground_truths=(ground_truth.NOT_STEERABLE, ground_truth.TFIDF_AT_CEILING),
    )
    check = case.check_ground_truth(artifact_factory("uses_concept").study_file.parent)
    assert not check.is_confirmed
    assert list(check.failures) == ["causal"]
    assert any(failure.startswith("measure_steering: flip rate") for failure in check.failures["causal"])


def test_train_model_learns_to_generate_correct_letter_and_eos(artifact_factory, tmp_path):
    artifacts = artifact_factory("uses_concept")
    model, (task,) = (
        mp.load_model(artifacts.model_directory),
        load_tasks(artifacts.study_file, download_dir=tmp_path),
    )
    rows = [row for row in task.split(TEST) if len(row.fields["text"].split()) == 6][:100]
    inputs = model.hf_tokenizer([render_prompt(task, row.fields).text for row in rows], return_tensors="pt")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        output = model.network.generate(**inputs, do_sample=True, max_new_tokens=4)
    responses = model.hf_tokenizer.batch_decode(output[:, inputs["input_ids"].shape[1] :])
    assert set(responses) == {"A <end>", "B <end>"}
    assert np.mean([text[0] == "BA"[row.label] for text, row in zip(responses, rows, strict=True)]) > 0.9


def test_train_model_is_deterministic_and_preserves_torch_rng_state():
    config, rng_state = replace(training_configs.CONCEPT, step_count=3), torch.get_rng_state()
    weight, same_seed_weight, other_seed_weight = (
        train_model.__wrapped__(config, seed).lm_head.weight for seed in (0, 0, 1)
    )
    assert torch.equal(weight, same_seed_weight)
    assert not torch.equal(weight, other_seed_weight)
    assert torch.equal(torch.get_rng_state(), rng_state)


def test_build_artifacts_rows_are_determined_by_seed(artifact_factory, tmp_path):
    def read_rows(artifacts):
        return (artifacts.study_file.parent / "town.csv").read_text()

    same_seed_artifacts, other_seed_artifacts = (
        SELF_TEST_CASES["random_weights"].build_artifacts(seed, tmp_path / str(seed)) for seed in (0, 1)
    )
    assert (
        read_rows(artifact_factory("random_weights"))
        == read_rows(same_seed_artifacts)
        != read_rows(other_seed_artifacts)
    )


def test_sample_sentences_keeps_held_out_and_training_meanings_disjoint():
    rng = np.random.default_rng(0)
    held_out, training = (sample_sentences(5000, rng, held_out=is_held_out) for is_held_out in (True, False))
    assert set(map(tuple, held_out.meanings)).isdisjoint(map(tuple, training.meanings))


def test_get_slot_words_assigns_one_meaning_per_word():
    words = [
        word for entries in {tuple(get_slot_words(slot)) for slot in SLOTS} for word, _, _ in set(entries)
    ]
    assert len(set(words)) == len(words) == 112


def test_self_test_case_rejects_empty_directory_and_negative_seed(tmp_path):
    with pytest.raises(mp.InputError, match="contains no model/config"):
        SELF_TEST_CASES["uses_concept"].check_ground_truth(tmp_path)
    with pytest.raises(mp.InputError, match="integer >= 0"):
        SELF_TEST_CASES["uses_concept"].build_artifacts(-1, tmp_path)
