"""Checks the structure of the Rust source, for `make lint`. It prints each violation.

- No files of a crate import one another in a circle. A name that is re-exported counts as coming
  from the file that defines it. Comments and `#[cfg(test)]` modules do not count.
- No crate depends on one that it should know nothing of. Cargo itself forbids circles of crates.
- The engine and membership have no global variables. Their `clippy.toml` forbids clocks and I/O.
"""

import re
import subprocess
import sys
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).parents[1]
#: For each crate, those that it may not use, directly or through others.
FORBIDDEN = {
    "bluefog-membership": {"bluefog-tensor", "bluefog-control", "libc"},
    "bluefog-engine": {"bluefog-control", "cudarc", "libloading", "mpi", "rustix"},
    "bluefog-links": {"bluefog-cuda", "mpi"},
    "bluefog-core": {"bluefog-launcher", "mpi", "pyo3"},
    "bluefog-launcher": {"bluefog-engine", "mpi", "pyo3"},
    "bluefog-topology": {"bluefog-engine", "mpi", "pyo3"},
}
WITHOUT_GLOBALS = ["core/engine/src", "core/membership/src"]
_NOT_CODE = re.compile(
    r"""//[^\n]*|/\*.*?\*/|\br(#*)".*?"\1|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])'"""
    r"|^#\[cfg\(test\)\]\n(?:#[^\n]*\n)*mod \w+ \{.*?^\}",
    re.DOTALL | re.MULTILINE,
)


def code_of(file):
    return _NOT_CODE.sub("", file.read_text(encoding="utf-8"))


def expand(tree):
    """The paths in a `use` tree: `a::{b, c::d}` gives `a::b` and `a::c::d`."""
    while group := re.search(r"((?:\w+::)*)\{([^{}]*)\}", tree):
        items = [group[1] + item.strip() for item in group[2].split(",") if item.strip()]
        tree = tree[: group.start()] + ",".join(items) + tree[group.end() :]
    return [path.strip() for path in tree.split(",")]


def imports(source):
    """For each file under a crate's `src` folder, the other files there that it uses."""
    files = {}
    for file in sorted(source.rglob("*.rs")):
        module = file.relative_to(source).with_suffix("").parts
        files[module[:-1] if module[-1] in ("lib", "mod") else module] = file
    names, paths = {}, {}
    for module, file in files.items():
        code = code_of(file)
        used = [path for tree in re.findall(r"\buse ([^;]+);", code) for path in expand(tree)]
        used = [re.findall(r"\w+", path.replace("::self", "")) for path in used]
        origins = [path[:-2] if "as" in path else path for path in used]
        names[module] = {path[-1]: origin for path, origin in zip(used, origins, strict=True)}
        inline = re.findall(r"(?<![\w:])\w+(?:::\w+)+", re.sub(r"\buse [^;]+;", "", code))
        paths[module] = [*origins, *(path.split("::") for path in inline)]

    def resolve(module, path):
        """The module that defines what `path` names in `module`; `None` for another crate's."""
        for index, name in enumerate(path):
            if name in ("crate", "self", "super"):
                module = {"crate": (), "self": module, "super": module[:-1]}[name]
            elif (*module, name) in files:
                module = (*module, name)
            elif (origin := names[module].get(name)) and origin[0] != name:
                return resolve(module, [*origin, *path[index + 1 :]])
            else:
                return module if index else None
        return module

    return {
        file: {files[it] for path in paths[module] if (it := resolve(module, path)) in files}
        - {file}
        for module, file in files.items()
    }


def circles(source):
    """Lists of files in which each imports the next. Each is cut before the next is sought."""
    graph = imports(source)
    while True:
        try:
            TopologicalSorter(graph).prepare()
            return
        except CycleError as error:
            circle = error.args[1][::-1]
        yield circle
        graph[circle[-2]].remove(circle[-1])


def violations():
    for manifest in sorted([*ROOT.glob("*/Cargo.toml"), *ROOT.glob("*/*/Cargo.toml")]):
        for circle in circles(manifest.with_name("src")):
            yield "circle: " + " -> ".join(str(file.relative_to(ROOT)) for file in circle)
    for crate, forbidden in FORBIDDEN.items():
        command = ["cargo", "tree", "--locked", "--edges=normal", "--prefix=none", "-p", crate]
        lines = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()
        for used in sorted(forbidden & {line.split()[0] for line in lines}):
            yield f"{crate} must not depend on {used}"
    for folder in WITHOUT_GLOBALS:
        for file in sorted((ROOT / folder).rglob("*.rs")):
            if re.search(r"(?<!')\bstatic\b", code_of(file)):
                yield f"{file.relative_to(ROOT)} has a global variable"


if __name__ == "__main__":
    sys.exit("\n".join(violations()) or None)
