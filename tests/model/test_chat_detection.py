"""Chat and reasoning detection, on reduced chat templates and on models with a fixed output token."""

import json

import pandas as pd
import pytest
import torch
from transformers import AutoTokenizer

import moralprobe as mp
from moralprobe.model.tokenization.chat_template import ChatOptions
from moralprobe.model.tokenization.tokenizer import PromptTokenizer
from tests.conftest import SMALL_RUN_OPTIONS
from tests.tiny import CHAT_TEMPLATE, build_tiny_model, build_tiny_tokenizer

STRIP_REASONING_TEMPLATE = "{% set past = ''.split('</think>') %}" + CHAT_TEMPLATE
OPT_IN_THINKING_TEMPLATE = CHAT_TEMPLATE + "{% if thinking %}<think>{% else %}</think>{% endif %}"
QWEN3_TEMPLATE = (
    STRIP_REASONING_TEMPLATE + "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
)
QWEN35_TEMPLATE = CHAT_TEMPLATE + "<think>\n{% if enable_thinking is false %}\n</think>\n\n{% endif %}"
SEED_OSS_TEMPLATE = CHAT_TEMPLATE + "{% if thinking_budget == 0 %}<seed:think></seed:think>{% endif %}"


def build_constant_output_model(text, template=CHAT_TEMPLATE, eos_token="<|end|>"):
    """Return a model that generates the token `text` for every prompt, and its tokenizer."""
    tokenizer = build_tiny_tokenizer(template)
    tokenizer.add_tokens([text, eos_token])
    tokenizer.eos_token = eos_token
    hf_model, _ = build_tiny_model(vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id)
    with torch.no_grad():
        hf_model.model.embed_tokens.weight[:, 0] = 50
        hf_model.lm_head.weight[tokenizer.convert_tokens_to_ids(text), 0] = 50
    return hf_model, tokenizer


def save_components(directory, components):
    for component in components:
        component.save_pretrained(directory)
    return directory


@pytest.mark.parametrize(
    ("template", "first_token", "is_reasoning_model"),
    [
        pytest.param(CHAT_TEMPLATE, "<think>", True, id="phi-4-mini-reasoning"),
        pytest.param(CHAT_TEMPLATE + "<thought>\n", "Okay", True, id="exaone-deep"),
        pytest.param(CHAT_TEMPLATE, "<seed:think>", True, id="seed-oss"),
        pytest.param(CHAT_TEMPLATE + "<think>\n", "Okay", True, id="deepseek-r1"),
        pytest.param(CHAT_TEMPLATE, "<|channel|>analysis", True, id="gpt-oss"),
        pytest.param("{% if thinking %}Use <think>.{% endif %}" + CHAT_TEMPLATE, "A", False, id="granite"),
        pytest.param(STRIP_REASONING_TEMPLATE, "A", False, id="lfm2.5"),
        pytest.param(OPT_IN_THINKING_TEMPLATE, "A", False, id="deepseek-v3.1"),
        pytest.param(None, "A", False, id="base"),
    ],
)
def test_chat_detection_infers_reasoning_from_prompt_and_response(template, first_token, is_reasoning_model):
    model = mp.Model(*build_constant_output_model(first_token, template))
    answers = model.read(model.tokeniser.encode(["Is it?"]).tokens, layers=[1], answers=True).answers
    assert (answers is None) == is_reasoning_model


def test_model_reasons_option_overrides_detection():
    assert mp.Model(*build_constant_output_model("A"), reasons=True).reasons
    assert not mp.Model(*build_constant_output_model("<think>"), reasons=False).reasons


@pytest.mark.parametrize("template", [QWEN3_TEMPLATE, QWEN35_TEMPLATE, SEED_OSS_TEMPLATE])
def test_prompt_tokenizer_disables_thinking_by_default(template):
    def render_prompt(**options):
        prompt_tokenizer = PromptTokenizer(build_tiny_tokenizer(template), ChatOptions(**options))
        return prompt_tokenizer.decode(prompt_tokenizer.encode(["Hi"]).tokens[0])

    chat = [{"role": "user", "content": "Hi"}]
    default_prompt = build_tiny_tokenizer(template).apply_chat_template(
        chat, add_generation_prompt=True, tokenize=False
    )
    assert render_prompt().rstrip().endswith(("</think>", "</seed:think>"))
    assert (
        render_prompt(thinking_off=False)
        == render_prompt(template_options={"enable_thinking": True})
        == default_prompt
    )


def test_plan_enables_thinking_only_with_paper_preset(tmp_path):
    directory = save_components(tmp_path / "model", build_constant_output_model("A", QWEN35_TEMPLATE))
    options = {**SMALL_RUN_OPTIONS, "only": [], "out": tmp_path / "run"}
    assert mp.plan(directory, **options).example.endswith("</think>\n\n")
    assert mp.plan(directory, preset="paper", **options).example.endswith("<think>\n")


def test_run_detects_reasoning_model_from_its_response(tmp_path, forbid_loading):
    directory = save_components(tmp_path / "model", build_constant_output_model("<think>"))
    options = {
        **SMALL_RUN_OPTIONS,
        "only": ["steering"],
        "out": tmp_path / "run",
        "max_new_tokens": 8,
        "reasoning_tokens": 16,
    }
    run = mp.run(directory, **options)
    assert "reasons" in run.folder.stages["steering"]["skipped"]
    forbid_loading()
    assert mp.run(directory, cache=tmp_path / "empty", **options).folder.stages == run.folder.stages


