"""The operations and gradients of `bluefog.tensorflow`, eagerly and in graphs."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import networkx as nx
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import rank_programs
from bluefog.topology import ring
from marks import needs_tensorflow
from tensorflow_job import bf, both_ways, keras, line, on_ranks, tf
from tensorflow_job import jobs as jobs

pytestmark = [needs_tensorflow, pytest.mark.thorough]


@on_ranks
def test_operations():
    rank = bf.rank()
    bf.set_topology(nx.cycle_graph(3, nx.DiGraph))
    [source] = bf.in_neighbor_ranks()

    def calls(x):
        return (
            bf.allreduce(x),
            bf.allreduce(x, average=False),
            bf.broadcast(x, 2),
            bf.neighbor_allreduce(x),
            bf.allgather(x[:rank], name="rows"),
        )

    for dtype, shape in [(tf.float32, [2, 40_000]), (tf.bfloat16, [2]), (tf.complex64, [2, 0])]:
        x = tf.cast(tf.fill(shape, rank), dtype)
        for call in both_ways(calls):
            *results, rows = call(x)
            for result, value in zip(results, [1, 3, 2, (rank + source) / 2], strict=True):
                assert (result.dtype, result.shape) == (dtype, shape)
                assert np.all(result.numpy() == value)
            assert_array_equal(rows, tf.cast([np.full(shape[1:], i) for i in (1, 2, 2)], dtype))
            assert np.all(x.numpy() == rank)
    assert bf.allgather(rank == 1).numpy().tolist() == [False, True, False]
    assert bf.allreduce(tf.Variable(rank), average=False) == 3

    @tf.function
    def weighted(own, root):
        mixed = bf.neighbor_allreduce(float(rank), self_weight=own, src_weights={source: 1 - own})
        return mixed, bf.broadcast(rank, root)

    for own, root in [(0.25, 0), (0.75, 1)]:
        assert weighted(tf.constant(own), tf.constant(root)) == (
            own * rank + (1 - own) * source,
            root,
        )
    assert weighted.experimental_get_tracing_count() == 1
    assert "torch" not in sys.modules


@on_ranks
def test_gradients_of_operations():
    rank, after, before = bf.rank(), (bf.rank() + 1) % 3, (bf.rank() - 1) % 3
    bf.set_topology(ring(3))
    dynamic = {"self_weight": 0.5, "src_weights": {before: 0.25}, "dst_weights": {after: 2.0}}
    # Each call, and its matrix over the ranks' numbers.
    cases = [
        (bf.allreduce, np.full((3, 3), 1 / 3)),
        (lambda x: bf.broadcast(x, 1), np.eye(3)[[1, 1, 1]]),
        (lambda x: bf.allgather(x)[after], np.eye(3)[[1, 2, 0]]),
        (lambda x: bf.neighbor_allreduce(x, **dynamic), (np.eye(3) + np.eye(3)[[2, 0, 1]]) / 2),
        (
            lambda x: bf.neighbor_allreduce(x, self_weight=2, src_weights={after: 3}),
            2 * np.eye(3) + 3 * np.eye(3)[[1, 2, 0]],
        ),
    ]
    values = np.array([1.0, 2.0, 4.0])

    def losses(xs):
        return sum(call(x) ** 2 / 2 for (call, _), x in zip(cases, xs, strict=True))

    def gradients(xs, losses=losses):
        with tf.GradientTape() as tape:
            tape.watch(xs)
            loss = losses(xs)
        return tape.gradient(loss, xs)

    xs = [tf.constant(values[rank]) for _ in cases]
    expected = [(matrix.T @ matrix @ values)[rank] for _, matrix in cases]
    for call in both_ways(gradients):
        assert_allclose(call(xs), expected)
    assert_allclose(gradients(xs, tf.function(losses, autograph=False)), expected)
    second = gradients(xs, lambda xs: sum(gradients(xs)))
    assert_allclose(second, [(matrix.T @ matrix).sum(axis=1)[rank] for _, matrix in cases])


@on_ranks
def test_gradients_through_branches_and_loops():
    weight = tf.Variable(1.0)

    def twice(x):
        return 2 * bf.allreduce(x)

    def branch(flag):
        return tf.cond(flag, lambda: twice(weight * 1), lambda: weight * 1)

    def loop(flag):
        return tf.while_loop(
            lambda _: flag, lambda x: [twice(x)], [weight * 1], maximum_iterations=3
        )[0]

    def gradient(function, flag):
        with tf.GradientTape() as tape:
            loss = function(flag) * bf.rank()
        return tape.gradient(loss, weight)

    for function, expected in [(branch, 2), (loop, 8)]:
        around_a_graph = partial(gradient, tf.function(function, autograph=False))
        for call in *both_ways(partial(gradient, function)), around_a_graph:
            assert call(tf.constant(True)) == expected


@on_ranks
def test_a_graph_makes_its_calls_in_order():
    """Each rank's inputs are ready in another order, and a call that ran early would mismatch."""
    rank = bf.rank()

    def value(index):
        def wait():
            time.sleep(0.05 * (index % 3 == rank))
            return np.full(index + 1, rank, np.float32)

        return tf.numpy_function(wait, [], tf.float32, stateful=False)

    nested = tf.function(lambda x: bf.allreduce(x))

    @tf.function(autograph=False)
    def calls():
        first, second = bf.allreduce(value(0)), nested(value(1))
        mostly_unused = bf.allreduce(value(2))
        if rank == 0:
            tf.debugging.assert_equal(mostly_unused, 1.0)
        third = tf.cond(tf.random.uniform([]) < 2, lambda: nested(value(3)), lambda: tf.zeros(4))
        [fourth] = tf.while_loop(
            lambda _: True, lambda x: [bf.allreduce(x)], [value(4)], maximum_iterations=2
        )
        return tf.concat([first, second, third, fourth, bf.allreduce(value(5))], 0)

    for _ in range(2):
        assert_array_equal(calls(), np.ones(18))


