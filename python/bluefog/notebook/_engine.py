"""An engine's process: one rank of the bfrun job, which runs the cells that clients send."""

import os
import signal
import sys
import traceback
import zlib
from types import FrameType
from typing import Any

from ipyparallel.engine.app import IPEngine
from ipyparallel.engine.kernel import IPythonParallelKernel
from tornado.ioloop import PeriodicCallback
from traitlets import Any as AnyTrait
from traitlets import observe
from traitlets.config import Config

from bluefog._default_group import connect
from bluefog._process.settings import read_settings
from bluefog.notebook._cells import Cell, CellTracker
from bluefog.notebook._ipyparallel_internals import customize_kernel, origin_of, start_quiet_nanny

Message = dict[str, Any]
#: With heartbeats enabled, about 30 s of silence from the controller end an engine.
MISSED_HEARTBEATS = 43


def cell_of(request: Message, rank: int) -> Cell:
    client, number = origin_of(request)
    code = request["content"].get("code", "").encode(errors="replace")
    digest = zlib.crc32(request["buffers"][0] if request["buffers"] else code)
    return Cell(client, 0, 0, rank) if number is None else Cell(client, number, digest, rank)


class Kernel(IPythonParallelKernel):
    """Tells a `CellTracker` when each cell begins, and if it fails."""

    def track(self, cells: CellTracker) -> None:
        self._cells, self._is_in_cell = cells, False
        PeriodicCallback(self._while_idle, 100).start()

    def _while_idle(self) -> None:
        if not self._is_in_cell:  # A cell that awaits lets this callback run.
            self._cells.check_last_cell()

    def init_metadata(self, parent: Message) -> Any:
        """Runs before each cell, and each function that is applied."""
        self._is_in_cell = True
        self._cells.begin(cell_of(parent, self.engine_id))
        return super().init_metadata(parent)

    def finish_metadata(self, parent: Message, metadata: Message, reply_content: Message) -> Any:
        """Runs before the client hears the outcome, and so before it can send the next cell."""
        self._is_in_cell = False
        match reply_content:
            case {"status": "error", "ename": kind, "evalue": text}:
                self._cells.fail(f"{kind}: {text}" if text else kind)
            case {"status": "aborted"}:
                self._cells.fail("its cell was cancelled")
        return super().finish_metadata(parent, metadata, reply_content)

    async def execute_request(self, stream: Any, ident: Any, parent: Message) -> None:
        # Otherwise an engine whose cell failed would skip its queued cells, which the others run.
        parent["content"]["stop_on_error"] = False
        await super().execute_request(stream, ident, parent)

    def pre_handler_hook(self) -> None:
        self.saved_sigint_handler = signal.signal(signal.SIGINT, self._interrupt)

    def _interrupt(self, _: int, frame: FrameType | None) -> None:
        """Interrupts only the user's code. If a peer's interruption has ended the cell already,
        this engine may be writing its reply, for which the client would then wait for ever."""
        frames = traceback.walk_stack(frame) if frame else ()
        if any(each.f_globals is self.shell.user_global_ns for each, _ in frames):
            raise KeyboardInterrupt


class Engine(IPEngine):
    cells = AnyTrait()

    @observe("kernel")
    def _set_up_kernel(self, _: object) -> None:
        customize_kernel(self.kernel, Kernel)
        self.kernel.track(self.cells)

    def start_nanny(self, control_url: str) -> Any:
        """The nanny is the process that turns a client's request into a signal to this engine."""
        return start_quiet_nanny(self, control_url)

    def init_signal(self) -> None:
        """SIGTERM keeps its default, which ends even an engine that is in a cell."""
        signal.signal(signal.SIGINT, lambda *_: None)

    def start(self) -> None:
        """ipyparallel's own `start` exits with code 1 after a client's `shutdown()`."""
        self.loop.run_sync(self.register)
        try:
            self.loop.start()
        finally:
            self.restore_output()


def main(profile: str, restarts: str, heartbeat: bool) -> None:
    # To bfrun a restart is a new job, whose timelines would overwrite the earlier ones.
    os.environ["BLUEFOG_RESTARTS"] = restarts
    # No timeout by default: a user may pause between cells, and can interrupt one.
    os.environ["BLUEFOG_TIMEOUT"] = os.environ.get("BLUEFOG_TIMEOUT", "").strip() or "0"
    # Connect now, so that a cell may call `bf.init()` on some engines before others.
    group = connect(read_settings(os.environ))
    config = Config()
    config.Engine.id = group.rank
    config.Engine.auto_create = True
    config.Engine.log_level = "ERROR"
    config.Engine.timeout = 60
    config.Engine.max_heartbeat_misses = MISSED_HEARTBEATS if heartbeat else 0
    # Popped, so that the programs which cells start do not inherit the keys.
    connection = os.environ.pop("IPP_CONNECTION_INFO")
    traits = {"config": config, "connection_info_env": connection, "cells": CellTracker(group)}
    Engine.launch_instance([f"--profile={profile}"], **traits)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], "--heartbeat" in sys.argv[3:])
