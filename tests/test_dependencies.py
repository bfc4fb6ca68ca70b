"""`pyproject.toml` declares every imported library, with no pins or upper bounds."""

import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import grimp
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
GROUPS = {"base": PROJECT["dependencies"], **PROJECT["optional-dependencies"]}


def test_dependencies_cover_every_third_party_import():
    declared = {
        canonicalize_name(Requirement(line).name)
        for group in GROUPS.keys() - {"dev"}
        for line in GROUPS[group]
    }
    modules = grimp.build_graph("moralprobe", include_external_packages=True, cache_dir=None).modules
    imported = {module.partition(".")[0] for module in modules} - sys.stdlib_module_names - {"moralprobe"}
    distributions = packages_distributions()
    assert "torch" in imported
    assert not {
        name
        for name in imported
        if declared.isdisjoint(map(canonicalize_name, distributions.get(name, [name])))
    }


def test_dependencies_have_no_pins_or_upper_bounds():
    specifiers = [
        specifier for group in GROUPS.values() for line in group for specifier in Requirement(line).specifier
    ]
    assert {specifier.operator for specifier in specifiers} <= {">=", "!="}
