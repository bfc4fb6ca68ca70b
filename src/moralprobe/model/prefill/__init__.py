"""Forward passes over prompts: hidden states, answer probabilities and steering."""
