"""Marks for the tests that some version of Python cannot run."""

import sys

import pytest

needs_tensorflow = pytest.mark.skipif(
    sys.version_info >= (3, 14), reason="TensorFlow has no wheels for Python 3.14"
)
needs_jax = pytest.mark.skipif(sys.version_info < (3, 11), reason="JAX 0.10 needs Python 3.11")
