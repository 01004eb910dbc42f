"""Joins two tap devices, and holds each packet for a while: `delay_line.py TAP TAP MILLISECONDS`.

Not every kernel has netem. The taps take TCP's 64 KiB segments whole, so this keeps up with
gigabits, and loses nothing. It prints a line once it runs.
"""

import fcntl
import os
import select
import struct
import sys
import time
from collections import deque
from contextlib import suppress

# From linux/if_tun.h.
TUNSETIFF, TUNSETOFFLOAD = 0x400454CA, 0x400454D0
TAP_WITH_OFFLOAD_HEADER = 0x0002 | 0x1000 | 0x4000
CHECKSUMS_AND_SEGMENTS = 0x01 | 0x02 | 0x04


def open_tap(name: str) -> int:
    tap = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(tap, TUNSETIFF, struct.pack("16sH22x", name.encode(), TAP_WITH_OFFLOAD_HEADER))
    fcntl.ioctl(tap, TUNSETOFFLOAD, CHECKSUMS_AND_SEGMENTS)
    return tap


def forward(one: int, other: int, seconds: float) -> None:
    held: deque[tuple[float, int, bytes]] = deque()
    while True:
        limit = max(held[0][0] - time.monotonic(), 0) if held else None
        for tap in select.select([one, other], [], [], limit)[0]:
            with suppress(BlockingIOError):
                while packet := os.read(tap, 1 << 17):
                    held.append((time.monotonic() + seconds, one + other - tap, packet))
        while held and held[0][0] <= time.monotonic():
            with suppress(OSError):  # The tap is not up yet.
                os.write(*held.popleft()[1:])


if __name__ == "__main__":
    taps = open_tap(sys.argv[1]), open_tap(sys.argv[2])
    print(flush=True)
    forward(*taps, float(sys.argv[3]) / 1e3)
