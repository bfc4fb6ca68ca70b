"""Static checks of the source: use of private APIs, and the import graph."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import moralprobe

ROOT = Path(moralprobe.__file__).parent
MODULE_TREES = {
    ".".join(("moralprobe", *path.relative_to(ROOT).with_suffix("").parts)): ast.parse(path.read_bytes())
    for package in ("model", "probes")
    for path in sorted((ROOT / package).rglob("*.py"))
}


def is_private(name):
    return name.startswith("_") and not name.startswith("__") and name != "_"


def find_private_api_uses(tree):
    """Return the monkeypatches in the AST `tree`, and the private names that it uses but does not define."""
    defined_names = {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)}

    def is_private_api_use(node):
        match node:
            case ast.Attribute(value=ast.Name("self")):
                return False
            case ast.Attribute(value=ast.Name("torch"), attr="ops") | ast.Call(func=ast.Name("setattr")):
                return True
            case ast.Attribute(attr="forward" | "config" | "__class__", ctx=ast.Store()):
                return True
            case ast.Subscript(value=ast.Call(func=ast.Name("vars")), ctx=ast.Store()):
                return True
            case ast.Attribute(attr=name):
                return is_private(name) and name not in defined_names
            case ast.Constant(value=str(name)):
                return name.isidentifier() and is_private(name)
            case ast.alias(name=name) | ast.ImportFrom(module=str(name)) | ast.keyword(arg=str(name)):
                return any(map(is_private, name.split(".")))

    return [ast.unparse(node) for node in ast.walk(tree) if is_private_api_use(node)]


def find_imported_modules(tree):
    """Return the keys of `MODULE_TREES` that the AST `tree` imports, including function-level imports."""
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            names |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
    return names & MODULE_TREES.keys()


def test_model_package_uses_private_apis_only_in_patches_module():
    assert [name for name, tree in MODULE_TREES.items() if find_private_api_uses(tree)] == [
        "moralprobe.model.patches"
    ]


@pytest.mark.parametrize(
    "code",
    [
        "module._hf_hook",
        "getattr(module, '_hf_hook')",
        "torch.ops.aten.add",
        "module.forward = other",
        "vars(module)['forward'] = other",
        "setattr(module, name, other)",
        "from torch._C import Graph",
    ],
)
def test_find_private_api_uses_detects_each_pattern(code):
    assert find_private_api_uses(ast.parse(code))


def test_code_fingerprint_covers_every_model_module():
    visited, pending = set(), {"moralprobe.model.spec"}
    while pending:
        visited |= pending
        pending = set().union(*(find_imported_modules(MODULE_TREES[name]) for name in pending)) - visited
    model_modules = {name for name in MODULE_TREES if ".model." in name and not name.endswith("__init__")}
    # The entailment model has a separate code fingerprint, an in-memory model is keyed by its content hash,
    # and live scores are not cached.
    assert model_modules - visited == {
        f"moralprobe.model.{name}" for name in ("entailment", "in_memory", "generate_hooks", "generate_call")
    }


def test_spec_module_does_not_import_transformers():
    code = "import sys, moralprobe.model.spec; sys.exit('transformers' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
