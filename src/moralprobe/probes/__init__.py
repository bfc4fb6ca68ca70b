"""Linear probe training and inference. Only training imports torch."""

from moralprobe.probes.fit import Family, fit_probe_batch, fit_probes
from moralprobe.probes.linear_probes import ConvergenceError, ProbeBatch, Probes
