"""Makes this process a rank: of a job that starts now, or of one that is running."""

import os
from collections.abc import Mapping

from bluefog import _native
from bluefog._process.launch import Launch, find_launch, is_under_bfrun, is_under_mpi
from bluefog._process.libmpi import load_libmpi
from bluefog._process.newcomer import REJOIN, JobFound, RunningJob, allow_rerun
from bluefog._process.rank_lock import lock_rank
from bluefog._process.refusals import refuse_lone_mpi4py, refuse_lone_process
from bluefog._process.rendezvous import meet, waiting_for_ranks
from bluefog._process.settings import Settings, as_addresses

#: The fewest ranks, the most, and the port for newcomers.
Limits = tuple[int, int | None, int | None]


def _limits(settings: Settings, size: int) -> Limits | None:
    """For the founders of a job that bfrun has not started."""
    least, most, port = settings.min_np, settings.max_np, settings.port
    for is_wrong, complaint in (
        (not least and (most or port), "BLUEFOG_MAX_NP and BLUEFOG_PORT need BLUEFOG_MIN_NP"),
        (most and not port, "BLUEFOG_MAX_NP needs BLUEFOG_PORT, where newcomers find the job"),
        (port and not settings.secret, "BLUEFOG_PORT needs BLUEFOG_SECRET, to keep others out"),
        (least and least > size, f"BLUEFOG_MIN_NP is {least}, but the job starts with {size}"),
        (most and most < size, f"BLUEFOG_MAX_NP is {most}, but the job starts with {size}"),
    ):
        if is_wrong:
            raise ValueError(complaint)
    return (least, port and (most or size), port) if least else None


def _refuse_variables_for_flags(settings: Settings) -> None:
    for name in "min_np", "max_np", "port", "join":
        if getattr(settings, name):
            flag = "--" + name.replace("_", "-")
            raise ValueError(f"bfrun does not read BLUEFOG_{name.upper()}; pass {flag} to it")


def _meet_or_return(
    launch: Launch, settings: Settings, environment: Mapping[str, str]
) -> _native.Rendezvous | _native.Reservation:
    """A pod that has been started again has a founder's variables, but finds its job running."""
    secret, timeout = os.fsencode(settings.secret), settings.timeout
    if not settings.port:
        return meet(launch, secret, environment, timeout, lambda: None)
    job = RunningJob([*settings.join, (launch.master or "127.0.0.1", settings.port)], secret)
    try:
        job.look()
        return meet(launch, secret, environment, timeout, job.look)
    except JobFound as found:
        reservation = found.reservation
    return reservation or job.reserve(timeout, is_returning=True)


def _found(
    launcher: _native.Launcher | None, settings: Settings, environment: Mapping[str, str]
) -> tuple[_native.Rendezvous | _native.Reservation | bool, Limits | None]:
    """The other ranks, or whether a launcher knows them. Also the job's limits."""
    launch, uses_mpi = find_launch(environment), is_under_mpi(environment)
    has_launcher = uses_mpi or is_under_bfrun(environment)
    if not (launch or has_launcher):
        refuse_lone_process(environment)
    if launch and settings.transport == "mpi":
        raise ValueError(
            "BLUEFOG_TRANSPORT is 'mpi', but neither bfrun nor mpirun has started this job; "
            "use one of those, or unset it"
        )
    size = launch.size if launch else int(environment.get("OMPI_COMM_WORLD_SIZE", 1))
    limits = None if launcher else _limits(settings, size)
    lock_rank(launch, environment)
    if uses_mpi:
        load_libmpi()
    return _meet_or_return(launch, settings, environment) if launch else has_launcher, limits


def start_job(settings: Settings) -> _native.Job:
    environment, timeout, launcher = os.environ, settings.timeout, None
    rejoin = environment.pop(REJOIN, "")
    refuse_lone_mpi4py(environment)
    if is_under_bfrun(environment):
        _refuse_variables_for_flags(settings)
        lock_rank(None, environment)
        try:
            launcher = _native.Launcher.attach(timeout)
        except RuntimeError:
            # An evicted rank comes back even if its bfrun has died meanwhile.
            if not rejoin:
                raise
    secret = os.fsencode((launcher and launcher.secret) or settings.secret)
    given = rejoin or ",".join(launcher.contacts if launcher else ())
    contacts = as_addresses(given) if given else () if settings.min_np else settings.join
    others: _native.Rendezvous | _native.Reservation | bool
    if contacts:
        is_returning = bool(rejoin or (launcher and launcher.is_replacement))
        job = RunningJob([*contacts, *(settings.join if rejoin else ())], secret)
        others, limits = job.reserve(timeout, is_returning), None
    else:
        others, limits = _found(launcher, settings, environment)
    times, network = (timeout, settings.eviction()), settings.launcher_address or None
    with waiting_for_ranks(environment.get("RANK"), environment.get("WORLD_SIZE"), timeout):
        started = _native.Job(others, launcher, settings.transport, times, limits, secret, network)
    if (members := started.members) and members.is_open:
        allow_rerun(members, secret)
    return started
