"""Decentralized (gossip) training. Import `bluefog.torch`, `.tensorflow` or `.numpy`."""

from bluefog._native import __version__

__all__ = ["__version__"]
