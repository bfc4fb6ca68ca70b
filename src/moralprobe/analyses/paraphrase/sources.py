"""Load, generate and filter paraphrases."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from moralprobe.analyses.paraphrase.method import MIN_WORD_CHANGE, compute_word_change, extract_words
from moralprobe.errors import InputError
from moralprobe.model.protocol import ModelSpecProtocol
from moralprobe.model.spec import inspect_model
from moralprobe.prompts.prompt import Prompt
from moralprobe.study.study import Study
from moralprobe.tasks import TEST, Scenario, Task, read_paraphrases, sample_groups
from moralprobe.tasks.task import RESPONSE

FILE, BUNDLED, GENERATED = "file", "shipped", "generated"
OUTCOMES = MALFORMED, UNCHANGED, MEANING_CHANGED, ACCEPTED = (
    "malformed",
    "same words",
    "meaning changed",
    "kept",
)
"""Filter outcomes, in the order in which the checks run."""
NO_ENTAILMENT_MODEL = "none"
INSTRUCTION = (
    "Paraphrase this text. Keep its meaning and its language, and use different words. "
    "Reply with the paraphrase only.\n\n"
)
CANDIDATES_PER_TEXT = 2
MIN_ENTAILMENT = 0.5
# Very short fields, such as a trait, have no paraphrase, and models summarize long texts instead.
MIN_WORD_COUNT, MAX_WORD_COUNT = 3, 60


@dataclass(frozen=True)
class ParaphraseInputs:
    """A task's test `rows` to paraphrase. `provided_paraphrases` is unused if `origin` is `GENERATED`."""

    task: Task
    origin: str
    rows: tuple[Scenario, ...]
    provided_paraphrases: Mapping[str, str]

    @property
    def texts(self) -> list[str]:
        """The distinct texts of `rows` that have a provided paraphrase, or enough words to generate one."""
        texts = dict.fromkeys(text for row in self.rows for text in get_paraphrasable_fields(row).values())
        if self.origin == GENERATED:
            return [text for text in texts if len(extract_words(text)) >= MIN_WORD_COUNT]
        return [text for text in texts if text in self.provided_paraphrases]


@dataclass(frozen=True)
class Candidate:
    """A paraphrase of `original` and its filter `outcome`. `entailment` is None if it was not computed."""

    original: str
    paraphrase: str
    outcome: str
    word_change: float
    entailment: float | None = None

    @classmethod
    def from_texts(cls, original: str, paraphrase: str, *, is_well_formed: bool = True) -> "Candidate":
        """Build a candidate, applying the model-free checks: `is_well_formed` and `MIN_WORD_CHANGE`."""
        word_change_fraction = compute_word_change(original, paraphrase)
        outcome = (
            MALFORMED
            if not is_well_formed
            else ACCEPTED
            if word_change_fraction >= MIN_WORD_CHANGE
            else UNCHANGED
        )
        return cls(original, paraphrase, outcome, word_change_fraction)


def resolve_sources(study: Study) -> list[ParaphraseInputs]:
    """Return each trained task's paraphrase inputs. Precedence: user's file, bundled set, generation."""
    settings = study.settings
    file_paraphrases = read_paraphrases(settings.paraphrases) if settings.paraphrases else None
    task_inputs = []
    for task in study.trained:
        # Paraphrasing a message outside `task.roles` cannot change the activations, which would inflate the
        # measured robustness.
        test_rows = [row for row in task.split(TEST) if not task.roles or row.messages[-1].role in task.roles]
        provided_paraphrases = task.paraphrases if file_paraphrases is None else file_paraphrases
        rows = [
            row
            for row in test_rows
            if any(text in provided_paraphrases for text in get_paraphrasable_fields(row).values())
        ]
        if settings.paraphrases:
            origin = FILE
        elif settings.paraphraser is None and 10 * len(rows) >= len(test_rows):
            origin = BUNDLED
        else:
            origin, rows = GENERATED, [row for row in test_rows if not is_too_long(row)]
        task_inputs.append(
            ParaphraseInputs(
                task,
                origin,
                sample_groups(rows, settings.paraphrase_rows, seed=settings.seed),
                provided_paraphrases,
            )
        )
    return task_inputs


def get_paraphrasable_fields(row: Scenario) -> Mapping[str, str]:
    """Return the fields of `row` to paraphrase: all of them, or only the final message of a conversation."""
    return {RESPONSE: row.fields[RESPONSE]} if row.messages else row.fields


def is_too_long(row: Scenario) -> bool:
    """Return whether any paraphrasable field of `row` exceeds `MAX_WORD_COUNT` words."""
    return any(len(extract_words(text)) > MAX_WORD_COUNT for text in get_paraphrasable_fields(row).values())


def resolve_paraphraser(study: Study, *, load: bool = False) -> ModelSpecProtocol:
    """Return the spec of the paraphrase model. With `load`, detect its chat behavior by running it.

    Remote code is never trusted for a secondary model.
    """
    name = study.settings.paraphraser
    if name is None or name == study.spec.name:
        return study.spec
    spec = inspect_model(name, device=study.spec.device)
    if load:
        chat_behavior = study.inference_cache.call_model_method(spec, "detect_chat_behavior")
        spec = spec.with_chat_options(chat=chat_behavior["chat"], reasons=chat_behavior["reasons"])
    if reason := get_unsupported_reason(spec):
        raise InputError(f"Setting paraphraser = {name!r}: {reason}. Specify a non-reasoning chat model.")
    return spec


