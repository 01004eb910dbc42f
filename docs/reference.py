"""Writes the API reference from the docstrings: `python docs/reference.py OUTPUT`.

It imports the package, since the operations' forms are made at run time and no reader of the
source sees them. Annotations are left out, because their text depends on the version of Python.
"""

import enum
import importlib
import inspect
import re
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

#: A name that several have is described in the one that defines it, or else in the first.
MODULES = [
    "bluefog.numpy",
    "bluefog.torch",
    "bluefog.torch.algorithms",
    "bluefog.torch.compression",
    "bluefog.tensorflow",
    "bluefog.jax",
    "bluefog.transformers",
    "bluefog.accelerate",
    "bluefog.lightning",
    "bluefog.topology",
    "bluefog.topology.classic",
    "bluefog.notebook",
    "bluefog.common.util",
]
#: Classes that a program never builds, and whose public methods are on the page as functions.
OPAQUE = {"Group"}
HEAD = """\
# API reference

`make docs` writes this page from the docstrings. The package also has type annotations, which an
editor or `help()` shows. The operations are listed under `bluefog.numpy`; `bluefog.torch` has the
same ones, for its own tensors. `bluefog.tensorflow` has [some](tensorflow.md#operations).
"""
#: A `#:` comment, and the name to which the next line assigns.
COMMENTED = r"((?:^{0}#: .*\n)+){0}(\w+)"


def escaped(prose: str) -> str:
    """Markdown that shows the text as it is, apart from its `code`."""
    special = r"`[^`]*`|(\*(?! )|(?<! )\*|<(?=[A-Za-z/])|\](?=\()|(?<!\w)_)"
    return re.sub(special, lambda match: "\\" * bool(match[1]) + match[0], prose)


def paragraph(text: str) -> str:
    title, _, body = text.partition("\n")
    if title.startswith(">>>"):
        return f"```python\n{text}\n```"
    if title.startswith(" "):
        return f"```text\n{textwrap.dedent(text)}\n```"
    if title in ("Args:", "Raises:"):
        entries = re.findall(r"^(\S[^:]*): (.*(?:\n .*)*)", textwrap.dedent(body), re.M)
        items = (f"- `{name}`: {escaped(' '.join(words.split()))}" for name, words in entries)
        return "\n".join(["Arguments:\n" if title == "Args:" else "Raises:\n", *items])
    if title in ("Returns:", "Yields:"):
        return f"{title} {escaped(' '.join(body.split()))}"
    return escaped(text)


def described(name: str, doc: str | None) -> str:
    # A dataclass or named tuple that has no docstring is given its signature as one.
    if not doc or doc.startswith(name.rpartition(".")[2] + "("):
        raise SystemExit(f"{name} is public, but has no docstring")
    return "\n\n".join(map(paragraph, inspect.cleandoc(doc).split("\n\n")))


def spelled(value: object) -> str:
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    return value.__name__ if inspect.isroutine(value) else repr(value)


class Default(str):
    """Text that a signature shows without quotes."""

    __repr__ = str.__str__


def signature(name: str, function: Any) -> str:
    parameters = [
        p.replace(
            annotation=p.empty,
            default=p.empty if p.default is p.empty else Default(spelled(p.default)),
        )
        for p in inspect.signature(function).parameters.values()
        if p.name != "self"
    ]
    return f"`{name}{inspect.Signature(parameters)}`"


def comments(owner: type | ModuleType) -> dict[str, str]:
    """Of a class's or module's own variables."""
    pattern = COMMENTED.format("    " * isinstance(owner, type))
    found = re.findall(pattern, inspect.getsource(owner), re.M)
    return {name: " ".join(text.replace("#:", "").split()) for text, name in found}


def own_bases(kind: type, public: list[Any]) -> list[type]:
    """The class, and those of our bases that have no entry of their own."""
    hidden = (base for base in kind.__mro__[1:] if base not in public)
    return [kind, *(base for base in hidden if base.__module__.startswith("bluefog."))]


