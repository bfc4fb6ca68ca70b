"""Tokenization, chat encoding and special-token escaping. These need no model weights."""
