"""Reads the recipe keys of merge methods from their source files, without importing them.

`frism merge --help` lists every method's keys and must not import JAX, and a merge must check the keys of other
methods without importing their libraries. A key's description is the docstring under its field, which Python keeps
only in the source in any case.
"""

import ast
import builtins
import dataclasses
import functools
import importlib.util
import itertools
import pkgutil
from pathlib import Path
from typing import Any

from frism_jax.methods import MERGE_METHODS


@dataclasses.dataclass(frozen=True)
class KeyDeclaration:
    """One field of a dataclass of options."""

    name: str
    annotation: str
    """The source text of its type."""
    default_source: str
    """The source text of its default."""
    description: str
    """One paragraph of Markdown."""
    declared_in: str
    """The class that has the field, as "module:Class"."""

    @property
    def default(self) -> str:
        """The default as a recipe would spell it. It is empty if the key is unset by default."""
        try:
            return _recipe_spelling(ast.literal_eval(self.default_source))
        except ValueError:  # The default is not a literal.
            return self.default_source

    def default_value(self) -> Any:
        """Returns the default. The method's module is imported only if that is not a literal."""
        try:
            return ast.literal_eval(self.default_source)
        except ValueError:
            return getattr(pkgutil.resolve_name(self.declared_in), self.name)

    def type_hint(self) -> Any:
        """Returns the type, as `typing.get_type_hints` would, but imports only the names that the annotation uses.

        So the method's module is imported only if it defines one of those names itself.
        """
        module, _, _ = self.declared_in.partition(":")
        imported = _imported_names(module)
        names = {node.id for node in ast.walk(ast.parse(self.annotation)) if isinstance(node, ast.Name)}
        paths = {name: imported.get(name, f"{module}:{name}") for name in names if not hasattr(builtins, name)}
        return eval(self.annotation, {name: pkgutil.resolve_name(path) for name, path in paths.items()})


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
            keys[name] = KeyDeclaration(
                name=name,
                annotation=ast.unparse(statement.annotation),
                default_source=ast.unparse(statement.value or ast.Constant(None)),
                description=_docstring(following),
                declared_in=class_path,
            )
    return tuple(keys.values())


@functools.cache
def _parse(module: str) -> ast.Module:
    spec = importlib.util.find_spec(module)
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(f"The registry of merge methods names {module}, which has no source file.")
    return ast.parse(Path(spec.origin).read_bytes())


def _classes(module: str) -> dict[str, ast.ClassDef]:
    return {node.name: node for node in _parse(module).body if isinstance(node, ast.ClassDef)}


def _imported_names(module: str) -> dict[str, str]:
    """Returns where each name that `module` imports with `from ... import` comes from, as "module:name"."""
    paths = {}
    for node in _parse(module).body:
        if isinstance(node, ast.ImportFrom):
            paths.update({alias.asname or alias.name: f"{node.module}:{alias.name}" for alias in node.names})
    return paths


def _parent_paths(module: str, definition: ast.ClassDef) -> list[str]:
    """Returns the base classes that `module` defines or imports by name, each as "module:Class"."""
    paths = {name: f"{module}:{name}" for name in _classes(module)} | _imported_names(module)
    parents = [ast.unparse(base) for base in definition.bases]
    return [paths[parent] for parent in parents if parent in paths]


def _docstring(statement: ast.stmt | None) -> str:
    if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant):
        return _one_line(str(statement.value.value))
    return ""


def _one_line(text: str) -> str:
    return " ".join(text.split())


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
