"""Batched response generation."""
