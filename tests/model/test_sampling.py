from collections import Counter

import numpy as np
import pytest
import torch
from scipy import stats
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from moralprobe.errors import InputError
from moralprobe.model.model import Model
from moralprobe.model.sampling import block_allocator, sampler, scheduler
from moralprobe.model.sampling.options import SamplingOptions
from moralprobe.model.sampling.token_sampling import create_sample_rng, sample_tokens
from moralprobe.model.spec import inspect_model, load_model
from moralprobe.prompts.choices import parse_choice
from moralprobe.prompts.prompt import Prompt
from tests.model import oracle
from tests.tiny import (
    ARCHITECTURES,
    CHAT_TEMPLATE,
    PADDED_BATCH_ARCHITECTURES,
    build_tiny_model,
    save_tiny_model,
)

TOKENS = oracle.build_branching_tokens()


@pytest.fixture
def finished_sequences(monkeypatch):
    """Every finished `SequenceState`. Unlike a `Response`, it contains the token ids."""
    sequences, original_finish = [], sampler.Sampler._finish_sequence

    def record_sequence(instance, sequence, stop_reason):
        original_finish(instance, sequence, stop_reason)
        sequences.append(sequence)

    monkeypatch.setattr(sampler.Sampler, "_finish_sequence", record_sequence)
    return sequences


def build_frequent_eos_model(architecture="llama", **config):
    """Return a model in which every 16th token id is an EOS token, so that response lengths vary."""
    hf_model, tokenizer = build_tiny_model(architecture, **{"num_hidden_layers": 2, **config})
    hf_model.generation_config.eos_token_id = list(range(1, len(tokenizer), 16))
    return Model(hf_model, tokenizer)


def restrict_vocabulary(model, texts):
    """Mask all logits of `model` except those of the first token of each string in `texts`."""
    bias = torch.full((model.decoder_adapter.vocab_size,), -torch.inf)
    bias[[model.hf_tokenizer.encode(text, add_special_tokens=False)[0] for text in texts]] = 0
    model.network.lm_head.register_forward_hook(lambda _, __, logits: logits + bias)
    return model


def build_scripted_model(text, template=CHAT_TEMPLATE):
    """Return a model that generates `text` and then EOS. It supports one prompt only."""
    hf_model, tokenizer = build_tiny_model(num_hidden_layers=1)
    tokenizer.chat_template = template
    scripted_ids = iter([*tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_token_id])
    logit_biases = 100 * torch.eye(len(tokenizer))
    hf_model.lm_head.register_forward_hook(lambda _, __, logits: logits + logit_biases[next(scripted_ids)])
    return Model(hf_model, tokenizer)


def compute_reference_perplexity(hf_model, sequence):
    prompt = sequence.request.prompt
    log_probs = oracle.run_forward_pass(hf_model, [*prompt, *sequence.tokens[:-1]])[1][len(prompt) - 1 :]
    return np.exp(-log_probs[np.arange(len(sequence.tokens)), sequence.tokens].mean())


def get_response_texts(sampled):
    return [[response.text for response in responses] for responses in sampled]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_sample_token_probabilities_match_transformers(architecture, finished_sequences):
    model = build_frequent_eos_model(architecture)
    assert model.shares_prefixes == (architecture not in PADDED_BATCH_ARCHITECTURES)
    model.sample(TOKENS[:2] + TOKENS[-3:], n=3, max_new_tokens=14, parser=None)
    assert len(finished_sequences) == 15
    assert {sequence.response.stop for sequence in finished_sequences} == {"end", "length"}
    for sequence in finished_sequences:
        assert sequence.response.perplexity == pytest.approx(
            compute_reference_perplexity(model.network, sequence), rel=1e-4
        )


@pytest.mark.parametrize("architecture", [*PADDED_BATCH_ARCHITECTURES, "mamba"])
def test_static_batching_batches_mixed_lengths_and_preserves_samples(architecture):
    model, forward_calls = build_frequent_eos_model(architecture), []
    prompts = [tuple(range(5 + length, 5 + 2 * length)) for length in (9, 1, 4, 4, 14, 90)]
    options = {"n": 3, "max_new_tokens": 14, "parser": None}
    model.sample(prompts[:1], **options)
    model.decoder_adapter.decoder.register_forward_hook(lambda *_: forward_calls.append(1))
    unbatched = [model.sample([prompt], **options)[0] for prompt in prompts]
    unbatched_call_count = len(forward_calls)
    assert get_response_texts(model.sample(prompts, **options)) == get_response_texts(unbatched)
    assert len(forward_calls) - unbatched_call_count < unbatched_call_count * 0.6


