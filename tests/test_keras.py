"""The Keras optimizer and callbacks of `bluefog.tensorflow`."""

import importlib
import importlib.metadata
import io
import runpy
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from bluefog.topology import base_k, ring
from marks import needs_tensorflow
from tensorflow_job import bf, both_ways, keras, line, on_ranks, tf
from tensorflow_job import jobs as jobs

pytestmark = [needs_tensorflow, pytest.mark.thorough]

KERAS = tuple(
    int(part)
    for found in importlib.metadata.distributions(name="keras")
    for part in found.version.split(".")[:2]
)
EXAMPLE = str(Path(__file__).parents[1] / "examples/train_keras.py")


def assert_same_everywhere(variables):
    first, *others = bf.allgather_object([variable.numpy() for variable in variables])
    for other in others:
        for ours, theirs in zip(first, other, strict=True):
            assert_array_equal(ours, theirs)


def fit(model, target, batches, *callbacks, epochs=1, **options):
    data = tf.data.Dataset.from_tensors(([[1.0]], [[float(target)]])).repeat(batches)
    model.fit(data, epochs=epochs, callbacks=list(callbacks), shuffle=False, verbose=0, **options)
    return model.weights[0].numpy().item()


@on_ranks
def test_the_mean_comes_before_clipping():
    rank, weight = bf.rank(), keras.Variable(0.0)
    bf.DistributedOptimizer(keras.optimizers.SGD(1.0, clipvalue=2.5)).apply([3.0 * rank], [weight])
    assert weight.numpy() == -2.5


@on_ranks
def test_all_ranks_skip_a_step_in_which_one_overflows():
    rank, wrap = bf.rank(), bf.DistributedOptimizer

    def scaled(optimizer):
        return keras.optimizers.LossScaleOptimizer(optimizer, initial_scale=4.0)

    def wrapped_once_built(optimizer):
        scaler = scaled(optimizer)
        scaler.build([weight])
        wrap(optimizer)
        return scaler

    def stepper(scaler, weight):
        return both_ways(lambda gradients: scaler.apply(gradients, [weight]))

    for make in lambda it: scaled(wrap(it)), lambda it: wrap(scaled(it)), wrapped_once_built:
        for way in range(2):
            weight = keras.Variable(0.0)
            scaler = make(keras.optimizers.SGD(1.0))
            step = stepper(scaler, weight)[way]
            step([tf.constant(np.inf if rank == 1 else 1.0)])
            assert (weight.numpy(), scaler.dynamic_scale.numpy()) == (0, 2)
            step([tf.constant(2.0 * rank)])
            assert weight.numpy() == -1


@on_ranks
def test_mixed_precision_in_fit():
    layer = keras.layers.Dense(1, None, False, "zeros", dtype="mixed_float16")
    model = keras.Sequential([keras.Input([1]), layer])
    model.dtype_policy = "mixed_float16"
    model.compile(bf.DistributedOptimizer(keras.optimizers.SGD(0.25)), "mse")
    # Rank 2's gradient, 3 times the scale, overflows float16 until the scale has been halved once.
    assert fit(model, 0.75 * bf.rank(), 2) == 0.375
    assert model.optimizer.dynamic_scale.numpy() == 2**14


@on_ranks
def test_replicas_in_fit_with_uneven_data():
    rank = bf.rank()
    model = line(bf.DistributedOptimizer(keras.optimizers.SGD(0.25, momentum=0.5)), start=rank)
    weight = velocity = 0
    # The mean target of the ranks that still have a batch.
    for target in [4, 6, 8] * 2:
        velocity = velocity / 2 + (target - weight) / 2
        weight += velocity
    check = np.ones((1, 1)), np.ones((1, 1))
    fitted = fit(model, 4 * rank, rank + 1, bf.ReplicaCallback(), epochs=2, validation_data=check)
    assert fitted == pytest.approx(weight)
    assert_same_everywhere(model.optimizer.variables)

    # Keras counts 5, 6 and 7 batches as 8 here.
    model = line(bf.DistributedOptimizer(keras.optimizers.SGD(0.25)), steps_per_execution=4)
    fit(model, 4 * rank, 5 + rank, bf.ReplicaCallback())
    assert_same_everywhere(model.weights)


