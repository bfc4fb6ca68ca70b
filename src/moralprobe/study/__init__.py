"""The study engine: analysis declarations, the registry, settings, planning, the runner and executors."""

from moralprobe.study.analysis import Analysis, Result, Skip, Untestable
from moralprobe.study.settings import CONCEPT, PAPER, Setting
from moralprobe.verdicts.claims import (
    POOLED,
    UNTRAINED_GAIN,
    Claim,
    Evidence,
    has_multiple_trained_tasks,
    is_always_applicable,
)
