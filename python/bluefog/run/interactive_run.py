"""Bluefog's name for `bluefog.notebook.interrupt`."""

from bluefog.notebook import interrupt as interrupt_hanged_processes

__all__ = ["interrupt_hanged_processes"]