@on_ranks
def test_replicas_with_their_own_statistics_and_learning_rates_end_alike():
    model = keras.Sequential([keras.Input([1]), keras.layers.BatchNormalization()])
    optimizer = bf.DistributedOptimizer(keras.optimizers.SGD())
    model.compile(optimizer, "mse")
    own_rate = keras.callbacks.LearningRateScheduler(lambda _: 0.25 * (1 + bf.rank()))
    x = np.arange(4.0)[:, None] * bf.rank()
    model.fit(x, x, callbacks=[bf.ReplicaCallback(), own_rate], verbose=0)
    assert_same_everywhere([*model.weights, *optimizer.variables])

    # Every step has rank 0's rate, which halves the distance to the mean target.
    model = line(bf.DistributedOptimizer(keras.optimizers.SGD()))
    assert fit(model, 4 * bf.rank(), 2, bf.ReplicaCallback(), own_rate, epochs=2) == 3.75

    rate = model.optimizer.learning_rate
    each_batch = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: rate.assign(0.25 * bf.rank())
    )
    with pytest.raises(RuntimeError, match=r"rank 0 has \[0\.0\], but rank 1 has \[0\.25\]"):
        fit(model, 0, 2, bf.ReplicaCallback(), each_batch)


@on_ranks
def test_a_model_that_its_first_batch_builds_starts_alike():
    start = keras.initializers.Constant(1.0 + bf.rank())
    frozen = keras.layers.Dense(1, None, False, start, trainable=False)
    model = keras.Sequential([frozen, keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(), "mse")
    x = np.ones((2, 1))
    model.fit(x, x, epochs=2, callbacks=[bf.GossipCallback()], verbose=0)
    assert frozen.kernel.numpy().item() == 1


@on_ranks
def test_replicas_that_average_nothing_are_refused():
    model = line(keras.optimizers.SGD(0.25))
    with pytest.raises(RuntimeError, match=r"no gradients were averaged.*DistributedOptimizer"):
        fit(model, 4 * bf.rank(), 1, bf.ReplicaCallback())
    assert model.weights[0].numpy().item() == 2 * bf.rank()


@pytest.mark.skipif(KERAS < (3, 16), reason="needs the MultiOptimizer of Keras 3.16")
@on_ranks
def test_replicas_with_a_multi_optimizer():
    rank, optimizers = bf.rank(), keras.optimizers

    def multi(wrap=lambda part: part):
        parts = {".*/bias": wrap(optimizers.SGD(0.125, momentum=0.5))}
        return optimizers.MultiOptimizer(optimizers.OptimizerMap(wrap(optimizers.SGD(0.25)), parts))

    kernel = bias = velocity = 0
    for target in [4, 6, 8] * 2:
        error = target - kernel - bias
        velocity = velocity / 2 + error / 4
        kernel, bias = kernel + error / 2, bias + velocity
    for optimizer in (
        bf.DistributedOptimizer(multi()),
        multi(bf.DistributedOptimizer),
        bf.DistributedOptimizer(optimizers.LossScaleOptimizer(multi(), 4.0)),
        optimizers.LossScaleOptimizer(multi(bf.DistributedOptimizer), 4.0),
    ):
        model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1, None, True, "zeros")])
        model.compile(optimizer, "mse")
        fit(model, 4 * rank, rank + 1, bf.ReplicaCallback(), epochs=2)
        assert [each.numpy().item() for each in model.weights] == pytest.approx([kernel, bias])
        assert_same_everywhere(optimizer.variables)

    # Once it is built, a MultiOptimizer hides a new loss scale from its parts.
    built, weight = multi(bf.DistributedOptimizer), keras.Variable(0.0)
    built.build([weight])
    with pytest.raises(ValueError, match="pass the MultiOptimizer itself"):
        optimizers.LossScaleOptimizer(built).apply([1.0], [weight])


@on_ranks
def test_replicas_whose_model_holds_its_own_optimizer():
    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.weight = self.add_weight(shape=[], initializer="zeros")
            self.own = bf.DistributedOptimizer(keras.optimizers.SGD(0.25, momentum=0.5))
            self.built = True

        def train_step(self, data):
            self.own.apply([2 * (self.weight - data[1][0, 0])], [self.weight])
            return {}

    model, weight, velocity = Model(), 0, 0
    model.compile(None)
    for target in [4, 6, 8] * 2:
        velocity = velocity / 2 + (target - weight) / 2
        weight += velocity
    fitted = fit(model, 4 * bf.rank(), bf.rank() + 1, bf.ReplicaCallback(), epochs=2)
    assert fitted == pytest.approx(weight)
    assert_same_everywhere(model.own.variables)


