"""Data structures and statistics that several analyses share."""
