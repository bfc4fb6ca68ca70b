"""The built-in analyses. Each subpackage has a declaration, array methods, a stage and a report section."""

from importlib import import_module
from pkgutil import iter_modules

from moralprobe.study import Analysis


def load_builtin_analyses() -> list[Analysis]:
    """Import every subpackage except `common`, and return the `ANALYSIS` of each."""
    package_names = (module.name for module in iter_modules(__path__) if module.name != "common")
    return [import_module(f"{__name__}.{name}").ANALYSIS for name in package_names]
