"""Bluefog's path to what is now `bluefog.notebook`."""
