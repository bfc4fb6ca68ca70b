"""Probe how a language model represents ethical frameworks, with baselines and statistical controls."""

import lazy_loader

# The names in __init__.pyi are imported lazily, so that `moralprobe --help` does not import torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
