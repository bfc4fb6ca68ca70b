"""Monitors, and scoring of new input with the probes of a completed run."""
