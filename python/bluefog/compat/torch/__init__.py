"""Bluefog's optimizers for torch."""

# `bluefog.torch` re-exports these optimizers, so it must be imported first to avoid a cycle.
import bluefog.torch  # noqa: F401
