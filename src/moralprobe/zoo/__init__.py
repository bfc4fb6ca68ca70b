"""Self-test models: tiny transformers, trained on synthetic text, with known ground truth for the claims."""
