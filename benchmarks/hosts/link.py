"""Times a two-way exchange between two hosts against plain TCP and Gloo, and its processor time."""

import os
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
import torch.distributed as dist

import bluefog.torch as bf
from peers import Method, all_libraries, checked, sample
from timing import WORLD, Action, milliseconds, report, size_name

#: The path's name, the number of turns, and the sizes in bytes.
PATH, ROUNDS, SIZES = sys.argv[1], int(sys.argv[2]), [int(it) for it in sys.argv[3:]]
PEER = 1 - WORLD.rank
SENDER = ThreadPoolExecutor(1)


def connect() -> socket.socket:
    with socket.create_server(
        (os.environ["MASTER_ADDR"] if WORLD.rank == 0 else "localhost", 0)
    ) as server:
        address = WORLD.bcast(server.getsockname())
        stream = socket.create_connection(address) if WORLD.rank else server.accept()[0]
    stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return stream


def plain(stream: socket.socket, outgoing: memoryview, incoming: memoryview) -> None:
    """The bytes alone, with no encryption and no sum."""
    if len(outgoing) < 1 << 16:
        stream.sendall(outgoing)
        stream.recv_into(incoming, flags=socket.MSG_WAITALL)
        return
    sent = SENDER.submit(stream.sendall, outgoing)
    stream.recv_into(incoming, flags=socket.MSG_WAITALL)
    sent.result()


def ours(x: torch.Tensor) -> torch.Tensor:
    return bf.neighbor_allreduce(x, self_weight=0.5, src_weights={PEER: 0.5}, dst_weights=[PEER])


def gloo(inbox: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    for request in dist.irecv(inbox, PEER), dist.isend(x, PEER):
        assert request
        request.wait()
    return x.lerp_(inbox, 0.5)


def contenders(stream: socket.socket, size: int) -> dict[str, Action]:
    start = sample(WORLD.rank, size)
    methods: dict[str, Method] = {"ours": ours, "Gloo": partial(gloo, torch.empty_like(start))}
    actions = checked(methods, start, (start + sample(PEER, size)) / 2)
    buffers = memoryview(os.urandom(size)), memoryview(bytearray(size))
    return actions | {"plain TCP": partial(plain, stream, *buffers)}


def processor_seconds(action: Action, size: int) -> float:
    """Of one rank, for each GB that it sends, and so also receives."""
    repeats, start = (1 << 29) // size, time.process_time()
    for _ in range(repeats):
        action()
    return (time.process_time() - start) / (repeats * size / 1e9)


if __name__ == "__main__":
    with all_libraries(), connect() as stream:
        title = f"The {os.environ['BLUEFOG_TRANSPORT'].upper()} link, {PATH}"
        rows = ((size_name(it), milliseconds(contenders(stream, it), ROUNDS)) for it in SIZES)
        report(title, rows, [("plain TCP", "ours")], "milliseconds")
        if PATH == "unshaped":
            actions = contenders(stream, SIZES[-1]).items()
            times = {name: processor_seconds(action, SIZES[-1]) for name, action in actions}
            report(f"{title}: processor time", [("for each GB", times)], unit="seconds")
