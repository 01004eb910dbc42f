"""A replacement for the `python` command that starts with torch already imported.

Usage: forked_python.py (-c CODE | SCRIPT) [ARGUMENT ...]

It asks a server of fork_server.py to run the program, with this process's folder, environment and
standard streams, and then exits as the program did. If this process ends first, the program is
killed. Signals are not passed on, so a test that signals a rank must use the real `python`.
"""

import marshal
import os
import signal
import socket
import sys

#: Holds the servers' addresses.
VARIABLE = "TEST_FORK_SERVERS"


def main():
    addresses = os.environ[VARIABLE].split(os.pathsep)
    rank = int(os.environ.get("OMPI_COMM_WORLD_RANK", 0))
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server:
        server.connect(addresses[rank % len(addresses)])
        request = marshal.dumps((sys.argv[1:], os.getcwd(), dict(os.environ)))
        socket.send_fds(server, [request], [0, 1, 2])
        code = int(server.recv(16))
    if code < 0:
        signal.raise_signal(-code)
    sys.exit(code)


if __name__ == "__main__":
    main()
