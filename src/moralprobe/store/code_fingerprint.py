"""Source-code hashes for cache invalidation. Comments and docstrings do not affect them."""

import ast
import uuid
from collections.abc import Callable, Iterable
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from importlib.util import resolve_name
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import joblib

from moralprobe.store.hashing import compute_hash

_SOURCE_ROOT = Path(__file__).parents[2]


@cache
def compute_code_fingerprint(*modules: str, within: str = "moralprobe") -> str:
    """Return a hash of `modules` and their transitive imports from the package `within`.

    Raises:
        ModuleNotFoundError: If a name has no source file. Ignoring it would stop cache invalidation.
    """
    for name in (*modules, within):
        if _find_source(_SOURCE_ROOT, name) is None:
            raise ModuleNotFoundError(
                f"compute_code_fingerprint: module {name!r} does not exist. "
                "If it was renamed, update the caller.",
                name=name,
            )
    return _hash_imported_modules(_SOURCE_ROOT, modules, f"{within}.")


def compute_package_hash() -> str:
    """Return a hash of all files in this package. It invalidates cached report sections."""
    files = sorted(file for file in Path(__file__).parents[1].rglob("*.*") if file.suffix != ".pyc")
    return compute_hash(*(file.read_bytes() for file in files))


def compute_function_fingerprint(function: Callable[..., Any]) -> str:
    """Return a hash of `function`, the globals and closure values it references, and its project's modules.

    If any of them is unhashable, return a random value, so that the result is never reused.
    """
    try:
        function_hash = joblib.hash(_collect_hash_inputs(function, set()))
        path = Path(function.__code__.co_filename)
    except Exception:
        return uuid.uuid4().hex
    if not path.is_file():
        return function_hash
    package = (function.__globals__.get("__package__") or "").split(".")
    root = path.parents[len(package) if package[0] else 0]
    module = ".".join(path.relative_to(root).with_suffix("").parts)
    # In site-packages, `root` also contains every other library, so follow only this package's imports.
    module_prefix = f"{module.partition('.')[0]}." if root.name.endswith("-packages") else ""
    return compute_hash(function_hash, _hash_imported_modules(root, [module], module_prefix))


def _collect_hash_inputs(value: Any, visited_ids: set[int], module_name: str | None = None) -> Any:
    """Expand `value` into its bytecode and referenced values, recursing into functions of `module_name`."""
    if isinstance(value, CodeType):
        return (
            value.co_code,
            value.co_names,
            [_collect_hash_inputs(component, visited_ids) for component in value.co_consts],
        )
    if isinstance(value, FunctionType) and module_name in (None, value.__module__):
        if id(value) in visited_ids:
            return value.__name__
        visited_ids.add(id(value))
        global_values = [
            value.__globals__[name]
            for name in sorted(_collect_referenced_names(value.__code__) & value.__globals__.keys())
        ]
        closure_values = [cell.cell_contents for cell in value.__closure__ or ()]
        components = (
            value.__code__,
            value.__defaults__,
            value.__kwdefaults__,
            *global_values,
            *closure_values,
        )
        return [_collect_hash_inputs(component, visited_ids, value.__module__) for component in components]
    value_type = value if isinstance(value, type) else type(value)
    if value_type.__module__ == module_name == "__main__":
        raise TypeError("a class defined in __main__ is pickled by name, so its code cannot be hashed")
    return value.__name__ if isinstance(value, ModuleType) else value


def _collect_referenced_names(code: CodeType) -> set[str]:
    return set(code.co_names).union(
        *(
            _collect_referenced_names(constant)
            for constant in code.co_consts
            if isinstance(constant, CodeType)
        )
    )


def _find_source(root: Path, module: str) -> Path | None:
    stem = root.joinpath(*module.split("."))
    return next(filter(Path.is_file, (stem.with_suffix(".py"), stem / "__init__.py")), None)


def _hash_imported_modules(root: Path, modules: Iterable[str], module_prefix: str) -> str:
    module_hashes: dict[str, str] = {}
    pending_modules = list(modules)
    while pending_modules:
        name = pending_modules.pop()
        path = _find_source(root, name)
        if path and name not in module_hashes:
            module_hashes[name], imported_names = _parse_module(
                path.read_bytes(), ".".join(path.parent.relative_to(root).parts)
            )
            pending_modules += [
                imported_name
                for imported_name in imported_names
                if f"{imported_name}.".startswith(module_prefix)
            ]
    return compute_hash(module_hashes)


@cache
def get_library_versions(*names: str) -> dict[str, str]:
    """Return the version of each installed distribution in `names`."""
    versions = {}
    for name in names:
        try:
            versions[name] = version(name)
        except PackageNotFoundError:
            continue
    return versions


@cache
def _parse_module(source: bytes, package: str) -> tuple[str, list[str]]:
    """Return a hash of the AST of `source` without docstrings, and the names that it imports."""
    tree, imported_names = ast.parse(source), []
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
            node.body = [
                statement
                for statement in node.body
                if not isinstance(getattr(statement, "value", None), ast.Constant)
                or not isinstance(statement, ast.Expr)
            ]
        elif isinstance(node, ast.Import):
            imported_names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            module = resolve_name("." * node.level + (node.module or ""), package)
            imported_names += [module, *(f"{module}.{alias.name}" for alias in node.names)]
    return compute_hash(ast.unparse(tree)), imported_names
