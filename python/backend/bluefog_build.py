"""The build backend: maturin, plus the `bfrun` binary and the MPI plugin.

The setting `manylinux=ARCH` makes a portable wheel; without it, the wheel is for this machine.
Run as a script, it executes a command in rsmpi's environment: `bluefog_build.py cargo test`.
"""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import maturin
from maturin import (
    build_sdist,
    get_requires_for_build_editable,
    get_requires_for_build_sdist,
    get_requires_for_build_wheel,
)

import build_environment
import manylinux_wheel

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
]

PYTHON = Path(__file__).resolve().parents[1]
#: maturin adds what is here to the wheel.
DATA = PYTHON / "wheel-data"

Settings = dict[str, Any] | None


def build_wheel(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    package = DATA / "platlib" / "bluefog"
    arch = (config_settings or {}).get("manylinux")
    if not arch:
        _build_programs(package)
        return str(maturin.build_wheel(wheel_directory, config_settings, metadata_directory))
    target = manylinux_wheel.use_zig(arch, PYTHON.parent / "target" / "zig")
    _build_programs(package, ["--target", target])
    arguments = ["--target", target, "--compatibility", manylinux_wheel.POLICY]
    name = maturin.build_wheel(wheel_directory, {"maturin.build-args": arguments})
    manylinux_wheel.check(Path(wheel_directory, name), arch)
    return str(name)


def build_editable(*args: Any, **kwargs: Any) -> str:
    _build_programs(PYTHON / "bluefog")
    return str(maturin.build_editable(*args, **kwargs))


def _build_programs(package: Path, options: Sequence[str] = ()) -> None:
    """Put `bfrun` among the wheel's scripts, and the plugin in the folder `package`."""
    if shutil.which("cargo") is None:
        raise SystemExit("building bluefog-rs needs Rust, and `cargo` is not on PATH")
    build_environment.prepare_for_rsmpi()
    command = ["cargo", "build", "--release", "--message-format=json-render-diagnostics", *options]
    packages = ["--package", "bluefog-launcher", "--package", "bluefog-mpi-plugin"]
    report = subprocess.check_output([*command, *packages])
    files = [
        Path(file) for line in report.splitlines() for file in json.loads(line).get("filenames", ())
    ]
    built = {file.name: file for file in files}
    shutil.rmtree(DATA, ignore_errors=True)
    for name, folder in [("bfrun", DATA / "scripts"), ("libbluefog_mpi_plugin.so", package)]:
        folder.mkdir(parents=True, exist_ok=True)
        # Writing over the file would crash a job that has it loaded.
        (folder / name).unlink(missing_ok=True)
        shutil.copy(built[name], folder)


if __name__ == "__main__":
    build_environment.prepare_for_rsmpi()
    libraries = build_environment.mpi_prefix() / "lib"
    build_environment.append("LD_LIBRARY_PATH", str(libraries), os.pathsep)
    os.execvp(sys.argv[1], sys.argv[1:])
