"""Prompt rendering and choice parsing."""
