"""Bluefog's functions that do nothing here, or return a constant."""

__all__ = ["mpi_threads_supported", "resume", "suspend", "unified_mpi_window_model_supported"]


def mpi_threads_supported() -> bool:
    """True: any thread may call bluefog. Threads that call at once each pass their own `name`."""
    return True


def unified_mpi_window_model_supported() -> bool:
    """True: a window has one copy, in which every write is seen."""
    return True


def suspend() -> None:
    """Does nothing, since an idle rank sleeps anyway."""


def resume() -> None:
    """Does nothing; see `suspend`."""