@on_ranks
def test_gossip_in_fit_under_xla_with_uneven_data():
    rank, targets, batches = bf.rank(), np.array([0, 4, 16]), np.array([1, 3, 3])
    weights = np.zeros(3)
    for round in range(6):
        has_batch = round % 3 < batches
        weights += has_batch * (targets - weights) / 2
        matrix = base_k(3).matrix(round) * np.outer(has_batch, has_batch)
        weights = matrix @ weights + (1 - matrix.sum(axis=1)) * weights
    model = line(keras.optimizers.SGD(0.25), jit_compile=True)
    fitted = fit(
        model, targets[rank], batches[rank], bf.GossipCallback(drift_correction=False), epochs=2
    )
    assert model.jit_compile
    assert fitted == pytest.approx(weights[rank])

    with pytest.raises(bf.MismatchError, match="topology"):
        fit(model, 0, 1, bf.GossipCallback(ring(3) if rank else None))


@on_ranks
def test_gossip_around_adam_finds_the_mean_and_not_the_median():
    target = [0, 0, 7.5][bf.rank()]
    for optimizer, options in [
        (keras.optimizers.Adam(0.1), {"jit_compile": True}),
        (
            keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam(0.1)),
            {"steps_per_execution": 2},
        ),
    ]:
        model = line(optimizer, **options)
        assert fit(model, target, 200, bf.GossipCallback(), epochs=2) == pytest.approx(
            2.5, abs=0.02
        )


@on_ranks
def test_gossip_starts_alike_and_leaves_later_training_alone():
    model = line(keras.optimizers.SGD(0.25), start=8.0 * bf.rank())
    assert fit(model, 0, 1, bf.GossipCallback()) == 0
    start = fit(model, 4 * bf.rank(), 3, bf.GossipCallback())
    assert fit(model, 0, 2) == pytest.approx(start / 4)


@on_ranks
def test_gossip_names_the_variable_that_is_not_finite():
    with pytest.raises(FloatingPointError, match=f"rank {bf.rank()}: its own batch 0 .*/kernel'"):
        fit(line(keras.optimizers.SGD()), np.nan, 1, bf.GossipCallback())


@on_ranks
def test_a_rank_without_data_joins_at_once():
    rank = bf.rank()
    if rank:
        for call in both_ways(bf.allreduce):
            assert call(tf.constant(1.0 * rank)) == 1.5
    assert bf.join() in (1, 2)

    # Rank 1 has one batch an epoch, and rank 2 has two.
    for callback, optimizer, expected in [
        (bf.ReplicaCallback(), bf.DistributedOptimizer(keras.optimizers.SGD(0.25)), 6.875),
        (bf.GossipCallback(ring(3), drift_correction=False), keras.optimizers.SGD(0.25), 41 / 6),
    ]:
        model = line(optimizer)
        if rank:
            fit(model, 4 * rank, rank, callback, epochs=2)
        last = bf.join()
        bf.broadcast_variables(model.weights, last)
        assert last
        assert model.weights[0].numpy().item() == pytest.approx(expected)


@on_ranks
def test_the_example():
    with redirect_stdout(io.StringIO()) as output:
        runpy.run_path(EXAMPLE)
    if bf.rank() == 0:
        assert float(output.getvalue().split()[1]) > 0.9


@on_ranks
def test_groups_train_apart():
    rank = bf.rank()
    group, target, mean = bf.new_group([1] if rank == 1 else [0, 2]), [0, 9, 4][rank], [2, 9, 2]
    model = line(keras.optimizers.SGD(0.25), start=rank)
    callback = bf.GossipCallback(group=group)
    assert fit(model, target, 30, callback) == pytest.approx(mean[rank], abs=0.01)
    model = line(bf.DistributedOptimizer(keras.optimizers.SGD(0.25), group=group), start=rank)
    with pytest.raises(ValueError, match="give both the same group"):
        fit(model, target, 1, bf.ReplicaCallback())
    assert fit(model, target, 1, bf.ReplicaCallback(group=group)) == [1, 5, 1][rank]
    with pytest.raises(ValueError, match="another group already"):
        bf.DistributedOptimizer(model.optimizer)


@on_ranks
def test_gossip_corrects_an_optimizer_that_averages_in_a_smaller_group():
    group, target = bf.new_group([1] if bf.rank() == 1 else [0, 2]), [0, 7.5, 0][bf.rank()]
    model = line(bf.DistributedOptimizer(keras.optimizers.Adam(0.1), group=group))
    assert fit(model, target, 200, bf.GossipCallback()) == pytest.approx(2.5, abs=0.05)
    with pytest.raises(ValueError, match="another group already"):
        bf.DistributedOptimizer(model.optimizer)
