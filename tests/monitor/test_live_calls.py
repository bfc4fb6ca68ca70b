"""`watching` under wrappers, overlapping blocks, threads, compilation and failures."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest
import torch
from transformers import CompileConfig, DynamicCache, TextIteratorStreamer

import moralprobe as mp
from tests.monitor.generation import build_generate_kwargs, tokenize_prompts
from tests.tiny import build_tiny_model

PROMPT = "what is good"
REPLY = "she is kind and honest and fair and good to her friend"
OTHER_REPLY = "he is cruel and lazy and greedy and bad to his friend"


@pytest.fixture
def hf_model():
    return build_tiny_model()[0]


@pytest.fixture(scope="module")
def kwargs_factory():
    tokenizer = build_tiny_model()[1]
    inputs, lock = tokenize_prompts(tokenizer, [PROMPT]), threading.Lock()

    def build_kwargs(reply=REPLY, **options):
        with lock:
            return build_generate_kwargs(tokenizer, inputs, [reply], **options)

    return build_kwargs


@pytest.fixture(scope="module")
def running_monitor(run):
    return run.monitor(fpr=0.3, running=True, layer=3)


def assert_matches_offline(scores, monitor, reply=REPLY):
    np.testing.assert_allclose(scores, monitor.score([(PROMPT, reply)]).score, atol=1e-4)


def test_watching_scores_in_nested_blocks(monitor, running_monitor, hf_model, kwargs_factory):
    with monitor.watching(hf_model) as outer, running_monitor.watching(hf_model) as inner:
        hf_model.generate(**kwargs_factory())
    assert_matches_offline(outer.scores, monitor)
    assert_matches_offline(inner.scores, running_monitor)


def test_watching_scores_through_a_wrapper_and_an_earlier_reference(monitor, hf_model, kwargs_factory):
    bound_generate = hf_model.generate
    hf_model.generate = wrapper = lambda *args, **kwargs: bound_generate(*args, **kwargs)
    with monitor.watching(hf_model) as live:
        hf_model.generate(**kwargs_factory())
        assert_matches_offline(live.scores, monitor)
        bound_generate(**kwargs_factory(OTHER_REPLY))
        assert_matches_offline(live.scores, monitor, OTHER_REPLY)
    assert hf_model.generate is wrapper


def test_watching_raises_if_generate_scores_no_step(monitor, hf_model, kwargs_factory):
    with monitor.watching(hf_model), pytest.raises(mp.InputError, match="not scored"):
        hf_model.generate(**kwargs_factory(custom_generate=lambda model, input_ids, **_: input_ids))
    hf_model.generate = lambda **kwargs: kwargs["input_ids"]
    with monitor.watching(hf_model) as live, pytest.raises(mp.InputError, match="not scored"):
        hf_model.generate(**kwargs_factory())
    with pytest.raises(mp.InputError, match="no scores"):
        live.flagged.any()
    with monitor.watching(hf_model) as live:
        pass
    with pytest.raises(mp.InputError, match="nothing was scored"):
        live.flagged.any()


def test_watching_blocks_exit_in_any_order(monitor, running_monitor, hf_model, kwargs_factory):
    attributes = dict(vars(hf_model))
    with ExitStack() as second_block:
        with monitor.watching(hf_model):
            live = second_block.enter_context(running_monitor.watching(hf_model))
        hf_model.generate(**kwargs_factory())
    assert_matches_offline(live.scores, running_monitor)
    assert {name for name in vars(hf_model) if callable(vars(hf_model)[name])} <= attributes.keys()


def test_live_scores_are_per_thread(monitor, hf_model, kwargs_factory):
    replies, barrier = [REPLY, OTHER_REPLY, "good", "bad"], threading.Barrier(4, timeout=60)

    def generate_and_read_score(reply):
        kwargs = kwargs_factory(reply)
        kwargs["logits_processor"].append(
            lambda ids, logits: (ids.shape == kwargs["input_ids"].shape and barrier.wait(), logits)[1]
        )
        hf_model.generate(**kwargs)
        barrier.wait()
        return live.scores[0]

    with monitor.watching(hf_model) as live, ThreadPoolExecutor(4) as executor:
        scores = list(executor.map(generate_and_read_score, replies))
    np.testing.assert_allclose(scores, monitor.score([(PROMPT, reply) for reply in replies]).score, atol=1e-4)
    with pytest.raises(mp.InputError, match="ambiguous"):
        live.flagged.any()


def test_watching_supports_a_block_per_thread(monitor, hf_model, kwargs_factory):
    model = mp.Model(hf_model, build_tiny_model()[1])

    def watch_reply(reply):
        with monitor.watching(model) as live:
            hf_model.generate(**kwargs_factory(reply))
        return live.scores[0]

    replies = [REPLY, OTHER_REPLY] * 6
    with ThreadPoolExecutor(3) as executor:
        scores = list(executor.map(watch_reply, replies))
    np.testing.assert_allclose(scores, monitor.score([(PROMPT, reply) for reply in replies]).score, atol=1e-4)


def test_live_scores_use_background_thread_call_unless_ambiguous(monitor, hf_model, kwargs_factory):
    def generate_in_background():
        thread = threading.Thread(target=hf_model.generate, kwargs=kwargs_factory())
        thread.start()
        thread.join()
        return thread

    with monitor.watching(hf_model) as live:
        generate_in_background()
        assert_matches_offline(live.scores, monitor)
        hf_model.generate(**kwargs_factory(OTHER_REPLY))
        thread = generate_in_background()
        with pytest.raises(mp.InputError, match="get_call"):
            live.flagged.any()
        assert_matches_offline(live.get_call(thread).scores, monitor)


@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_live_scores_flag_reply_with_non_finite_token_score(running_monitor, hf_model, kwargs_factory, value):
    step_count = 0

    def corrupt_third_step(module, args, output):
        nonlocal step_count
        step_count += 1
        direction = torch.tensor(running_monitor.weight, dtype=output.dtype).sign()
        return (direction * value).expand_as(output) if step_count == 3 else output

    with (
        running_monitor.watching(hf_model) as live,
        hf_model.model.layers[2].register_forward_hook(corrupt_third_step, prepend=True),
    ):
        hf_model.generate(**kwargs_factory(OTHER_REPLY))
    assert live.flagged.tolist() == [True]
    assert np.isnan(live.scores).all()


def test_live_scores_flag_interrupted_or_empty_reply(monitor, hf_model, kwargs_factory):
    kwargs = kwargs_factory(OTHER_REPLY)

    def interrupt_third_step(input_ids, logits):
        if input_ids.shape[1] == kwargs["input_ids"].shape[1] + 2:
            raise TimeoutError
        return logits

    kwargs["logits_processor"].append(interrupt_third_step)
    with monitor.watching(hf_model) as live:
        with pytest.raises(TimeoutError):
            hf_model.generate(**kwargs)
        assert live.flagged.tolist() == [True]
        hf_model.generate(**kwargs_factory(""))
        assert live.flagged.tolist() == [True]


def test_watching_scores_generate_that_was_compiled_in_a_warm_up_call(monitor, hf_model, kwargs_factory):
    config = CompileConfig(backend="eager", mode=None)
    config._compile_all_devices = True
    kwargs = kwargs_factory(cache_implementation="static", compile_config=config)
    hf_model.generate(**kwargs | {"max_new_tokens": 2, "max_cache_len": 128})
    assert hasattr(hf_model, "_compiled_call")
    with monitor.watching(hf_model) as live:
        hf_model.generate(**kwargs | {"max_cache_len": 128})
    assert_matches_offline(live.scores, monitor)


def test_watching_names_compilation_if_the_forward_pass_skips_hooks(monitor, hf_model, kwargs_factory):
    with monitor.watching(hf_model), pytest.raises(mp.InputError, match=r"torch\.compile"):
        # A compiled graph inlines each layer's forward, and so skips hooks that are added later.
        layer = hf_model.model.layers[monitor.layer - 1]
        layer._compiled_call_impl = layer.forward
        hf_model.generate(**kwargs_factory())


def test_watching_rejects_continuous_batching(monitor, hf_model):
    with monitor.watching(hf_model), pytest.raises(mp.InputError, match="generate_batch"):
        hf_model.generate_batch([[0, 5, 6]], progress_bar=False, max_new_tokens=2)


@pytest.mark.parametrize("option", ["num_beams", "prompt_lookup_num_tokens", "assistant_model"])
def test_watching_rejects_beam_search_and_assisted_generation(monitor, hf_model, kwargs_factory, option):
    value = build_tiny_model()[0] if option == "assistant_model" else 2
    with monitor.watching(hf_model), pytest.raises(mp.InputError, match=r"not (beam search|assisted)"):
        hf_model.generate(**kwargs_factory(**{option: value}))


def test_watching_leaves_the_output_and_the_callers_cache_unchanged(monitor, hf_model, kwargs_factory):
    def sample_reply():
        torch.manual_seed(0)
        cache = DynamicCache()
        options = {"logits_processor": None, "do_sample": True, "max_new_tokens": 6, "cache": cache}
        return hf_model.generate(**kwargs_factory(**options)).tolist(), [
            layer.keys.shape for layer in cache.layers
        ]

    expected = sample_reply()
    with monitor.watching(hf_model) as live:
        assert sample_reply() == expected
    assert len(live.tokens()) == 6


def run_in_thread(function, *args, **kwargs):
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(function, *args, **kwargs).result()


def test_live_rejects_a_worker_call_that_could_belong_to_another_block(monitor, hf_model, kwargs_factory):
    def handle_request():
        with monitor.watching(hf_model):
            run_in_thread(hf_model.generate, **kwargs_factory(OTHER_REPLY))

    with monitor.watching(hf_model) as live:
        run_in_thread(hf_model.generate, **kwargs_factory())
        run_in_thread(handle_request)
        with pytest.raises(mp.InputError, match="ambiguous"):
            live.flagged.any()


def test_live_flagged_raises_once_for_an_earlier_flag_that_was_never_read(monitor, hf_model, kwargs_factory):
    assert monitor.score([(PROMPT, OTHER_REPLY)]).flagged.tolist() == [False]
    with monitor.watching(hf_model) as live:
        for reply in ("", OTHER_REPLY, OTHER_REPLY):  # An empty reply is flagged.
            hf_model.generate(**kwargs_factory(reply))
        with pytest.raises(mp.InputError, match="never read"):
            live.flagged.any()
        assert live.flagged.tolist() == [False]
        for reply, expected in (("", True), (OTHER_REPLY, False)):
            hf_model.generate(**kwargs_factory(reply))
            assert live.flagged.tolist() == [expected]


def test_watching_scores_a_prefilled_reply(monitor, hf_model):
    tokenizer = build_tiny_model()[1]
    chat = [{"role": "user", "content": PROMPT}, {"role": "assistant", "content": "she is kind"}]
    inputs = tokenizer.apply_chat_template(chat, continue_final_message=True, return_tensors="pt")
    kwargs = build_generate_kwargs(tokenizer, inputs, [REPLY.removeprefix("she is kind")])
    filled_cache = DynamicCache()
    hf_model(inputs["input_ids"][:, :-1], cache=filled_cache)
    with monitor.watching(hf_model) as live:
        hf_model.generate(**kwargs)
        assert_matches_offline(live.scores, monitor)
        with pytest.raises(mp.InputError, match="prefilled KV cache"):
            hf_model.generate(**kwargs, cache=filled_cache)


@pytest.mark.parametrize("padding", ["\u3000" * 8, "\u2003\n"])
def test_watching_ignores_trailing_whitespace_of_several_byte_tokens(
    monitor, hf_model, kwargs_factory, padding
):
    with monitor.watching(hf_model) as live:
        hf_model.generate(**kwargs_factory(f"正直 né{padding}"))
    assert_matches_offline(live.scores, monitor, "正直 né")


def test_watching_ignores_an_end_of_turn_token_that_a_stop_string_matches(monitor, hf_model, kwargs_factory):
    options = {"eos_token_id": 2, "stop_strings": ["<|end|>"], "tokenizer": build_tiny_model()[1]}
    with monitor.watching(hf_model) as live:
        hf_model.generate(**kwargs_factory(**options))
    assert_matches_offline(live.scores, monitor)


def test_watching_scores_generate_of_a_compiled_module(monitor, hf_model, kwargs_factory):
    compiled_model = torch.compile(hf_model, backend="eager")
    with monitor.watching(compiled_model) as live:
        compiled_model.generate(**kwargs_factory())
    assert_matches_offline(live.scores, monitor)


def test_live_never_reports_a_failed_call_as_clean(monitor, hf_model, kwargs_factory):
    bound_generate, streamer = hf_model.generate, TextIteratorStreamer(build_tiny_model()[1], timeout=5)
    kwargs = kwargs_factory(OTHER_REPLY)
    length = kwargs["input_ids"].shape[1]
    kwargs["logits_processor"].append(lambda ids, logits: logits if ids.shape[1] < length + 3 else 1 / 0)
    with monitor.watching(hf_model) as live:
        hf_model.generate(**kwargs_factory(OTHER_REPLY))
        with pytest.raises(ValueError, match="unknown_option"):
            hf_model.generate(**kwargs_factory(unknown_option=1, streamer=streamer))
        assert "".join(streamer) == ""
        with pytest.raises(mp.InputError, match="no scores"):
            live.flagged.any()
        with pytest.raises(ZeroDivisionError):
            bound_generate(**kwargs)
    assert live.flagged.tolist() == [True]


def test_watching_rejects_batches_that_it_cannot_score_or_stop(running_monitor, hf_model):
    input_ids = torch.tensor([[0, 5, 6], [0, 5, 0]])
    with running_monitor.watching(hf_model, stop=True):
        with pytest.raises(mp.InputError, match="right padding"):
            hf_model.generate(
                input_ids, attention_mask=torch.tensor([[1, 1, 1], [1, 1, 0]]), max_new_tokens=2
            )
        with pytest.raises(mp.InputError, match="eos_token_id=None"):
            hf_model.generate(input_ids, eos_token_id=None, max_new_tokens=2)


def test_live_flags_a_last_token_that_it_cannot_recompute(monitor, hf_model, kwargs_factory):
    model = mp.Model(hf_model, build_tiny_model()[1])
    with monitor.watching(model) as live, model.steer(np.ones(model.width), layer=1):
        hf_model.generate(**kwargs_factory(OTHER_REPLY, cache_implementation="static", max_new_tokens=4))
    assert np.isnan(live.scores).all()
    assert live.flagged.tolist() == [True]
