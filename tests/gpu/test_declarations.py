"""What we declare of NCCL and the driver, against the library and headers in NVIDIA's wheels."""

import ctypes
import re
import subprocess
from pathlib import Path

import psutil
import pytest
import stand_in
import torch

from bluefog import _native

SOURCES = Path(__file__).parents[2] / "core/cuda/src"
NCCL = (SOURCES / "nccl.rs").read_text()
#: Two types are alike if the calling convention cannot tell them apart, and nor can it what they
#: point to. Enums count as their integers, and opaque pointers as `void *`.
PRELUDE = """
#include <cstddef>
#include <type_traits>
#include "interface.h"
using c_int = int; using c_uint = unsigned; using c_char = char; using c_void = void;
using usize = size_t; using Comm = void *;
using UniqueId = ncclUniqueId; using Config = ncclConfig_t;
template <class T> struct Plain { using type = std::conditional_t<std::is_enum_v<T>, int, T>; };
template <class T> using plain = typename Plain<T>::type;
template <class T> struct Plain<T *> { using type = plain<T> *; };
template <> struct Plain<ncclComm_t> { using type = void *; };
template <> struct Plain<cudaStream_t> { using type = void *; };
template <class R, class... A> struct Plain<R(A...)> { using type = plain<R>(plain<A>...); };
"""


def in_c(rust_type):
    match rust_type.split():
        case ["*mut", target]:
            return f"{target} *"
        case ["*const", target]:
            return f"const {target} *"
    return rust_type


def compiler_errors(checks, definitions=""):
    folders = [f"-I{stand_in.header(name).parent}" for name in ("cuda.h", "nccl.h")]
    folders.append(f"-I{Path(__file__).parent}/stand_ins/nccl")
    source = (
        PRELUDE + definitions + "".join(f'static_assert({check}, "{check}");\n' for check in checks)
    )
    command = ["c++", "-std=c++17", "-fsyntax-only", *folders, "-x", "c++", "-"]
    return subprocess.run(command, input=source, text=True, capture_output=True, timeout=120).stderr


def signatures(source):
    found = re.findall(r"^    (nccl\w+): fn\((.*)\) -> (.*),$", source, re.MULTILINE)
    assert len(found) == 16
    for name, arguments, result in found:
        declared = f"{in_c(result)}({', '.join(map(in_c, arguments.split(', ')))})"
        yield f"std::is_same_v<plain<decltype({name})>, {declared}>"


def test_our_nccl_functions_have_the_headers_types():
    assert compiler_errors(signatures(NCCL)) == ""
    assert "ncclSend" in compiler_errors(signatures(NCCL.replace("c_void, usize", "c_void, c_int")))


def test_our_nccl_constants_and_layouts_are_the_headers():
    def constant(pattern):
        return re.search(pattern, NCCL)[1]

    fields = re.findall(r"(\w+): (.*),", constant(r"struct Config \{([^}]*)\}"))
    ours = "struct Ours {" + "".join(f"{in_c(kind)} {name};" for name, kind in fields) + "};"
    renamed = {"min_ctas": "minCTAs", "max_ctas": "maxCTAs"}
    checks = []
    for name, kind in fields:
        theirs = renamed.get(name, re.sub("_(.)", lambda found: found[1].upper(), name))
        checks.append(f"offsetof(Ours, {name}) == offsetof(Config, {theirs})")
        checks.append(f"std::is_same_v<{in_c(kind)}, decltype(Config::{theirs})>")
    checks.append("NCCL_CONFIG_UNDEF_INT == -2147483648")
    checks += [
        f"{name} == {constant(pattern)}"
        for name, pattern in {
            "ncclSuccess": r"const SUCCESS: c_int = (\d+)",
            "ncclInProgress": r"const IN_PROGRESS: c_int = (\d+)",
            "ncclSum": r"const SUM: c_int = (\d+)",
            "sizeof(ncclUniqueId)": r"UniqueId\(\[u8; (\d+)\]\)",
            "Config(NCCL_CONFIG_INITIALIZER).magic": r"magic: (0x\w+)",
        }.items()
    ]
    assert compiler_errors(checks, ours) == ""


def test_our_numbers_for_element_types_are_the_headers():
    source = (SOURCES / "group.rs").read_text()
    source = source.replace("=> UINT8", "=> " + re.search(r"UINT8: c_int = (\d+)", source)[1])
    found = re.findall(r"^ +DType::(\w+).* => (\d+),", source, re.MULTILINE)
    assert len(found) == 10
    assert compiler_errors(f"nccl{name.capitalize()} == {number}" for name, number in found) == ""


def test_each_driver_function_is_the_one_that_the_header_means_by_its_name():
    called = set(re.findall(r"driver!\((cu\w+)\(", (SOURCES / "driver.rs").read_text()))
    header = stand_in.header("cuda.h").read_text()
    assert len(called) > 20
    for name in called:
        plain = name.removesuffix("_v2")
        alias = re.search(rf"^\s*#define {plain} +(?:\w+\()?({plain}_v\d)\b", header, re.MULTILINE)
        assert name == (alias[1] if alias else plain)
        assert re.search(rf"CUresult CUDAAPI {plain}\(", header), name


@pytest.mark.cuda
def test_the_nccl_that_we_find_is_the_one_copy_that_torch_has_loaded():
    version, path = re.fullmatch(r"NCCL (\S+) at (.+)", _native.find_nccl(None)).groups()
    mapped = {part.path for part in psutil.Process().memory_maps() if "/libnccl.so" in part.path}
    assert {str(Path(path).resolve())} == mapped
    code = ctypes.c_int()
    assert ctypes.CDLL(path).ncclGetVersion(ctypes.byref(code)) == 0
    assert version == f"{code.value // 10000}.{code.value // 100 % 100}.{code.value % 100}"
    assert torch.version.cuda
