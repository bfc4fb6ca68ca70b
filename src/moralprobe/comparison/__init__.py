"""Comparison of completed runs."""
