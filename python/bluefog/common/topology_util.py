"""Bluefog's import path for `bluefog.topology.classic`."""

from bluefog.topology.classic import *  # noqa: F403
from bluefog.topology.classic import __all__ as __all__
