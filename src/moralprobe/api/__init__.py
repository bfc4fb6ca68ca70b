"""The public API, which connects the study engine, the models and the report."""
