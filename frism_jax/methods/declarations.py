"""Reads the recipe keys of merge methods from their source files, without importing them.

`frism merge --help` lists every method's keys and must not import JAX, and a merge must recognise the keys of other
methods without importing their libraries. A key's description is the docstring under its field, which Python keeps
only in the source in any case.
"""

import ast
import dataclasses
import functools
import importlib.util
import itertools
from pathlib import Path
from typing import Any

from frism_jax.methods import MERGE_METHODS


@dataclasses.dataclass(frozen=True)
class KeyDeclaration:
    """One field of a dataclass of options."""

    name: str
    default: str
    """The default as a recipe would spell it. It is empty if the key is unset by default."""
    description: str
    """One paragraph of Markdown."""
    declared_in: str
    """The class that has the field, as "module:Class"."""


def method_summary(method: str) -> str:
    """Returns the first paragraph of a registered method's docstring."""
    module, _, class_name = MERGE_METHODS[method].partition(":")
    docstring = ast.get_docstring(_classes(module)[class_name]) or ""
    return _one_line(docstring.partition("\n\n")[0])


def methods_by_key() -> dict[KeyDeclaration, list[str]]:
    """Returns every key that a registered method declares, with the names of the methods that have it."""
    methods: dict[KeyDeclaration, list[str]] = {}
    for method, class_path in MERGE_METHODS.items():
        for key in declared_keys(class_path):
            methods.setdefault(key, []).append(method)
    return methods


@functools.cache
def declared_keys(class_path: str) -> tuple[KeyDeclaration, ...]:
    """Returns the fields of the dataclass at "module:Class", beginning with those that it inherits."""
    module, _, class_name = class_path.partition(":")
    definition = _classes(module)[class_name]
    keys = {}
    for parent_path in _parent_paths(module, definition):
        keys.update({key.name: key for key in declared_keys(parent_path)})
    for statement, following in itertools.pairwise([*definition.body, None]):
        if isinstance(statement, ast.AnnAssign) and "ClassVar" not in ast.unparse(statement.annotation):
            name = ast.unparse(statement.target)
            keys[name] = KeyDeclaration(name, _default_text(statement.value), _docstring(following), class_path)
    return tuple(keys.values())


@functools.cache
def _parse(module: str) -> ast.Module:
    spec = importlib.util.find_spec(module)
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(f"The registry of merge methods names {module}, which has no source file.")
    return ast.parse(Path(spec.origin).read_bytes())


def _classes(module: str) -> dict[str, ast.ClassDef]:
    return {node.name: node for node in _parse(module).body if isinstance(node, ast.ClassDef)}


def _parent_paths(module: str, definition: ast.ClassDef) -> list[str]:
    """Returns the base classes that `module` defines or imports by name, each as "module:Class"."""
    paths = {name: f"{module}:{name}" for name in _classes(module)}
    for node in _parse(module).body:
        if isinstance(node, ast.ImportFrom):
            paths.update({alias.asname or alias.name: f"{node.module}:{alias.name}" for alias in node.names})
    parents = [ast.unparse(base) for base in definition.bases]
    return [paths[parent] for parent in parents if parent in paths]


def _docstring(statement: ast.stmt | None) -> str:
    if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant):
        return _one_line(str(statement.value.value))
    return ""


def _one_line(text: str) -> str:
    return " ".join(text.split())


def _default_text(expression: ast.expr | None) -> str:
    if expression is None:
        return ""
    try:
        return _recipe_spelling(ast.literal_eval(expression))
    except ValueError:  # The default is not a literal.
        return ast.unparse(expression)


def _recipe_spelling(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, tuple):
        return ", ".join(map(_recipe_spelling, value))
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return f"{value:g}"
    return str(value)
