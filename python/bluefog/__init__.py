"""Decentralized (gossip) training. Import `bluefog.torch`, `.tensorflow` or `.numpy`."""

from bluefog._process.libmpi import load_libmpi

load_libmpi()

from bluefog._native import __version__  # noqa: E402

__all__ = ["__version__"]