@on_ranks
def test_errors_name_their_cause_and_the_next_call_works():
    rank, x = bf.rank(), tf.ones(2)
    eager, graph = both_ways(bf.allreduce)
    with pytest.raises(bf.MismatchError, match="shape"):
        eager(tf.ones(rank))
    with pytest.raises(tf.errors.OpError, match=r"MismatchError: .*shape"):
        graph(tf.ones(rank))
    with pytest.raises(bf.MismatchError if rank else TypeError, match="dtype string"):
        bf.allreduce(x if rank else "text")
    with pytest.raises(TypeError, match=r"tf\.sparse\.to_dense"):
        bf.allgather(tf.sparse.from_dense(x))
    with pytest.raises(RuntimeError, match=r"call join outside tf\.function"):
        tf.function(lambda: bf.join())()
    with pytest.raises(TypeError, match="Keras 3 optimizer"):
        bf.DistributedOptimizer("adam")
    with pytest.raises(ValueError, match="4 nodes"):
        bf.GossipCallback(ring(4))

    with pytest.raises(RuntimeError, match="pass jit_compile=False"):
        tf.function(bf.allreduce, jit_compile=True)(x)
    graph(x)
    node = "bluefog_call__if_XLA_rejects_it_pass_jit_compile_False"
    with pytest.raises(tf.errors.OpError, match=node):
        tf.function(lambda x: graph(x), jit_compile=True)(x)
    model = line(bf.DistributedOptimizer(keras.optimizers.SGD()), jit_compile=True)
    with pytest.raises(RuntimeError, match="pass jit_compile=False"):
        model.train_on_batch(x[:, None], x[:, None])

    variables = [tf.Variable(rank), keras.Variable(np.full(2 + (rank == 1), 1.0 * rank))]
    with pytest.raises(bf.MismatchError, match=r"on rank 1 .* shape \[3\]"):
        bf.broadcast_variables(variables, 2)
    assert variables[0] == rank
    variables[1] = keras.Variable(1.0 * rank)
    copy_from = partial(bf.broadcast_variables, variables)
    for root, call in zip((2, 0), both_ways(copy_from), strict=True):
        for variable in variables:
            variable.assign(rank)
        call(root)
        assert [variable.numpy() for variable in variables] == [root, root]
    tf.function(partial(bf.broadcast_variables, [], 0))()