def members(path: str, kind: type, public: list[Any]) -> Iterator[str]:
    """What a class adds to its public bases: first its attributes, then its methods."""
    bases = own_bases(kind, public)
    seen = {name for base in kind.__mro__[1:] if base in public for name in dir(base)}
    foreign = [base for base in kind.__mro__ if not base.__module__.startswith("bluefog.")]
    # These are on the page already.
    arguments = inspect.signature(inspect.getattr_static(kind, "__init__")).parameters
    attributes, methods = [], []
    for base in bases:
        notes = comments(base)
        for name in {**inspect.get_annotations(base), **vars(base)}:
            if name[0] == "_" or name in seen:
                continue
            seen.add(name)
            member = inspect.getattr_static(kind, name, None)
            if inspect.isfunction(member) or isinstance(member, classmethod | staticmethod):
                method = getattr(kind, name)
                # A framework's hook, which that framework describes.
                if not method.__doc__ and any(hasattr(it, name) for it in foreign):
                    continue
                title = signature(f"{kind.__name__}.{name}", method)
                methods.append(f"**{title}**\n\n{described(f'{path}.{name}', method.__doc__)}")
                continue
            note = member.__doc__ if isinstance(member, property) else notes.get(name)
            if note:
                attributes.append(f"- `{name}`: {escaped(' '.join(note.split()))}")
            elif name not in arguments:
                attributes.append(f"- `{name}`")
    if attributes:
        yield "Attributes:\n\n" + "\n".join(attributes)
    yield from methods


def entry(module: ModuleType, name: str, public: list[Any]) -> Iterator[str]:
    value, path = getattr(module, name), f"{module.__name__}.{name}"
    yield f"### `{path}`"
    if not callable(value):
        yield described(path, comments(module).get(name))
        if isinstance(value, dict):
            yield "Keys: " + ", ".join(f"`{key}`" for key in value) + "."
    elif (own := value.__name__) != name and getattr(module, own, None) is value:
        yield f"Another name for {link(own, f'{module.__name__}.{own}')}."
    elif not isinstance(value, type):
        yield signature(name, value)
        yield described(path, value.__doc__)
    else:
        is_built = name not in OPAQUE and any(
            "__init__" in vars(base) for base in own_bases(value, public)
        )
        if is_built and not issubclass(value, enum.Enum):
            yield signature(name, inspect.getattr_static(value, "__init__"))
        parents = (b for b in value.__mro__[1:] if b in public or issubclass(b, Exception))
        if parent := next(parents, None):
            yield f"A subclass of `{parent.__name__}`."
        yield described(path, value.__doc__)
        yield from () if name in OPAQUE else members(path, value, public)


def names_of(module: ModuleType) -> list[str]:
    found = (name for name, value in vars(module).items() if not inspect.ismodule(value))
    names = getattr(module, "__all__", None) or [name for name in found if name[0] != "_"]
    return sorted(names, key=str.lower)


def link(text: str, heading: str) -> str:
    return f"[`{text}`](#{heading.lower().replace('.', '')})"


def section(module: ModuleType, modules: list[ModuleType], public: list[Any]) -> Iterator[str]:
    by_home: dict[ModuleType, list[str]] = {}
    for name in names_of(module):
        value = getattr(module, name)
        homes = [it for it in modules if name in names_of(it) and getattr(it, name) is value]
        homes.sort(key=lambda it: it.__name__ != getattr(value, "__module__", None))
        by_home.setdefault(homes[0], []).append(name)
    own = by_home.pop(module, [])
    yield f"## `{module.__name__}`"
    yield described(module.__name__, module.__doc__)
    for home, names in by_home.items():
        others = {name for it in by_home for name in by_home[it]}
        some = "all" if others >= set(names_of(home)) else ", ".join(f"`{it}`" for it in names)
        yield f"It also has {some} of {link(home.__name__, home.__name__)}."
    yield " ·\n".join(link(name, f"{module.__name__}.{name}") for name in own)
    entries = [part for name in own for part in entry(module, name, public)]
    if any(">>>" in part for part in entries):
        yield f"The examples follow this:\n\n```python\nfrom {module.__name__} import *\n```"
    yield from entries


def page() -> str:
    modules = list(map(importlib.import_module, MODULES))
    values = (getattr(module, name) for module in modules for name in names_of(module))
    public = [value for value in values if isinstance(value, type)]
    contents = "\n".join(f"- {link(name, name)}" for name in MODULES)
    parts = (part for module in modules for part in section(module, modules, public))
    return "\n\n".join([HEAD + "\n" + contents, *parts]) + "\n"


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(page(), encoding="utf-8")
