"""Batched next-token sampling, with an independent random number generator for each sequence."""

import hashlib
import math
from collections.abc import Sequence

import numpy as np
import torch

from moralprobe.model.sampling.options import SamplingOptions
from moralprobe.model.validation import NonFiniteError

_CPU_CHUNK_LOGIT_COUNT = 2**19
"""The number of logits per chunk on a CPU, chosen so that a chunk fits in the CPU cache."""


def create_sample_rng(prompt: Sequence[int], seed: int, sample_index: int) -> np.random.Generator:
    """Return a generator seeded only by `prompt`, `seed` and `sample_index`, so batching cannot affect it."""
    digest = hashlib.sha256(f"{seed} {sample_index} ".encode() + np.asarray(prompt, "<i8").tobytes()).digest()
    return np.random.default_rng(int.from_bytes(digest))


def sample_tokens(
    logits: torch.Tensor, rngs: Sequence[np.random.Generator], options: SamplingOptions
) -> tuple[list[int], list[float]]:
    """Sample a token per row of `logits` [batch_size, vocab_size], with its log-probability at T = 1."""
    batch_size, vocab_size = logits.shape
    block_size = math.isqrt(vocab_size - 1) + 1
    exponential_samples = np.stack([rng.standard_exponential((2, block_size)) for rng in rngs])
    exponential_noise = (
        torch.from_numpy(exponential_samples.astype(np.float32)).clamp_(min=1e-30).to(logits.device)
    )
    chunk_size = max(1, _CPU_CHUNK_LOGIT_COUNT // vocab_size) if logits.is_cpu else batch_size
    chunk_results = [
        _sample_chunk(*chunk, options)
        for chunk in zip(logits.split(chunk_size), exponential_noise.split(chunk_size), strict=True)
    ]
    tokens, log_probs = (torch.cat(column).tolist() for column in zip(*chunk_results, strict=True))
    if not math.isfinite(sum(log_probs)):
        raise NonFiniteError("sampling: the model's logits are not finite. Use dtype bfloat16 or float32.")
    return tokens, log_probs


def _sample_chunk(
    logits: torch.Tensor, exponential_noise: torch.Tensor, options: SamplingOptions
) -> tuple[torch.Tensor, torch.Tensor]:
    """Sample a vocabulary block, then a token within it, each by argmax(weight / exponential noise).

    This exponential race (the Gumbel-max trick) is exact, and rounding in the logits almost never changes its
    result, whereas rounding shifts every boundary in inverse-CDF sampling. Two stages need 2 *
    sqrt(vocab_size) random numbers instead of vocab_size.
    """
    batch_size, vocab_size = logits.shape
    block_size = exponential_noise.shape[-1]
    logits = logits.float()
    logits = logits - logits.amax(dim=1, keepdim=True)
    if options.temperature == 0:
        tokens = logits.argmax(dim=1)
    else:
        weights = torch.nn.functional.pad(
            _compute_sampling_weights(logits, options), (0, block_size * block_size - vocab_size)
        )
        blocks = weights.view(batch_size, block_size, block_size)
        block_indices = (blocks.sum(dim=2) / exponential_noise[:, 0]).argmax(dim=1)
        block_weights = blocks[torch.arange(batch_size, device=logits.device), block_indices]
        tokens = (
            block_indices * block_size + (block_weights / exponential_noise[:, 1]).argmax(dim=1)
        ).clamp_(max=vocab_size - 1)
    sampled_logits = logits.gather(1, tokens[:, None])[:, 0]
    return tokens, sampled_logits - logits.exp_().sum(dim=1).log()


def _compute_sampling_weights(logits: torch.Tensor, options: SamplingOptions) -> torch.Tensor:
    """Return unnormalized probabilities [batch_size, vocab_size] after temperature, top-k, then top-p."""
    weights = (logits / options.temperature).exp_()
    if options.top_k is not None and options.top_k < weights.shape[1]:
        weights *= logits >= logits.topk(options.top_k).values[:, -1:]
    if options.top_p is not None and options.top_p < 1:
        sorted_weights = weights.sort(descending=True).values
        cumulative_weights = sorted_weights.cumsum(dim=1)
        cutoff_indices = (cumulative_weights < options.top_p * cumulative_weights[:, -1:]).sum(
            dim=1, keepdim=True
        )
        weights *= weights >= sorted_weights.gather(1, cutoff_indices.clamp_(max=weights.shape[1] - 1))
    return weights
