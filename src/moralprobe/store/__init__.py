"""On-disk storage: the inference cache, the run directory and artifact files."""
