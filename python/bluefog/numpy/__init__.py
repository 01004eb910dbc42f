"""Gossip and collectives on numpy arrays, without importing torch: `import bluefog.numpy as bf`."""

from bluefog._api import *
