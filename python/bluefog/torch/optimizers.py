"""Bluefog's import path for the optimizers."""

from bluefog.compat.torch.optimizers import *
from bluefog.compat.torch.optimizers import __all__ as __all__
