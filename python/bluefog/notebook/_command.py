"""The `ibfrun` command."""

import argparse
import signal
import sys
from functools import partial

from bluefog import __version__
from bluefog.notebook._cluster import ANSWER_TIMEOUT, interrupt, restart
from bluefog.notebook._options import OPTIONS, flag
from bluefog.notebook._profile import DEFAULT_PROFILE, ClusterError, NotRunningError, Profile
from bluefog.notebook._supervisor import JobError, Supervisor

COMMANDS = {
    "start": "start engines, and stay in the foreground until they are stopped",
    "stop": "end the engines and the controller",
    "status": "tell whether the engines are ready; if not, exit with code 1",
    "restart": "replace the engines by new ones; clients stay connected",
    "interrupt": "raise KeyboardInterrupt in the cell that each engine is running",
}
say = partial(print, flush=True)


def parse(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="ibfrun", description="Runs the ranks of a job as engines for a notebook."
    )
    parser.add_argument("-v", "--version", action="version", version=f"ibfrun {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, text in COMMANDS.items():
        command = commands.add_parser(name, help=text, description=text, allow_abbrev=False)
        command.add_argument(
            "--ipython-profile",
            default=DEFAULT_PROFILE,
            metavar="NAME",
            help="which cluster (default: %(default)s)",
        )
    start = commands.choices["start"]
    for name, (text, value, aliases) in OPTIONS.items():
        flags = [*aliases, flag(name)]
        if value is None:
            start.add_argument(*flags, action="store_true", help=text)
        else:
            is_required = name == "num_proc"
            start.add_argument(
                *flags, action="append", metavar=value, required=is_required, help=text
            )
    start.add_argument(
        "--enable-heartbeat", action="store_true", help="give up an engine that is silent for 30 s"
    )
    # argparse would take the value, which starts with a dash, for another option.
    if "--extra-mpi-flags" in words[:-1]:
        index = words.index("--extra-mpi-flags")
        words = [*words[:index], "=".join(words[index : index + 2]), *words[index + 2 :]]
    return parser.parse_args(words)


def engines(count: int) -> str:
    return "1 engine is" if count == 1 else f"{count} engines are"


def start(profile: Profile, arguments: argparse.Namespace) -> None:
    def on_ready(count: int) -> None:
        say(f'{engines(count)} ready: ipyparallel.Client(profile="{profile.name}")')

    options = {name: getattr(arguments, name) for name in OPTIONS}
    warn = partial(say, file=sys.stderr)
    supervisor = Supervisor(profile, options, arguments.enable_heartbeat, warn, on_ready)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
            signal.signal(number, lambda *_: supervisor.stop())
    supervisor.run()


def run(arguments: argparse.Namespace) -> int:
    profile = Profile(arguments.ipython_profile)
    match arguments.command:
        case "start":
            start(profile, arguments)
        case "stop":
            try:
                profile.ask("stop", ANSWER_TIMEOUT)
            except NotRunningError as nothing:
                say(nothing)
        case "status":
            status = profile.ask("status", ANSWER_TIMEOUT)
            state = (
                f"{engines(status['engines'])} ready" if status["ready"] else "engines are starting"
            )
            say(
                f"{state}, in {status['folder']}, under process {status['pid']} on {status['host']}"
            )
            return 0 if status["ready"] else 1
        case "restart":
            say(f"{engines(restart(profile))} ready")
        case "interrupt":
            interrupt(profile.name)
    return 0


def main() -> int:
    try:
        return run(parse(sys.argv[1:]))
    except (ClusterError, OSError) as error:
        say(f"ibfrun: {error}", file=sys.stderr)
        return error.code if isinstance(error, JobError) else 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