@on_ranks
def test_the_mean_of_variables_of_any_dtype():
    rank = bf.rank()
    variables = [keras.Variable(0.0), tf.Variable(np.int64(0))]
    for call in both_ways(partial(bf.allreduce_variables, variables)):
        for variable in variables:
            variable.assign(rank**2)
        call()
        assert [variable.numpy() for variable in variables] == [pytest.approx(5 / 3), 1]


@on_ranks
def test_the_tape_averages_sparse_and_missing_gradients():
    rank = bf.rank()
    table, rare, unused = tf.Variable(tf.ones([4, 1])), tf.Variable(np.float64(1)), tf.Variable(1.0)

    def gradients(**options):
        with bf.DistributedGradientTape(tf.GradientTape()) as tape:
            loss = 3 * tf.reduce_sum(tf.gather(table, [rank, 0]))
            if rank == 1:
                loss += 6 * tf.cast(rare, tf.float32)
        return tape.gradient(loss, {"table": table, "others": (rare, unused)}, **options)

    eager, graph = both_ways(gradients)
    with pytest.raises(tf.errors.OpError, match="unconnected_gradients"):
        graph()
    for means, nothing in [(eager(), None), (graph(unconnected_gradients="zero"), 0)]:
        assert_allclose(means["table"], [[4], [1], [1], [0]])
        assert means["others"] == (2, nothing)


@on_ranks
def test_a_graph_counts_as_the_thread_that_traced_it():
    x = tf.constant(float(bf.rank()))
    graph = tf.function(lambda x: bf.allreduce(x))

    def evaluate():
        return tf.function(lambda x: bf.allreduce(x))(x)

    with ThreadPoolExecutor(1) as pool:
        assert graph(x) == pool.submit(evaluate).result() == pool.submit(graph, x).result() == 1
        with pytest.raises(tf.errors.OpError, match="pass name="):
            pool.submit(evaluate).result() if bf.rank() else graph(x)
        assert graph(x) == 1


@on_ranks
def test_calls_in_a_group_and_their_gradients():
    rank, group = bf.rank(), bf.new_group([0, 2])
    if rank == 1:
        with pytest.raises(ValueError, match="rank 1 is not in the group"):
            bf.allreduce(1.0, group=group)
    operations = bf.allreduce, partial(bf.broadcast, root_rank=1), bf.allgather
    expected = [([1], 1), ([2], rank), ([0, 2], 2), ([1], 1)]

    def run(x):
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(x)
            results = [it(x, group=group) for it in (*operations, bf.neighbor_allreduce)]
        with bf.DistributedGradientTape(tf.GradientTape(), group=group) as mean_tape:
            mean_tape.watch(x)
            cube = x * x * x
        return [(y, tape.gradient(y, x)) for y in results], mean_tape.gradient(cube, x)

    for each in both_ways(run) * (rank != 1):
        pairs, mean = each(tf.constant([float(rank)]))
        assert [(y.numpy().tolist(), slope.numpy().item()) for y, slope in pairs] == expected
        assert mean == 6
    variable = tf.Variable(float(rank))
    if rank != 1:
        bf.broadcast_variables([variable], 1, group=group)
    assert bf.allreduce(variable, average=False) == 5


def test_a_graph_that_is_left_waiting_blames_its_peer(tmp_path):
    code = """
        bf.init()
        if rank == 0:
            import tensorflow as tf, bluefog.tensorflow as bf
            tf.function(bf.allreduce)(1.0)
    """
    status, _, errors = rank_programs.run(tmp_path, 2, code, env={"KERAS_HOME": str(tmp_path)})
    assert status != 0
    assert "rank 1 left rank 0 waiting for a call" in errors
