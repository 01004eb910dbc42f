"""Runs tests on ranks that have JAX, with two CPU devices each.

JAX starts threads, and warns in every process that forks afterwards. So pytest's own process never
imports it, and these jobs serve no other tests.
"""

import sys
from contextlib import nullcontext

import cloudpickle
import pytest

from standing_job import StandingJobs
from tensorflow_job import Imported

cloudpickle.register_pickle_by_value(sys.modules[__name__])

jax, jnp, optax, bf = map(Imported, ["jax", "jax.numpy", "optax", "bluefog.jax"])


@pytest.fixture(scope="module")
def jobs():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAX_PLATFORMS", "cpu")
        patch.setenv("JAX_NUM_CPU_DEVICES", "2")
        jobs = StandingJobs()
        yield jobs
        jobs.close()


def on_ranks(body, size=3):
    def test(jobs):
        inputs = {}, {"BLUEFOG_TIMEOUT": 60}, nullcontext
        jobs.run((size, "auto"), body, inputs, is_fresh=False, fork=True)

    return test


def both_ways(function):
    return function, jax.jit(function)


def fails(text, function, *args):
    """Calls a function that must fail, in the foreground or not. Returns the error."""
    with pytest.raises(Exception, match=text) as caught:
        jax.block_until_ready(function(*args))
    return caught.value
