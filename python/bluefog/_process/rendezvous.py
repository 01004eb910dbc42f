"""Chooses where rank 0 listens for the other ranks, and has those try until it answers.

On one host that is a Unix socket. Across hosts it is MASTER_PORT, which is free again when `init`
returns. If torch's store has that port already, rank 0 takes any other, and puts it in the store.
"""

import errno
import hashlib
import importlib
import ipaddress
import math
import os
import secrets
import socket
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from bluefog import _native
from bluefog._caller import warn
from bluefog._process.launch import Launch, loopback_of, process_group

#: torchrun keeps its store across restarts, so the key may hold the port of an earlier attempt.
#: Nothing listens there, and the ranks read it again until rank 0 has overwritten it.
_PORT_KEY = "bluefog/port"
#: Seconds between two attempts to reach rank 0, at first and at most.
_PAUSES = 0.005, 0.5
#: Seconds until a rank says why it waits.
_REMINDER = 60


def _torch_store(launch: Launch, environment: Mapping[str, str]) -> Any:
    if torch := process_group():
        # Checked against torch 2.16. The public `get_group_store` is missing from torch 2.4.
        return torch.distributed_c10d._get_default_store()  # noqa: SLF001
    if environment.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        return importlib.import_module("torch.distributed").TCPStore(launch.master, launch.port)
    return None


def _completed(launch: Launch, store: Any) -> Launch:
    """For a process group that the program has set up with arguments, and without variables."""
    keys, name = [f"bluefog/host{rank}" for rank in range(launch.size)], socket.gethostname()
    store.set(keys[launch.rank], name + Path("/proc/sys/kernel/random/boot_id").read_text())
    if launch.rank == 0:
        is_on_one_host = len(set(store.multi_get(keys))) == 1
        store.set("bluefog/job", f"{name} {secrets.token_hex() * is_on_one_host}")
    name, _, job = store.get("bluefog/job").decode().rpartition(" ")
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    # A program that has given torch an address may have had a reason, such as a lack of DNS.
    return replace(launch, master=getattr(store, "host", name), job=job, is_on_one_host=bool(job))


def addresses_of(host: str) -> list[str]:
    found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    ips = (ipaddress.ip_address(address[0]) for *_, address in found)
    # Those would need the name of an interface, which differs from host to host.
    if usable := [str(ip) for ip in ips if not (ip.version == 6 and ip.is_link_local)]:
        return usable
    raise socket.gaierror(f"{host} has only link-local addresses")


def _listen(rendezvous: _native.Rendezvous, host: str, port: int) -> int:
    """At the host's own address, or on all interfaces if its name gives none of this machine's:
    Debian maps a host's name to loopback, and a pod's name may not be known yet."""
    try:
        own = [it for it in addresses_of(host) if not ipaddress.ip_address(it).is_loopback]
    except socket.gaierror:
        own = []
    for address in *own, "::", "0.0.0.0":
        try:
            return rendezvous.listen(address, port)
        except OSError as error:
            if error.errno not in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
                raise
    raise OSError(f"this host has no address for {host}")


def meet(
    launch: Launch,
    secret: bytes,
    environment: Mapping[str, str],
    timeout: float,
    on_tick: Callable[[], object],
) -> _native.Rendezvous:
    """Wait until all ranks have called this, for at most `timeout` seconds. `on_tick` is called
    meanwhile, and may raise to end the wait."""
    store = None if launch.is_on_one_host else _torch_store(launch, environment)
    launch = _completed(launch, store) if store and not launch.master else launch
    has_met = False
    rendezvous = _native.Rendezvous(
        launch.rank, launch.size, launch.job, secret, timeout, lambda: has_met or on_tick()
    )
    deadline, loopback = time.monotonic() + timeout, loopback_of(launch.master) or "127.0.0.1"
    digest = hashlib.sha256(ascii((os.geteuid(), launch.job)).encode()).hexdigest()
    name = f"bluefog-job-{digest}" if launch.is_on_one_host else None
    place = "this host" if name else launch.master + f" port {launch.port}" * (not store)

    def listen() -> None:
        try:
            if name:
                rendezvous.listen(loopback, name)
            elif store:
                store.set(_PORT_KEY, str(_listen(rendezvous, launch.master, 0)))
            else:
                _listen(rendezvous, launch.master, launch.port)
        except OSError as error:
            hint = "; is another process rank 0, or does another job have this MASTER_PORT?"
            hint *= error.errno == errno.EADDRINUSE
            raise RuntimeError(f"cannot listen on {place}: {error}{hint}") from None

    def join() -> None:
        on_tick()
        if name:
            return rendezvous.join(loopback, name)
        if store and not store.check([_PORT_KEY]):
            raise ConnectionError("it has not announced its port")
        port = int(store.get(_PORT_KEY)) if store else launch.port
        *others, last = addresses_of(launch.master)
        for address in others:
            with suppress(ConnectionError):
                return rendezvous.join(address, port)
        return rendezvous.join(last, port)

    try:
        with waiting_for_ranks(launch.rank, launch.size, timeout):
            if launch.rank == 0:
                listen()
                rendezvous.admit_all()
            else:
                _keep_trying(join, deadline, place)
    except RuntimeError as error:
        raise RuntimeError(f"init on rank {launch.rank}: {error}") from None
    has_met = True
    return rendezvous


@contextmanager
def waiting_for_ranks(rank: object, size: object, timeout: float) -> Iterator[None]:
    """Explain a `TimeoutError` in the block, which says for whom this rank has waited in vain."""
    try:
        yield
    except TimeoutError as error:
        raise TimeoutError(
            f"init on rank {rank}: {error} in {timeout:g} s; every rank of the {size} must call "
            "bf.init(), and BLUEFOG_TIMEOUT sets how long to wait"
        ) from None


def _keep_trying(join: Callable[[], None], deadline: float, place: str) -> None:
    """Rank 0 may start last, or start again."""
    (pause, longest), reminder = _PAUSES, time.monotonic() + _REMINDER
    while True:
        try:
            return join()
        except (ConnectionError, socket.gaierror) as error:
            if time.monotonic() >= deadline:
                raise TimeoutError(f"rank 0 never answered on {place} ({error})") from None
            if time.monotonic() >= reminder:
                reminder = math.inf
                warn(f"rank 0 has not answered on {place} for {_REMINDER} s ({error})")
        time.sleep(pause := min(pause * 1.5, longest))
