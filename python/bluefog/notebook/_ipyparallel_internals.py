"""All that we assume of ipyparallel and its kernel beyond their documentation.

Checked against ipyparallel 9.0.2 and 9.2, with ipykernel 7.4 and IPython 9.19. These functions
change only the objects that they are given, never a class or a module.
"""

import logging
import sys
from multiprocessing.process import BaseProcess
from typing import Any

from ipyparallel.engine.nanny import start_nanny
from traitlets.config import Config


def engine_ids(hub: Any) -> tuple[set[int], set[int]]:
    """The engines that are registered, and those that have called but sent no heartbeat yet."""
    return set(hub.engines), {engine.id for engine in hub.incoming_registrations.values()}


def unregister_engines(hub: Any) -> None:
    """Clients that are waiting for an engine get an error."""
    for engine in list(hub.engines):
        hub.unregister_engine(None, {"content": {"id": engine}})


def helper_processes(controller: Any) -> list[BaseProcess]:
    """The processes that relay messages and heartbeats, unless the profile asks for threads."""
    controller.heartmonitor_process.name = "HeartMonitor"
    helpers = [getattr(child, "launcher", child) for child in controller.children]
    return [it for it in (*helpers, controller.heartmonitor_process) if isinstance(it, BaseProcess)]


def start_quiet_nanny(engine: Any, control_url: str) -> Any:
    """`IPEngine.start_nanny`, which has no setting for the log of the process that it starts."""
    names = ["curve_serverkey", "curve_secretkey", "curve_publickey", "registration_url"]
    return start_nanny(
        engine_id=engine.id,
        identity=engine.bident,
        control_url=control_url,
        config=Config(Session=engine.config.Session),
        log_level=logging.CRITICAL + 1,
        **{name: getattr(engine, name) for name in names},
    )


class _NoHistory(dict[int, list[Any]]):
    def __missing__(self, _: int) -> list[Any]:
        return []


def customize_kernel(kernel: Any, subclass: type) -> None:
    """Makes a new kernel an instance of `subclass`. `IPEngine` has no setting for its class."""
    kernel.__class__ = subclass
    kernel.shell_handlers["execute_request"] = kernel.execute_request
    # IPython 9 would keep all that cells ever print or draw.
    kernel.shell.history_manager.outputs = _NoHistory()
    # `exit()` would end one engine and strand the others. This makes it fail the cell.
    kernel.shell.ask_exit = sys.exit


def origin_of(request: dict[str, Any]) -> tuple[str, int | None]:
    """The client that sent a request, and the request's place among its messages, if known."""
    name = request["metadata"].get("original_msg_id") or request["header"]["msg_id"]
    client, _, number = name.rpartition("_")
    return (client, int(number)) if number.isdecimal() else (name, None)
