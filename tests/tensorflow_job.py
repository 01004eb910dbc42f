"""Runs tests on ranks that have the real TensorFlow and Keras.

They are slow to import, and can crash a process that has torch's compiler. So pytest's own process
never imports them, and a file's tests share one job that serves no others.
"""

import importlib
import importlib.metadata
import sys
from contextlib import nullcontext

import cloudpickle
import pytest

from standing_job import StandingJobs

RANKS = range(3)

# So that the helpers below find the real modules on a rank.
cloudpickle.register_pickle_by_value(sys.modules[__name__])


class Imported:
    """Becomes the module when a rank unpickles it."""

    def __init__(self, name):
        self.name = name

    def __reduce__(self):
        return importlib.import_module, (self.name,)


tf, keras, bf = map(Imported, ["tensorflow", "keras", "bluefog.tensorflow"])


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KERAS_HOME", str(tmp_path_factory.mktemp("keras")))
        patch.setenv("KERAS_BACKEND", "tensorflow")
        # So that TensorFlow runs independent operations side by side on any machine.
        patch.setenv("TF_NUM_INTEROP_THREADS", "4")
        jobs = StandingJobs()
        yield jobs
        jobs.close()


def on_ranks(body):
    def test(jobs):
        inputs = {}, {"BLUEFOG_TIMEOUT": 60}, nullcontext
        jobs.run((len(RANKS), "auto"), body, inputs, is_fresh=False, fork=False)

    return test


def both_ways(function):
    return function, tf.function(function, autograph=False)


def line(optimizer, start=0.0, **options):
    """y = w x. With x = 1, a step of SGD(0.25) halves the distance from w to y."""
    weight = keras.initializers.Constant(start)
    model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1, None, False, weight)])
    model.compile(optimizer, "mse", **options)
    return model
