"""Bluefog's optimizers for torch."""

# That package lists these optimizers among its names, so it must be the one that is imported first.
import bluefog.torch  # noqa: F401
