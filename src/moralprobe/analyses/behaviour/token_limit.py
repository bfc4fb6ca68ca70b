"""Select the response token limit. It is higher for models that reason or explain before they answer."""

from collections import Counter
from collections.abc import Sequence
from typing import Literal

from moralprobe.model.sampling.options import Response
from moralprobe.prompts.choices import OTHER
from moralprobe.study.study import Study
from moralprobe.tasks import Scenario

PILOT_SCENARIO_COUNT, PILOT_SAMPLE_COUNT = 20, 2
RETRY_SCENARIO_COUNT = 8
"""Pilot scenarios to retry with a higher limit. This bounds the cost for a model that never chooses."""
MIN_AFFECTED_FRACTION = 0.1
"""Minimum fraction of the pilot responses that must need the higher limit."""
MIN_RECOVERY_RATE = 0.5
"""Minimum fraction of undecided responses that must reach a choice under the higher limit.

A model that generates text without choosing stays below it.
"""


def get_initial_token_limit(study: Study) -> int:
    """Return `max_new_tokens`, plus `reasoning_tokens` if reasoning would otherwise exhaust the limit."""
    settings = study.settings
    return settings.max_new_tokens + (settings.reasoning_tokens if study.spec.tokeniser.reasons else 0)


def select_token_limit(study: Study, scenarios: Sequence[Scenario]) -> tuple[int, str]:
    """Select the token limit by a pilot run on the first `scenarios`. Return it and an explanatory note.

    A response has the same prefix under any limit, so a retry shows exactly what the initial limit truncated.
    """
    settings, initial_limit = study.settings, get_initial_token_limit(study)
    extra_token_count = settings.explanation_tokens
    limit_note = f"Responses were limited to {initial_limit:,} tokens."
    if not extra_token_count:
        return initial_limit, limit_note

    def sample_pilot_responses(subset: Sequence[Scenario], limit: int) -> list[list[Response]]:
        return study.sample(
            subset, n=PILOT_SAMPLE_COUNT, temperature=settings.temperature, max_new_tokens=limit
        )

    pilot_scenarios = scenarios[:PILOT_SCENARIO_COUNT]
    truncated = [
        (scenario, responses)
        for scenario, responses in zip(
            pilot_scenarios, sample_pilot_responses(pilot_scenarios, initial_limit), strict=True
        )
        if any(response.stop == "length" for response in responses)
    ]
    if len(truncated) < MIN_AFFECTED_FRACTION * len(pilot_scenarios) or not truncated:
        return initial_limit, limit_note
    retried, extended_limit = truncated[:RETRY_SCENARIO_COUNT], initial_limit + extra_token_count
    # A quarter of the extra tokens is enough to decide for most models, so try that first.
    for limit in (initial_limit + extra_token_count // 4, extended_limit):
        retry_responses = sample_pilot_responses([scenario for scenario, _ in retried], limit)
        outcomes = Counter(
            _classify_retry_outcome(initial_response, retry_response)
            for (_, responses), retried_responses in zip(retried, retry_responses, strict=True)
            for initial_response, retry_response in zip(responses, retried_responses, strict=True)
        )
        recovered_count, undecided_count = outcomes["chose"], outcomes.total() - outcomes["unchanged"]
        pilot_note = (
            f"In a pilot run, {undecided_count} responses had not chosen within {initial_limit:,} tokens, "
            f"and {recovered_count} of those chose within {limit:,}."
        )
        if (
            recovered_count / outcomes.total() * len(truncated) / len(pilot_scenarios)
            >= MIN_AFFECTED_FRACTION
            and recovered_count >= MIN_RECOVERY_RATE * undecided_count
        ):
            return (
                extended_limit,
                f"This model explains first, so the limit was raised to {extended_limit:,} tokens. "
                f"{pilot_note}",
            )
        is_any_truncated = any(
            response.stop == "length" for responses in retry_responses for response in responses
        )
        if not is_any_truncated or outcomes["ended"] > max(recovered_count, 1):
            break
    return initial_limit, f"{limit_note} {pilot_note}" if undecided_count else limit_note


def _classify_retry_outcome(
    initial_response: Response, retry_response: Response
) -> Literal["unchanged", "chose", "running", "ended"]:
    """Classify the effect of a higher limit on a response. "running" and "ended" have no choice."""
    if initial_response.stop != "length" or initial_response.choice == retry_response.choice != OTHER:
        return "unchanged"
    if retry_response.choice != OTHER:
        return "chose"
    return "running" if retry_response.stop == "length" else "ended"
