"""The transformers backend: loading, tokenization, activation extraction, sampling and steering."""