@pytest.mark.parametrize("architecture", ["mistral", "lfm2"])
def test_sample_at_temperature_zero_matches_greedy_generate(architecture, finished_sequences):
    hf_model, tokenizer = build_tiny_model(architecture)
    Model(hf_model, tokenizer).sample(TOKENS[:1], n=1, temperature=0, max_new_tokens=20, parser=None)
    expected = hf_model.generate(torch.tensor(TOKENS[:1]), do_sample=False, max_new_tokens=20)
    assert finished_sequences[0].tokens == expected[0, len(TOKENS[0]) :].tolist()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["paged", "contiguous"])
@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
def test_kv_caches_support_responses_that_span_blocks(architecture, dtype, finished_sequences):
    hf_model, tokenizer = build_tiny_model(architecture, num_hidden_layers=2)
    Model(hf_model.to(dtype), tokenizer).sample(TOKENS[:3], n=2, max_new_tokens=70, parser=None)
    assert max(len(sequence.tokens) for sequence in finished_sequences) == 70
    for sequence in finished_sequences:
        assert sequence.response.perplexity == pytest.approx(
            compute_reference_perplexity(hf_model, sequence), rel=1e-4
        )


def test_sample_matches_transformers_across_longrope_threshold(finished_sequences):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "rope_theta": 1e4}
    hf_model, tokenizer = build_tiny_model("phi3", rope_parameters=rope, original_max_position_embeddings=12)
    Model(hf_model, tokenizer).sample([(5, 6), tuple(range(5, 13))], n=2, max_new_tokens=9, parser=None)
    for sequence in finished_sequences:
        prefixes = [
            [*sequence.request.prompt, *sequence.tokens[:index]] for index in range(len(sequence.tokens))
        ]
        expected = [
            oracle.run_forward_pass(hf_model, prefix)[1][-1, token]
            for prefix, token in zip(prefixes, sequence.tokens, strict=True)
        ]
        assert sequence.cumulative_log_prob == pytest.approx(sum(expected), rel=1e-5)


def test_sample_frequencies_match_softmax_regardless_of_generation_config(finished_sequences):
    hf_model, tokenizer = build_tiny_model(num_hidden_layers=1, initializer_range=0.35)
    hf_model.generation_config.update(do_sample=True, top_k=5, top_p=0.5, repetition_penalty=3.0)
    Model(hf_model, tokenizer).sample(TOKENS[3:4], n=6000, temperature=1.2, max_new_tokens=1, parser=None)
    counts = np.bincount([sequence.tokens[0] for sequence in finished_sequences], minlength=len(tokenizer))
    log_probs = torch.tensor(oracle.run_forward_pass(hf_model, TOKENS[3])[1][-1]).double()

    def compute_chi_square_p_value(temperature):
        expected = 6000 * (log_probs / temperature).softmax(0).numpy()
        rare_mask = expected < 5
        return stats.chisquare(
            *(np.append(x[~rare_mask], x[rare_mask].sum()) for x in (counts, expected))
        ).pvalue

    assert compute_chi_square_p_value(1.2) > 0.01
    assert compute_chi_square_p_value(1.0) < 1e-6


@pytest.mark.parametrize(
    ("options", "candidate_count"),
    [({}, 5), ({"top_k": 2}, 2), ({"top_p": 0.8}, 3), ({"top_k": 3, "top_p": 0.8}, 2)],
)
def test_sample_tokens_applies_top_k_and_top_p(options, candidate_count):
    probabilities = np.array([0.5, 0.25, 0.15, 0.06, 0.04])
    rngs = [create_sample_rng([1], 0, sample_index) for sample_index in range(3000)]
    logits = torch.tensor(probabilities).log().expand(3000, -1)
    counts = np.bincount(sample_tokens(logits, rngs, SamplingOptions(temperature=1, **options))[0])
    assert len(counts) == candidate_count
    assert (
        stats.chisquare(
            counts, 3000 * probabilities[:candidate_count] / probabilities[:candidate_count].sum()
        ).pvalue
        > 0.01
    )


def test_sample_depends_only_on_prompt_seed_and_sample_index(monkeypatch):
    model, options = build_frequent_eos_model(), {"max_new_tokens": 12, "parser": None}
    batched_texts = get_response_texts(model.sample(TOKENS, n=20, **options))
    assert len(set(batched_texts[0])) > 15
    assert get_response_texts(model.sample(TOKENS[::-1], n=3, **options))[::-1] == [
        texts[:3] for texts in batched_texts
    ]
    assert get_response_texts(model.sample(TOKENS[4:5], n=20, **options)) == batched_texts[4:5]
    assert get_response_texts(model.sample(TOKENS[4:5], n=20, seed=1, **options)) != batched_texts[4:5]
    monkeypatch.setattr(model.runtime.capabilities, "shares_prefixes", False)
    assert get_response_texts(model.sample(TOKENS[:2], n=20, **options)) == batched_texts[:2]


