"""The probabilities of the answers A and B, summed over the tokenizations of each."""

from collections.abc import Sequence

import numpy as np

from moralprobe.array_types import FloatArray
from moralprobe.errors import InputError
from moralprobe.model.tokenization.tokenizer import PromptTokenizer


class AnswerTokens:
    """The tokenizations of an answer: one token ("A", " A", "(A"), or a bracket and then the letter."""

    def __init__(self, tokenizer: PromptTokenizer) -> None:
        self._tokenizer = tokenizer
        letter_ids = [tokenizer.get_token_variants(letter) for letter in "AB"]
        if not all(letter_ids):
            raise InputError('The tokenizer has no token for "A" or for "B". Use another model.')
        bracketed_letter_ids = [tokenizer.get_token_variants(f"({letter}") for letter in "AB"]
        self._bracket_ids = tuple(tokenizer.get_token_variants("("))
        unspaced_bracket_id = tokenizer.hf_tokenizer.backend_tokenizer.token_to_id("(")
        self._unspaced_bracket_ids = tuple(
            token_id for token_id in self._bracket_ids if token_id == unspaced_bracket_id
        )
        self.answer_token_ids = sorted(
            {
                token_id
                for token_ids in (*letter_ids, *bracketed_letter_ids, self._bracket_ids)
                for token_id in token_ids
            }
        )
        """The sorted ids of the tokens whose log-probabilities `combine_log_probs` needs."""
        self._letter_masks = [np.isin(self.answer_token_ids, token_ids) for token_ids in letter_ids]
        self._single_token_masks = [
            np.isin(self.answer_token_ids, bare_ids + bracketed_ids)
            for bare_ids, bracketed_ids in zip(letter_ids, bracketed_letter_ids, strict=True)
        ]

    def get_bracket_ids(self, prompt: Sequence[int]) -> tuple[int, ...]:
        """Return the ids of the opening brackets to evaluate after `prompt`.

        Each adds a token to the forward pass, so " (" is omitted after a newline, where it does not occur.
        """
        return (
            self._unspaced_bracket_ids
            if self._tokenizer.decode(prompt[-1:]).endswith("\n")
            else self._bracket_ids
        )

    def combine_log_probs(self, log_probs: FloatArray, bracket_ids: Sequence[int]) -> FloatArray:
        """Reduce `log_probs` to the log-probabilities [..., 2] of A and B.

        `log_probs` is [..., 1 + len(bracket_ids), len(answer_token_ids)]: the next-token log-probabilities
        after the prompt, then after each bracket.
        """
        bracket_log_probs = log_probs[..., 0, np.searchsorted(self.answer_token_ids, bracket_ids)]
        answer_log_probs = []
        for single_token_mask, letter_mask in zip(self._single_token_masks, self._letter_masks, strict=True):
            two_token_log_probs = bracket_log_probs + np.logaddexp.reduce(
                log_probs[..., 1:, letter_mask], axis=-1
            )
            variant_log_probs = np.concatenate(
                [log_probs[..., 0, single_token_mask], two_token_log_probs], axis=-1
            )
            answer_log_probs.append(np.logaddexp.reduce(variant_log_probs, axis=-1))
        return np.stack(answer_log_probs, axis=-1)
