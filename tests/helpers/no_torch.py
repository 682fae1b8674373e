"""Once imported, torch seems not to be installed."""

from importlib.machinery import PathFinder

_find = PathFinder.find_spec
PathFinder.find_spec = lambda name, *rest, **more: None if name == "torch" else _find(name, *rest, **more)
