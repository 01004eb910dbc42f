"""Bluefog's helper for scripts and tests."""

from bluefog.compat.environment import env

__all__ = ["env"]
