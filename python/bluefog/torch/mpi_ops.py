"""Bluefog's import path for the operations."""

from bluefog._api import *
