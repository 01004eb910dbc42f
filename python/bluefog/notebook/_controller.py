"""The controller's process: it relays messages between clients and engines.

It is a child of the supervisor, with which it shares a pipe. Before each start of the engines the
supervisor sends the number of restarts so far. The controller sends `Report`s.
"""

import json
import multiprocessing
import os
import secrets
import signal
import socket
import sys
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from ipyparallel.controller.app import IPController
from tornado.ioloop import PeriodicCallback
from traitlets.config import Config

from bluefog.notebook._child import end_with
from bluefog.notebook._ipyparallel_internals import engine_ids, helper_processes, unregister_engines
from bluefog.notebook._supervisor import POLL_INTERVAL, START_TIMEOUT, Report

#: Milliseconds between heartbeats. An engine counts as registered only after its first.
HEARTBEAT_PERIOD = 200
#: With heartbeats enabled, the seconds of silence after which an engine counts as dead.
HEARTBEAT_TIMEOUT = 30
LOOPBACK = "127.0.0.1"


def configuration(address: str, heartbeat: bool) -> Config:
    config = Config()
    config.IPController.client_ip = config.IPController.monitor_ip = LOOPBACK
    config.IPController.engine_ip = address
    config.IPController.location = LOOPBACK
    # Signatures alone would let anyone who can connect read the engines' output.
    config.IPController.enable_curve = True
    config.Session.key = secrets.token_hex().encode()
    # The default database keeps all output, and copies a cell's whole text for each new line.
    config.IPController.db_class = "nodb"
    # An engine that takes longer to load would be ignored without a word.
    config.IPController.registration_timeout = START_TIMEOUT
    config.HeartMonitor.period = HEARTBEAT_PERIOD
    misses = HEARTBEAT_TIMEOUT * 1000 // HEARTBEAT_PERIOD if heartbeat else sys.maxsize
    config.HeartMonitor.max_heartmonitor_misses = misses
    return config


class Controller(IPController):
    def serve(self, profile: str, client_file: Path, size: int, pipe: Connection) -> None:
        self._client_file, self._size, self._pipe = client_file, size, pipe
        self._reserved_ports: list[socket.socket] = []
        self._report = Report()
        self._failure: str | None = None
        self.initialize([f"--profile={profile}"])
        self._poll = PeriodicCallback(self._update_supervisor, POLL_INTERVAL * 1000)
        self._poll.start()
        self.loop.add_callback(self._watch_helpers)
        self.start()
        sys.exit(self._failure)

    def next_port(self, pool_name: str = "common") -> Any:
        """ipyparallel would choose a free port and release it, and another program could take it
        before a helper binds it. So we keep its pool filled with ports that we have bound but do
        not listen on. ZeroMQ can still use those, since it sets `SO_REUSEADDR` too."""
        holder = socket.socket()
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # gVisor reads it at `bind`.
        holder.bind(("", 0))
        self._reserved_ports.append(holder)
        self.ports.append(holder.getsockname()[1])
        return super().next_port(pool_name)

    def init_hub(self) -> None:
        self.log.setLevel(self.log_level)  # The helpers take their level from the logger.
        super().init_hub()

    def save_connection_dict(self, fname: str, cdict: dict[str, Any]) -> None:
        if fname == self.client_json_file:
            self._for_clients = json.dumps(cdict)
        else:
            self._for_engines = json.dumps(cdict)

    def cleanup_connection_files(self) -> None:
        self._client_file.unlink(missing_ok=True)

    def _update_supervisor(self) -> None:
        restarts = self._report.restarts
        if self._pipe.poll():
            restarts = self._pipe.recv()
            unregister_engines(self.hub)
        report = Report(self._for_engines, restarts, self._missing_engines())
        if report == self._report:
            return
        # Only when none is missing, so that a client that waits for the file finds every engine.
        if not report.missing:
            draft = self._client_file.with_suffix(".draft")
            with open(draft, "w", opener=partial(os.open, mode=0o600)) as file:
                file.write(self._for_clients)
            draft.replace(self._client_file)
        self._report = report
        self._pipe.send(report)

    def _missing_engines(self) -> str:
        registered, pending = engine_ids(self.hub)
        absent = set(range(self._size)) - pending - registered
        groups = {"have not called the controller": absent, "have sent no heartbeat": pending}
        return "; ".join(f"ranks {sorted(ranks)} {how}" for how, ranks in groups.items() if ranks)

    def _watch_helpers(self) -> None:
        """ipyparallel would not notice that a helper has died, and clients would wait for ever."""
        for helper in helper_processes(self):
            self.loop.add_handler(helper.sentinel, partial(self._on_exit, helper), self.loop.READ)

    def _on_exit(self, helper: BaseProcess, *_: object) -> None:
        self.loop.remove_handler(helper.sentinel)
        helper.join()
        self._shut_down(f"its helper {helper.name} has ended with code {helper.exitcode}")

    def handle_signal(self, sig: int, frame: object) -> None:
        self.loop.add_callback_from_signal(self._shut_down)

    def _shut_down(self, failure: str | None = None) -> None:
        if self._poll.is_running():
            self._poll.stop()
            self._failure = failure
            unregister_engines(self.hub)
            self.loop.call_later(0.1, self.loop.stop)  # Once the clients have been told.


def main(profile: str, file: str, address: str, size: int, heartbeat: bool, pipe: int) -> None:
    multiprocessing.set_start_method("fork")
    os.register_at_fork(after_in_child=partial(end_with, os.getpid(), signal.SIGKILL))
    # At any other level, ipyparallel logs errors for messages that are fine.
    controller = Controller.instance(log_level="CRITICAL")
    controller.update_config(configuration(address, heartbeat))
    controller.serve(profile, Path(file), size, Connection(pipe))


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