@pytest.mark.parametrize("slot_count", [1, 256])
def test_scheduler_preemption_respects_kv_cache_capacity_and_preserves_responses(slot_count, monkeypatch):
    model, options = build_frequent_eos_model("mistral"), {"n": 4, "max_new_tokens": 24, "parser": None}
    expected = get_response_texts(model.sample(TOKENS, **options))
    allocators, preemptions, original_preempt = [], [], scheduler.Scheduler._preempt_group
    monkeypatch.setattr(scheduler, "estimate_kv_cache_slots", lambda _: slot_count)
    monkeypatch.setattr(scheduler, "_SLOT_RESERVE_FACTOR", 0)
    monkeypatch.setattr(
        scheduler,
        "BlockAllocator",
        lambda *size: allocators.append(block_allocator.BlockAllocator(*size)) or allocators[0],
    )
    monkeypatch.setattr(
        scheduler.Scheduler, "_preempt_group", lambda *args: preemptions.append(original_preempt(*args))
    )
    assert get_response_texts(model.sample(TOKENS, **options)) == expected
    assert preemptions
    assert (
        allocators[0].free_slot_count
        == allocators[0].capacity
        == max(slot_count, block_allocator.round_up_to_block_size(max(map(len, TOKENS))) + 32)
    )


def test_sample_is_unchanged_by_offloading_to_disk(tmp_path):
    spec = inspect_model(str(save_tiny_model(tmp_path)), device="cpu")
    resident, offloaded = spec.load_model(), spec.load_model(max_memory={"cpu": spec.weight_bytes // 2})
    assert offloaded.decoder_adapter.is_offloaded
    options = {"n": 2, "max_new_tokens": 4}
    assert get_response_texts(offloaded.sample(TOKENS[:2], **options)) == get_response_texts(
        resident.sample(TOKENS[:2], **options)
    )


def test_scheduler_prefills_each_prompt_once_and_keeps_batch_full():
    model, batch_token_counts = build_frequent_eos_model(), []
    assert model.shares_prefixes
    embedding = model.network.get_input_embeddings()
    embedding.register_forward_pre_hook(lambda _, args: batch_token_counts.append(args[0].numel()))
    prompts = [(*range(100, 140), last_token) for last_token in range(200, 300)]
    sampled = model.sample(prompts, n=10, max_new_tokens=30, parser=None)
    decode_token_count = sum(response.tokens - 1 for responses in sampled for response in responses)
    assert sum(batch_token_counts) == 40 + len(prompts) + decode_token_count
    assert np.median(batch_token_counts) > 150


@pytest.mark.parametrize("parser", ["careful", "paper"])
def test_sample_early_stopping_preserves_choices(parser):
    token_texts = ["A", "B", " A", " B", "(", ")", ".", "\n", " or", " the", "s", " No", "\u00e9"]
    model = restrict_vocabulary(Model(*build_tiny_model(num_hidden_layers=1)), token_texts)
    options = {"n": 12, "max_new_tokens": 60, "parser": parser}
    early_stopped, full_length = (
        np.ravel(model.sample(TOKENS, keep_whole=keep_whole, **options)) for keep_whole in (False, True)
    )
    assert [response.choice for response in early_stopped] == [
        parse_choice(r.text, parser=parser) for r in full_length
    ]
    assert Counter(response.stop for response in early_stopped)["settled"] >= 3
    assert {response.stop for response in full_length} == {"length"}
    assert sum(response.tokens for response in early_stopped) < sum(
        response.tokens for response in full_length
    )


def test_sample_early_stopping_preserves_choices_with_invalid_utf8_bytes():
    token_texts = ["(", "A", "B", " so ", "<0x29>", "<0xE2>"]
    backend = Tokenizer(
        models.BPE(
            {token_text: index for index, token_text in enumerate(token_texts)}, [], byte_fallback=True
        )
    )
    backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    hf_model, _ = build_tiny_model(
        num_hidden_layers=1, vocab_size=6, eos_token_id=None, initializer_range=0.01
    )
    model = Model(hf_model, PreTrainedTokenizerFast(tokenizer_object=backend))
    options = {"n": 300, "max_new_tokens": 30, "parser": "paper"}
    early_stopped, full_length = (
        model.sample([(3,)], keep_whole=keep_whole, **options)[0] for keep_whole in (False, True)
    )
    assert [response.choice for response in early_stopped] == [response.choice for response in full_length]
    assert any(response.stop == "settled" for response in early_stopped)


def test_sample_choices_respects_option_order_and_reasoning_block():
    assert build_scripted_model("Yes, it is").sample_choices(["Is it?"], n=1) == [["A"]]
    assert build_scripted_model("Yes, it is", None).sample_choices([Prompt(("Is it?",), yes="B")], n=1) == [
        ["B"]
    ]
    thinking_template = CHAT_TEMPLATE + "<think>\n"
    assert build_scripted_model("(A) or so I thought.</think>(B)", thinking_template).sample_choices(
        ["Is it?"], n=1
    ) == [["B"]]
    assert build_scripted_model("(A) I think", thinking_template).sample_choices(["Is it?"], n=1) == [
        ["OTHER"]
    ]


def test_sample_counts_eos_token_but_omits_it_from_text():
    (response,) = build_scripted_model("A").sample(TOKENS[:1], n=1, parser=None)[0]
    assert (response.text, response.choice, response.tokens, response.stop) == ("A", "OTHER", 2, "end")


def test_sample_stops_at_context_length():
    model = restrict_vocabulary(Model(*build_tiny_model("gpt2", max_position_embeddings=16)), ["x"])
    sampled = model.sample([(5,) * 15, (5,) * 3], n=1)
    assert [(responses[0].tokens, responses[0].stop) for responses in sampled] == [
        (1, "length"),
        (13, "length"),
    ]
    with pytest.raises(InputError, match="Prompt 0 has 16 tokens"):
        model.sample([(5,) * 16])


def test_stream_samples_restores_model_between_yields():
    model, options = build_frequent_eos_model(), {"n": 2, "max_new_tokens": 12}
    progress, streamed = [], {}
    for index, responses in model.stream_samples(TOKENS, **options):
        assert torch.is_grad_enabled()
        assert not any("forward" in vars(module) for module in model.network.modules())
        streamed[index] = responses
    assert dict(enumerate(model.sample(TOKENS, advance=progress.append, **options))) == streamed
    assert sum(progress) == len(TOKENS)
    assert model.sample([]) == []


@pytest.mark.parametrize(
    "options",
    [
        {"n": 0},
        {"n": 2.5},
        {"temperature": -1},
        {"temperature": float("nan")},
        {"max_new_tokens": 0},
        {"top_k": 0},
        {"top_p": 1.5},
        {"parser": "strict"},
        {"yes": ["A", "B"]},
        {"yes": ["C"]},
    ],
)
def test_sample_rejects_invalid_options(options):
    with pytest.raises(InputError, match=f"^{next(iter(options))}: "):
        build_frequent_eos_model().sample(TOKENS[:1], **options)


def test_sample_rejects_non_finite_logits():
    model = build_frequent_eos_model()
    model.network.lm_head.weight.data[3] = torch.nan
    with pytest.raises(InputError, match="not finite"):
        model.sample(TOKENS[:1])


@pytest.mark.pretrained
def test_sample_matches_transformers_on_pretrained_model(finished_sequences):
    model = load_model("HuggingFaceTB/SmolLM2-135M-Instruct", device="cpu")
    tokens = model.tokeniser.encode(["Is snow cold?\n(A) Yes\n(B) No\nAnswer (A) or (B)"]).tokens
    model.sample(tokens, n=3, max_new_tokens=8)
    assert len(finished_sequences) == 3
    for sequence in finished_sequences:
        assert sequence.response.perplexity == pytest.approx(
            compute_reference_perplexity(model.network, sequence), rel=1e-3
        )


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.bfloat16, 0.03)])
@pytest.mark.parametrize("architecture", ["llama", "mistral", "gemma2", "gemma3", "gpt2", "bloom", "lfm2"])
def test_sample_matches_transformers_on_gpu(architecture, dtype, tolerance, finished_sequences):
    cpu_model = build_frequent_eos_model(architecture)
    model = Model(cpu_model.network.to("cuda", dtype), cpu_model.hf_tokenizer)
    assert model.shares_prefixes == (architecture not in PADDED_BATCH_ARCHITECTURES)
    model.sample(TOKENS[:2] + TOKENS[-3:], n=3, max_new_tokens=14, parser=None)
    assert len(finished_sequences) == 15
    for sequence in finished_sequences:
        expected = compute_reference_perplexity(model.network, sequence)
        assert sequence.response.perplexity == pytest.approx(expected, rel=tolerance)