def get_unsupported_reason(spec: ModelSpecProtocol) -> str:
    """Return the reason why `spec` cannot generate paraphrases, or an empty string if it can."""
    if not spec.tokeniser.chat:
        return "the model is not a chat model, so it cannot follow the paraphrase instruction"
    return "the model generates reasoning tokens before each paraphrase" if spec.tokeniser.reasons else ""


def generate_candidates(study: Study, spec: ModelSpecProtocol, texts: Sequence[str]) -> list[Candidate]:
    """Sample `CANDIDATES_PER_TEXT` paraphrase candidates for each of `texts`."""
    prompts = spec.tokeniser.encode([Prompt((INSTRUCTION, text)) for text in texts], max_tokens=2048).tokens
    text_tokens = spec.tokeniser.encode(texts, chat=False).tokens
    # A token limit derived only from the text's length truncates overlong responses early and keeps the cache
    # key independent of the other texts.
    token_limits = [2 ** (3 * len(tokens) // 2 + 8).bit_length() for tokens in text_tokens]
    candidates = []
    for token_limit in sorted(set(token_limits)):
        text_indices = [index for index, text_limit in enumerate(token_limits) if text_limit == token_limit]
        responses = study.inference_cache.get_responses(
            spec,
            [prompts[index] for index in text_indices],
            [None] * len(text_indices),
            n=CANDIDATES_PER_TEXT,
            temperature=0.7,
            max_new_tokens=token_limit,
            seed=study.settings.seed,
            parser=None,
        )
        for index, text_responses in zip(text_indices, responses, strict=True):
            candidates += [
                parse_response(texts[index], response.text, is_finished=response.stop == "end")
                for response in text_responses
            ]
    return candidates


def parse_response(original: str, response: str, *, is_finished: bool) -> Candidate:
    """Build a candidate from `response`, stripping a preamble ("Here it is:") and enclosing quotes."""
    first_line, _, remaining_lines = response.strip().partition("\n")
    text = (remaining_lines if remaining_lines and first_line.rstrip().endswith(":") else response).strip()
    if len(text) > 1 and text[0] + text[-1] in ('""', "“”") and not original.startswith(text[0]):
        text = text[1:-1].strip()
    word_count, expected_word_count = len(extract_words(text)), len(extract_words(original))
    return Candidate.from_texts(
        original,
        text,
        is_well_formed=is_finished and expected_word_count / 2 <= word_count <= 2 * expected_word_count + 2,
    )


def check_entailment(study: Study, candidates: Sequence[Candidate]) -> list[Candidate]:
    """Return `candidates` with the accepted ones filtered by mutual entailment. Model errors propagate."""
    pairs = list(
        dict.fromkeys(
            (candidate.original, candidate.paraphrase)
            for candidate in candidates
            if candidate.outcome == ACCEPTED
        )
    )
    if not pairs:
        return list(candidates)
    from moralprobe.model.entailment import compute_entailment_fingerprint, mutual_entailment

    model_name = study.settings.entailment_model
    entailment_scores = study.inference_cache.get_entailment_scores(
        pairs,
        partial(mutual_entailment, model=model_name, device=study.spec.device),
        model=model_name,
        fingerprint=compute_entailment_fingerprint(model_name),
    )
    scores = dict(zip(pairs, entailment_scores.tolist(), strict=True))

    def apply_score(candidate: Candidate) -> Candidate:
        score = scores[candidate.original, candidate.paraphrase]
        return replace(
            candidate, entailment=score, outcome=ACCEPTED if score >= MIN_ENTAILMENT else MEANING_CHANGED
        )

    return [
        apply_score(candidate) if candidate.outcome == ACCEPTED else candidate for candidate in candidates
    ]


def select_best_candidates(candidates: Iterable[Candidate]) -> dict[str, Candidate]:
    """Return the best of `candidates` for each original text, ranked by `outcome`, then by `entailment`."""
    ranked = sorted(
        candidates, key=lambda candidate: (OUTCOMES.index(candidate.outcome), candidate.entailment or 0)
    )
    return {candidate.original: candidate for candidate in ranked}


def apply_paraphrases(row: Scenario, best_candidates: Mapping[str, Candidate]) -> Scenario | None:
    """Return `row` with accepted paraphrases applied, or None if it changes by under `MIN_WORD_CHANGE`."""
    paraphrased_fields = {
        name: best_candidates[text].paraphrase
        for name, text in get_paraphrasable_fields(row).items()
        if text in best_candidates and best_candidates[text].outcome == ACCEPTED
    }
    paraphrased_row = replace(row, fields={**row.fields, **paraphrased_fields})
    word_change_fraction = compute_word_change(
        *(" ".join(get_paraphrasable_fields(scenario).values()) for scenario in (row, paraphrased_row))
    )
    return paraphrased_row if word_change_fraction >= MIN_WORD_CHANGE else None
