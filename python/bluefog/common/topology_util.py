"""Bluefog's import path for `bluefog.topology.classic`."""

from bluefog.topology.classic import *
from bluefog.topology.classic import __all__ as __all__
