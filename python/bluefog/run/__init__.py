"""Bluefog's import path for `bluefog.notebook`."""
