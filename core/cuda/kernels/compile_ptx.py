"""Compiles a .cu file to PTX, which needs no GPU. `make ptx` runs this with the pinned NVRTC.

A driver refuses PTX from a CUDA newer than its own, so that NVRTC is the first of CUDA 12.
"""

import argparse
import ctypes
from pathlib import Path

# A fused multiply-add rounds once where the CPU's sum rounds twice.
OPTIONS = (b"--gpu-architecture=compute_60", b"--std=c++17", b"--fmad=false")


def compile_ptx(library: Path, source: Path) -> bytes:
    nvrtc = ctypes.CDLL(str(library.absolute()))
    nvrtc.nvrtcGetErrorString.restype = ctypes.c_char_p
    program = ctypes.c_void_p()

    def check(status: int) -> None:
        if status:
            raise SystemExit(f"error: {source}: {nvrtc.nvrtcGetErrorString(status).decode()}")

    def fetch(what: str) -> bytes:
        size = ctypes.c_size_t()
        check(nvrtc[f"nvrtcGet{what}Size"](program, ctypes.byref(size)))
        text = ctypes.create_string_buffer(size.value)
        check(nvrtc[f"nvrtcGet{what}"](program, text))
        return text.value

    code, name = source.read_bytes(), source.name.encode()
    check(nvrtc.nvrtcCreateProgram(ctypes.byref(program), code, name, 0, None, None))
    try:
        options = [*OPTIONS, b"--include-path=" + bytes(source.parent)]
        array = (ctypes.c_char_p * len(options))(*options)
        status = nvrtc.nvrtcCompileProgram(program, len(options), array)
        # Warnings are errors too.
        if log := fetch("ProgramLog"):
            raise SystemExit(log.decode())
        check(status)
        return fetch("PTX")
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", type=Path, help="the path of libnvrtc.so.12")
    parser.add_argument("source", type=Path)
    parser.add_argument("output", type=Path)
    arguments = parser.parse_args()
    arguments.output.write_bytes(compile_ptx(arguments.library, arguments.source))


if __name__ == "__main__":
    main()
