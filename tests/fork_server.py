"""Servers that import torch once, and then fork a process for each rank that needs it.

Importing torch and its compiler, which the first optimizer loads, takes four seconds of CPU. A fork
takes a hundredth of that. The servers never import bluefog, so a rank does that as a user's would.

conftest.py starts the servers, and forked_python.py is their client. Run as a script, this file is
one server.
"""

import gc
import importlib
import marshal
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import ModuleType
from unittest import mock

import forked_python

PRELOADED = ["torch", "torch._dynamo", "torch.testing", "networkx", "cloudpickle", "pytest"]
#: Forks of one process share its hash seed and addresses, so their sets have the same order. Even
#: and odd ranks use different servers, so that code which depends on that order still fails.
SERVERS = 2


def python():
    """The command for a rank that imports torch: forked while the servers run, or else plain."""
    if forked_python.VARIABLE in os.environ:
        return [sys.executable, "-S", forked_python.__file__]
    return [sys.executable]


def forked(arguments):
    """The same arguments for bfrun, with `python()` in place of the interpreter."""
    place = arguments.index(sys.executable)
    return [*arguments[:place], *python(), *arguments[place + 1 :]]


@contextmanager
def running(variables):
    """Starts the servers. `variables` are those that must be set before a process starts."""
    # With one thread, the libraries have no pools that a fork would lose.
    environment = os.environ | variables | {"OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        addresses = [f"{folder}/{number}" for number in range(SERVERS)]
        for address in addresses:
            with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
                listener.bind(address)
                listener.listen()
                server = subprocess.Popen(
                    [sys.executable, "-u", __file__, str(listener.fileno())],
                    env=environment,
                    stdin=subprocess.PIPE,
                    pass_fds=[listener.fileno()],
                    start_new_session=True,
                )
                stack.enter_context(server)
        with mock.patch.dict(os.environ, {forked_python.VARIABLE: os.pathsep.join(addresses)}):
            yield


def _wait_for_a_client(listener):
    """Exits once pytest has ended, which closes this server's stdin."""
    if sys.stdin in select.select([listener, sys.stdin], [], [])[0]:
        os._exit(0)


def _serve(listener):
    """Returns only in a forked rank, with its request and its standard streams."""
    # A run whose tests need no ranks should not pay for the imports.
    _wait_for_a_client(listener)
    gc.disable()
    for name in PRELOADED:
        importlib.import_module(name)
    # Or each collection in a rank would walk, and so copy, all of torch's objects.
    gc.freeze()
    gc.enable()
    while True:
        _wait_for_a_client(listener)
        with listener.accept()[0] as client:
            if os.fork() == 0:
                listener.close()
                return _fork_a_rank(client)
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass


def _fork_a_rank(client):
    """Returns only in the rank. Its parent stays here, to tell the client how it has ended."""
    os.setsid()
    request, streams, *_ = socket.recv_fds(client, 1 << 20, 3)
    if (rank := os.fork()) == 0:
        return marshal.loads(request), streams

    def kill_when_the_client_ends():
        client.recv(1)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=kill_when_the_client_ends).start()
    with suppress(ConnectionError):
        client.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(rank, 0)[1]))
    os._exit(0)


def _run(request, streams):
    """Does what `python` would do with the client's arguments."""
    arguments, folder, environment = request
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None
    sys.modules["torch"].seed()
    importlib.import_module("numpy.random").seed()

    program = sys.modules["__main__"] = ModuleType("__main__")
    if arguments[0] == "-c":
        name, source, first_path = "<string>", arguments.pop(1), ""
    else:
        name = program.__file__ = os.path.abspath(arguments[0])
        source, first_path = Path(name).read_bytes(), os.path.dirname(name)
    sys.argv = arguments
    sys.path[:1] = [first_path, *filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))]
    exec(compile(source, name, "exec"), vars(program))


if __name__ == "__main__":
    _run(*_serve(socket.socket(fileno=int(sys.argv[1]))))
