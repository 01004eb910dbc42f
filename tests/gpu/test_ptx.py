"""The shipped PTX, checked with the NVIDIA compilers that `make test` installs. Needs no GPU."""

import platform
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "core/cuda/kernels"
COMPILER = FOLDER / "compile_ptx.py"
PTX = FOLDER / "mix.ptx"
KERNELS = re.findall(r"^KERNEL\((\w+),", (FOLDER / "mix.cu").read_text(), re.MULTILINE)
each_file = pytest.mark.parametrize("ptx", [PTX, FOLDER / "codecs.ptx"], ids=lambda it: it.stem)
# The machines for which NVIDIA has wheels of each set of compilers.
MACHINES = {"old": ["x86_64"], "new": ["x86_64", "aarch64"]}


def tool(age, name):
    if platform.machine() not in MACHINES[age]:
        pytest.skip(f"NVIDIA has no {platform.machine()} wheel of this compiler")
    path = ROOT / ".venv/cuda" / age / "nvidia" / name
    assert path.exists(), "run `make .venv/cuda/synced`"
    return path


def bodies(ptx=PTX):
    _, *parts = re.split(r"\.entry (\w+)\(", ptx.read_text())
    return dict(zip(parts[::2], parts[1::2], strict=True))


def instructions(text):
    """Each instruction's name and suffixes, such as ["mul", "rn", "f32"]."""
    names = re.findall(r"^\s*(?:@!?%p\d+\s+)?([a-z][\w.]*)\s.*;", text, re.MULTILINE)
    return [name.split(".") for name in names]


def is_wide(instruction):
    return re.fullmatch(r"v4\.[a-z]32|v2\.[a-z]64", ".".join(instruction[-2:]))


@each_file
def test_the_source_compiles_to_the_shipped_file(ptx, tmp_path):
    nvrtc = tool("old", "cuda_nvrtc/lib/libnvrtc.so.12")
    command = [sys.executable, COMPILER, nvrtc, ptx.with_suffix(".cu"), "new.ptx"]
    subprocess.run(command, cwd=tmp_path, check=True)
    # Out of the assertion, as pytest takes long to show how such long texts differ.
    is_current = (tmp_path / "new.ptx").read_bytes() == ptx.read_bytes()
    assert is_current, "run `make ptx`"


def test_a_compile_error_is_shown_and_writes_nothing(tmp_path):
    nvrtc = tool("old", "cuda_nvrtc/lib/libnvrtc.so.12")
    (tmp_path / "bad.cu").write_text("__global__ void bad() { missing(); }\n")
    command = [sys.executable, COMPILER, nvrtc, "bad.cu", "bad.ptx"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 1
    assert 'bad.cu(1): error: identifier "missing" is undefined' in result.stderr
    assert not (tmp_path / "bad.ptx").exists()


@each_file
def test_it_asks_for_no_more_than_cuda_12_0_and_pascal(ptx):
    assert "\n.version 8.0\n.target sm_60\n" in ptx.read_text()


def test_it_has_every_kernel():
    assert KERNELS
    assert sorted(bodies()) == sorted(KERNELS)


@pytest.mark.parametrize("kernel", KERNELS)
def test_each_product_and_sum_is_rounded(kernel):
    arithmetic = [
        instruction
        for instruction in instructions(bodies()[kernel])
        if instruction[0] in ("add", "sub", "mul", "mad", "fma")
        and instruction[-1].startswith(("f", "bf"))
    ]
    # Without `.rn`, the assembler is free to fuse a product with a sum.
    expected = set() if kernel.startswith("mix_u") else {"mul.rn", "add.rn"}
    assert {".".join(instruction[:-1]) for instruction in arithmetic} == expected


def test_the_codecs_fuse_no_product_with_a_sum():
    found = instructions((FOLDER / "codecs.ptx").read_text())
    arithmetic = [it for it in found if it[-1] in ("f32", "f64")]
    assert not [it for it in arithmetic if it[0] in ("fma", "mad")]
    assert {it[1] for it in arithmetic if it[0] in ("add", "sub", "mul", "div")} == {"rn"}


@each_file
def test_subnormals_are_kept(ptx):
    assert ".ftz" not in ptx.read_text()


@each_file
def test_no_local_memory_is_used(ptx):
    assert ".local" not in ptx.read_text()


@pytest.mark.parametrize("kernel", KERNELS)
def test_aligned_data_moves_16_bytes_at_once(kernel):
    # `.nc` loads read the plan.
    wide = [i[0] for i in instructions(bodies()[kernel]) if is_wide(i) and "nc" not in i]
    # The copy that a void plan makes has one of each, and so has the sum.
    assert wide.count("ld") >= 2
    assert wide.count("st") >= 2


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("age", "target"),
    [("old", f"sm_{number}") for number in (60, 70, 75, 80, 90)]
    + [("new", f"sm_{number}") for number in (100, 120)],
)
@each_file
def test_it_assembles_without_spills(ptx, age, target, tmp_path):
    ptxas = tool(age, "cuda_nvcc/bin/ptxas")
    command = [ptxas, "--verbose", "--warning-as-error", "--gpu-name", target, ptx]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    usage = dict(re.findall(r"Function properties for (\w+)\n\s*(.*)", result.stderr))
    nothing = "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads"
    assert usage == dict.fromkeys(bodies(ptx), nothing)
