"""Notices if a function or class of some libraries is replaced, or gains or loses a method."""

import sys


def _code_in(owner):
    members = list(vars(owner).items())
    kinds = property | classmethod | staticmethod
    return {name: it for name, it in members if callable(it) or issubclass(type(it), kinds)}


class Snapshot:
    """Of the modules of `packages` that have been imported, and of their classes."""

    def __init__(self, *packages):
        names = [name for name in list(sys.modules) if name.partition(".")[0] in packages]
        self._modules = [(sys.modules[name], _code_in(sys.modules[name])) for name in names]
        values = (it for _, code in self._modules for it in code.values())
        classes = {id(it): it for it in values if issubclass(type(it), type)}.values()
        ours = (it for it in classes if str(it.__module__).partition(".")[0] in packages)
        self._classes = [(it, _code_in(it)) for it in ours]
        assert self._classes

    def changes(self):
        """Modules may gain names, since lazy imports add them."""
        found = []
        for owner, before in self._modules + self._classes:
            now = _code_in(owner)
            names = before.keys() | (now.keys() if isinstance(owner, type) else set())
            found += [f"{owner.__name__}.{it}" for it in names if before.get(it) is not now.get(it)]
        return sorted(found)
