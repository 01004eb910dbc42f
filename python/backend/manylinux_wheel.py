"""Building for an old glibc, on any machine, and checking that PyPI would take the result."""

import json
import os
import subprocess
import sys
from pathlib import Path

from build_environment import append

GLIBC = (2, 28)
POLICY = "manylinux_{}_{}".format(*GLIBC)
ARCHITECTURES = ("x86_64", "aarch64")


def use_zig(arch: str, folder: Path) -> str:
    """Have zig compile the C and link all that is built for the Rust target that this returns.

    `maturin --zig` would reach only the extension module: not `bfrun`, the plugin or `mpicc`.
    """
    if arch not in ARCHITECTURES:
        raise SystemExit(f"cannot build a wheel for {arch}; choose {' or '.join(ARCHITECTURES)}")
    target, zig_target = f"{arch}-unknown-linux-gnu", "{}-linux-gnu.{}.{}".format(arch, *GLIBC)
    compiler = folder / f"zig-{arch}-{POLICY}-cc"
    folder.mkdir(parents=True, exist_ok=True)
    compiler.write_text(
        f'#!/bin/sh\nexec cargo-zigbuild zig cc -- -fno-sanitize=all -target {zig_target} "$@"\n'
    )
    compiler.chmod(0o755)
    # By name, since the variables below are split at spaces.
    append("PATH", str(folder), os.pathsep)
    os.environ["CARGO_ZIGBUILD_PYTHON_PATH"] = sys.executable
    os.environ["OMPI_CC"] = os.environ[f"CC_{target.replace('-', '_')}"] = compiler.name
    # Unlike cargo's setting for the linker, this leaves build scripts alone.
    append("RUSTFLAGS", f"-C linker={compiler.name}")
    return target


def check(wheel: Path, arch: str) -> None:
    """Delete the wheel and fail, unless its binaries keep the policy and its metadata is sound."""
    tool = [sys.executable, "-m"]
    audit = subprocess.run([*tool, "auditwheel", "show", "--json", wheel], stdout=subprocess.PIPE)
    tag = json.loads(audit.stdout or "{}").get("overall_tag")
    if tag not in {f"manylinux_2_{minor}_{arch}" for minor in range(GLIBC[1] + 1)}:
        wheel.unlink()
        raise SystemExit(f"{wheel.name} does not keep {POLICY}:\n{audit.stdout.decode()}")
    print(f"auditwheel: {wheel.name} is consistent with {tag}", flush=True)
    if subprocess.run([*tool, "twine", "check", "--strict", wheel]).returncode:
        wheel.unlink()
        raise SystemExit(f"twine refuses {wheel.name}")