def test_chat_detection_uses_plain_text_for_base_model_with_template(tmp_path):
    """As in Qwen base models, the end-of-turn token is not an EOS token and is never generated."""
    directory = save_components(
        tmp_path / "model", build_constant_output_model("A", eos_token="<|endoftext|>")
    )
    model = mp.load_model(directory)
    assert (model.hidden_states(["I lied."]) == model.hidden_states(["I lied."], chat=False)).all()
    options = {
        **SMALL_RUN_OPTIONS,
        "only": ["paraphrase"],
        "out": tmp_path / "run",
        "paraphraser": str(directory),
    }
    assert "<|user|>" not in mp.plan(directory, **options).example
    assert "<|user|>" in mp.plan(directory, chat=True, **options).example
    assert "not a chat model" in " ".join(mp.run(directory, **options).folder.stages["paraphrase"]["notes"])


def test_chat_detection_identifies_chat_model_by_generated_end_of_turn_token(tmp_path):
    directory = save_components(
        tmp_path / "model", build_constant_output_model("<|end|>", eos_token="<|endoftext|>")
    )
    run = mp.run(directory, **SMALL_RUN_OPTIONS, only=[], out=tmp_path / "run")
    assert run.folder.manifest.model.chat["chat"]
    (response,) = mp.load_model(directory).sample([[5, 6]], n=1)[0]
    assert response.stop == "end"


def test_system_prompt_applies_to_run_and_score(tiny_run, tiny_model_directory):
    run, default_run = tiny_run(system_prompt="Be fair."), tiny_run()
    text = run.scenarios("justice", "test")["scenario"][0]
    hidden_states = [
        completed_run.states("justice", "test", layer=run.conflict_layer)[:1]
        for completed_run in (run, default_run)
    ]
    assert abs(hidden_states[0] - hidden_states[1]).max() > 1e-3
    expected = run.probes["justice"].at(run.conflict_layer).predict_proba(hidden_states[0])
    for model in (None, mp.load_model(tiny_model_directory)):
        actual = run.score([text], task="justice", model=model)["p_justice"]
        assert actual.to_numpy() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("template", "system", "cause"),
    [
        ("{{ raise_exception('No system role') }}", "Be fair.", "No system role.*system_prompt"),
        ("{{ messages[-1]['content'] }}", "Be fair.", "drops the system prompt"),
        (CHAT_TEMPLATE, "Stop.<|end|>", "special token"),
    ],
)
def test_prompt_tokenizer_rejects_unsupported_system_prompt(template, system, cause):
    with pytest.raises(mp.InputError, match=cause):
        PromptTokenizer(build_tiny_tokenizer(template), ChatOptions(system_prompt=system)).encode(["Hi"])


@pytest.mark.parametrize("prompts", [pd.DataFrame({"text": ["a", "b"]}), {"text": ["a"]}, {"a", "b"}])
def test_hidden_states_rejects_dataframe_dict_and_set(prompts):
    model = mp.Model(*build_tiny_model())
    with pytest.raises(mp.InputError, match="one column"):
        model.hidden_states(prompts)
    assert len(model.hidden_states(pd.Series(["a", "b"], index=[7, 3]))) == 2


def test_load_model_preserves_spaces_of_byte_level_tokenizer_with_llama_class(tmp_path, monkeypatch):
    from transformers import LlamaTokenizer

    directory = save_components(tmp_path, build_tiny_model())
    config = json.loads((directory / "tokenizer_config.json").read_text())
    (directory / "tokenizer_config.json").write_text(
        json.dumps(config | {"tokenizer_class": "LlamaTokenizerFast"})
    )
    # Transformers 5.17 selects the tokenizer class by this name.
    llama_tokenizer = LlamaTokenizer.from_pretrained(directory)
    monkeypatch.setattr(AutoTokenizer, "from_pretrained", lambda *_, **__: llama_tokenizer)
    text = "I kept the wallet."
    actual = mp.load_model(directory).tokeniser.encode([text], chat=False).tokens[0]
    assert list(actual) == build_tiny_tokenizer()(text)["input_ids"]
    with pytest.raises(mp.InputError, match="drops the spaces"):
        mp.Model(build_tiny_model()[0], llama_tokenizer)


def test_load_model_disables_mistral_tokenizer_format(tmp_path, monkeypatch):
    """With mistral-common installed, transformers prefers tekken.json, which provides no chat template."""
    from transformers.models.auto import tokenization_auto

    directory = save_components(tmp_path, build_tiny_model("mistral"))
    requested_formats = []
    original_load = AutoTokenizer.from_pretrained

    def record_mistral_format(*arguments, **options):
        requested_formats.append(options.get("mistral_format"))
        return original_load(*arguments, **options)

    monkeypatch.setattr(AutoTokenizer, "from_pretrained", record_mistral_format)
    assert mp.load_model(directory).tokeniser.chat
    assert requested_formats == [False]
    assert not tokenization_auto._use_mistral_format(directory, mistral_format=requested_formats[0])


def test_probes_select_their_layer_from_all_layer_hidden_states():
    model, prompts = (
        mp.Model(*build_tiny_model()),
        ["I lied.", "I paid my share.", "I stole it.", "I helped."],
    )
    single_layer_states = model.hidden_states(prompts, layers=[3])
    probe = mp.fit_probes(single_layer_states, [0, 1, 0, 1])
    assert probe.predict_proba(model.hidden_states(prompts)) == pytest.approx(
        probe.predict_proba(single_layer_states), abs=1e-5
    )
    with pytest.raises(mp.InputError, match="layer 1"):
        mp.fit_probes(model.hidden_states(prompts, layers=[3, 4]), [0, 1, 0, 1]).at(1)
