"""One rank as an engine of ipyparallel: `python -m bluefog.notebook._engine PROFILE RESTARTS`."""

import logging
import os
import signal
import sys
import traceback
import zlib
from functools import partial
from types import FrameType
from typing import Any

from ipyparallel.engine import app
from ipyparallel.engine.kernel import IPythonParallelKernel
from tornado.ioloop import PeriodicCallback
from traitlets.config import Config

from bluefog._default_group import connect
from bluefog._process.settings import read_settings
from bluefog.notebook._cells import Cell, Cells

Message = dict[str, Any]
#: With heartbeats enabled, about 30 s of silence from the controller end an engine.
MISSED_HEARTBEATS = 43


def cell_of(request: Message, rank: int) -> Cell:
    name = request["metadata"].get("original_msg_id") or request["header"]["msg_id"]
    client, _, number = name.rpartition("_")
    code = request["content"].get("code", "").encode(errors="replace")
    digest = zlib.crc32(request["buffers"][0] if request["buffers"] else code)
    return Cell(client, int(number), digest, rank) if number.isdecimal() else Cell(name, 0, 0, rank)


class _NoHistory(dict[int, list[Any]]):
    def __missing__(self, _: int) -> list[Any]:
        return []


class Kernel(IPythonParallelKernel):
    cells: Cells

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        # IPython 9 would keep all that cells ever print or draw.
        self.shell.history_manager.outputs = _NoHistory()
        # `exit()` would end one engine and strand the others. This makes it fail the cell.
        self.shell.ask_exit = sys.exit
        self._is_in_cell = False
        PeriodicCallback(self._while_idle, 100).start()

    def _while_idle(self) -> None:
        if not self._is_in_cell:  # One that awaits lets the loop run.
            self.cells.check_the_last()

    def init_metadata(self, parent: Message) -> Any:
        """Runs before each cell, and each function that is applied."""
        self._is_in_cell = True
        self.cells.begin(cell_of(parent, self.engine_id))
        return super().init_metadata(parent)

    def finish_metadata(self, parent: Message, metadata: Message, reply_content: Message) -> Any:
        """Runs before the client hears the outcome, and so before it can send the next cell."""
        self._is_in_cell = False
        match reply_content:
            case {"status": "error", "ename": kind, "evalue": text}:
                self.cells.fail(f"{kind}: {text}" if text else kind)
            case {"status": "aborted"}:
                self.cells.fail("its cell was cancelled")
        return super().finish_metadata(parent, metadata, reply_content)

    async def execute_request(self, stream: Any, ident: Any, parent: Message) -> None:
        # An engine that failed would skip the cells in its queue, which the others run.
        parent["content"]["stop_on_error"] = False
        await super().execute_request(stream, ident, parent)

    def pre_handler_hook(self) -> None:
        self.saved_sigint_handler = signal.signal(signal.SIGINT, self._interrupt)

    def _interrupt(self, _: int, frame: FrameType | None) -> None:
        """Only the user's code is interrupted. An engine that a peer's interruption has already
        released may be writing its reply, and the client would wait for that for ever."""
        frames = traceback.walk_stack(frame) if frame else ()
        if any(each.f_globals is self.shell.user_global_ns for each, _ in frames):
            raise KeyboardInterrupt


class Engine(app.IPEngine):
    def init_signal(self) -> None:
        """SIGTERM keeps its default, which ends even an engine that is in a cell."""
        signal.signal(signal.SIGINT, lambda *_: None)

    def start(self) -> None:
        """ipyparallel's own exits with code 1 after a client's `shutdown()`."""
        self.loop.run_sync(self.register)
        try:
            self.loop.start()
        finally:
            self.restore_output()


def main(profile: str, restarts: str, heartbeat: bool) -> None:
    # bfrun takes new engines for a new job, whose timelines would replace the last ones.
    os.environ["BLUEFOG_RESTARTS"] = restarts
    # People think between cells, and can interrupt one.
    os.environ["BLUEFOG_TIMEOUT"] = os.environ.get("BLUEFOG_TIMEOUT", "").strip() or "0"
    # Now, since `bf.init()` could be neither interrupted nor aborted while it starts MPI.
    group = connect(read_settings(os.environ))
    Kernel.cells = Cells(group)
    # The engine has no settings for these. The nanny, which passes on signals, is talkative.
    app.Kernel = Kernel
    app.start_nanny = partial(app.start_nanny, log_level=logging.CRITICAL + 1)
    config = Config()
    config.Engine.id = group.rank
    config.Engine.auto_create = True
    config.Engine.log_level = "ERROR"
    config.Engine.timeout = 60
    config.Engine.max_heartbeat_misses = MISSED_HEARTBEATS if heartbeat else 0
    # Popped, so that the programs which cells start do not inherit the keys.
    connection = os.environ.pop("IPP_CONNECTION_INFO")
    Engine.launch_instance([f"--profile={profile}"], config=config, connection_info_env=connection)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], "--heartbeat" in sys.argv[3:])
