"""The operations of `bluefog.jax`, on three ranks."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import bluefog.numpy as bf_numpy
import rank_programs
from bluefog.topology import ring
from jax_job import bf, both_ways, fails, jax, jnp, on_ranks
from jax_job import jobs as jobs
from marks import needs_jax

pytestmark = needs_jax


def tree_of(rank):
    return {
        "a": np.full((2, 3), rank, np.float32),
        "b": (np.full(70, 3 * rank, jnp.bfloat16), np.float32(rank), None),
        "c": np.zeros((0, 2), np.float32),
    }


def assert_same(ours, theirs):
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    for one, other in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        assert isinstance(one, jax.Array)
        assert (one.dtype, one.shape) == (other.dtype, other.shape)
        assert_allclose(np.asarray(one, float), np.asarray(other, float), rtol=1e-6)


def late(x):
    """The same value, but not ready yet, so that JAX runs what uses it in the background."""
    square = jnp.ones((500, 500))
    return jax.jit(lambda x, a: x + 0 * (a @ a @ a @ a).sum())(x, square)


def settle():
    with suppress(jax.errors.JaxRuntimeError):
        bf.stats()


@on_ranks
def test_each_operation_on_a_pytree_equals_numpys_on_each_leaf():
    rank, tree = bf.rank(), tree_of(bf.rank())
    before, after = (rank - 1) % 3, (rank + 1) % 3
    bf.set_machine_topology(bf.RingGraph(1))
    calls = [
        ("allreduce", {}),
        ("allreduce", {"average": False}),
        ("broadcast", {"root_rank": 2}),
        ("allgather", {}),
        ("neighbor_allreduce", {}),
        ("neighbor_allreduce", ring(3).weights(rank)),
        ("hierarchical_neighbor_allreduce", {}),
        ("neighbor_allgather", {}),
        ("neighbor_allgather", {"src_ranks": [before], "dst_ranks": range(after, after + 1)}),
        *[("pair_gossip", {"target_rank": 1 - rank})] * (rank < 2),
    ]
    arrays = jax.tree.map(np.asarray, tree)
    expected = [jax.tree.map(partial(getattr(bf_numpy, op), **it), arrays) for op, it in calls]
    assert_array_equal(expected[0]["a"], tree_of(1)["a"])
    for run in both_ways(lambda tree: [getattr(bf, op)(tree, **it) for op, it in calls]):
        assert_same(run(tree), expected)
    assert bf.allreduce({}) == {}
    assert bf.broadcast({"count": rank, "flag": rank == 1}, 1) == {"count": 1, "flag": True}


@on_ranks
def test_a_program_calls_on_each_run_and_reads_its_weights_then():
    rank = bf.rank()

    def body(x, weight):
        # It has no input that is traced, and no use.
        bf.allreduce(1.0)
        sides = {"src_weights": {(rank + 1) % 3: 1 - weight}, "dst_weights": [(rank - 1) % 3]}
        return bf.neighbor_allreduce(x, self_weight=weight, **sides), None

    if rank:
        run = jax.jit(lambda x, weights: jax.lax.scan(body, x, weights)[0])
    else:

        def run(x, weights):
            for weight in weights:
                x, _ = body(x, weight)
            return x

    assert run(float(rank), jnp.array([0.0, 0.0])) == (rank + 2) % 3
    assert run(float(rank), jnp.array([1.0, 0.5])) == [0.5, 1.5, 1][rank]


@on_ranks
def test_calls_in_the_background_keep_their_place():
    total = jax.jit(partial(bf.allreduce, average=False))
    for _ in range(3):
        first = total(late(1.0) if bf.rank() else 1.0)
        assert bf_numpy.allreduce(np.float32(10), average=False) == 30
        second = total(late(2.0))
        assert bf.allreduce(3.0, average=False) == 9
        third = total(late(4.0))
        bf.join()
        assert (first, second, third) == (3, 6, 12)


@on_ranks
def test_64_bits_survive_in_the_background():
    with jax.enable_x64():
        tree = [np.full(2, 1 + 2.0**-40), np.int64(1 << 40), np.full(1, 1j + 2.0**-200)]
        tree = jax.tree.map(jnp.asarray, tree)
        run = jax.jit(lambda tree, _: bf.allreduce(tree, False), keep_unused=True)
        run(tree, late(0))
        for result, own in zip(run(tree, late(0)), tree, strict=True):
            assert result.dtype == own.dtype
            assert_array_equal(result, 3 * own)


@on_ranks
def test_threads_match_their_own_calls():
    def work():
        return [run(float(bf.rank())) for run in both_ways(lambda x: bf.allreduce(x))]

    with ThreadPoolExecutor(1) as pool:
        time.sleep(0.02 * bf.rank())
        other = pool.submit(work)
        assert bf.allreduce(10.0 * bf.rank()) == 10
        assert other.result() == [1, 1]


@on_ranks
def test_groups():
    rank, group = bf.rank(), bf.new_group([0, 2])
    if rank == 1:
        fails("rank 1 is not in the group", partial(bf.allreduce, group=group), 1.0)
        return

    def calls(x):
        operations = bf.allreduce, bf.allgather, bf.neighbor_allreduce, bf.neighbor_allgather
        return [it(x, group=group) for it in (*operations, partial(bf.broadcast, root_rank=1))]

    for run in both_ways(calls):
        assert [it.tolist() for it in run(float(rank))] == [1, [0, 2], 1, [2 - rank], 2]


@on_ranks
def test_mismatches_are_named_and_the_next_call_works():
    rank = bf.rank()
    for run in both_ways(lambda tree: bf.allreduce(tree)):
        fails(r"\[2\].*\[1\]|\[1\].*\[2\]", run, jnp.ones(1 + (rank == 1)))
        settle()
        fails("same keys, dtypes and shapes", run, {"b" if rank else "a": jnp.ones(2)})
        settle()
        assert run(float(rank)) == 1
    assert isinstance(fails("same keys", bf.allgather, {rank: 1.0}), bf.MismatchError)
    fails("cannot send the str at \\['a'\\]", bf.allreduce, {"a": 1.0 if rank else "text"})
    fails("jax.random.key_data", partial(bf.broadcast, root_rank=0), jax.random.key(0))
    fails(r"cannot average the int32 at \['n'\]", bf.allreduce, {"a": 1.0, "n": 1})
    assert bf.allgather(jnp.ones(rank)).shape == (3,)
    fails("has 6 rows, but was compiled for", jax.jit(bf.allgather), jnp.ones([1, 1, 4][rank]))
    settle()


@on_ranks
def test_a_failure_in_the_background_is_raised_once():
    run, x = jax.jit(lambda x: bf.allreduce(x)), jnp.ones(1 + (bf.rank() == 1))
    run = run.lower(x).compile()
    with pytest.raises(jax.errors.JaxRuntimeError, match="MismatchError: "):  # noqa: PT012
        run(late(x))
        bf.barrier()
    assert jax.jit(bf.allreduce)(float(bf.rank())) == 1


@on_ranks
def test_transformations_that_would_be_wrong_are_refused():
    x = jnp.ones(2)
    for call in both_ways(lambda x: bf.allreduce(x).sum()):
        for run in both_ways(jax.grad(call)):
            fails("cannot be differentiated", run, x)
        for run in both_ways(jax.vmap(call)):
            fails("cannot run under jax.vmap", run, x)
        fails("cannot run under pmap or shard_map", jax.pmap(call), x)
    fails("call barrier outside jax.jit", jax.jit(bf.barrier))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax, "process_count", lambda: 2)
        fails("beside jax.distributed", jax.jit(lambda x: bf.allreduce(x)), x)

    def loss(x):
        return x * bf.allreduce(jax.lax.stop_gradient(x))

    for run in both_ways(jax.grad(loss)):
        assert run(float(bf.rank())) == 1


@pytest.mark.thorough
@on_ranks
def test_sharded_arrays_travel_whole():
    for kind in jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit:
        sharding = jax.NamedSharding(jax.make_mesh((2,), ("a",), (kind,)), jax.P("a"))
        x = jax.device_put(jnp.arange(4.0) + bf.rank(), sharding)
        for run in both_ways(lambda x: (bf.allreduce(x) + x, bf.allgather(x))):
            total, gathered = run(x)
            assert_array_equal(total, 2 * np.arange(4) + 1 + bf.rank())
            assert_array_equal(gathered, (np.arange(4) + np.arange(3)[:, None]).ravel())
        assert bf.allreduce(x).sharding == sharding


@pytest.mark.thorough
@on_ranks
def test_large_arrays():
    tree = [jnp.full((1000, 2000), float(bf.rank())), jnp.full(1 << 20, 2.0 * bf.rank())]
    for run in both_ways(lambda tree: bf.allreduce([tree[0].T, tree[1]])):
        for _ in range(3):
            first, second = run([tree[0], late(tree[1])])
            assert (first.min(), first.max(), second.min(), second.max()) == (1, 1, 2, 2)


@pytest.mark.thorough
@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")
def test_a_rank_that_is_bound_to_one_core(tmp_path):
    code = """
        import faulthandler
        faulthandler.dump_traceback_later(60, exit=True)
        os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
        os.environ.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="1")
        import jax, bluefog.jax as bf
        bf.init()
        step, x = jax.jit(lambda x: bf.allreduce(x @ x / 512)), jax.numpy.ones((512, 512))
        for _ in range(8):
            x = step(x)
        # Other callbacks still get JAX's arrays.
        jax.experimental.io_callback(lambda it: print(it, isinstance(it, jax.Array)), None, x[0, 0])
    """
    assert rank_programs.run(tmp_path, 1, code)[:2] == (0, ["1.0 True"])


def test_the_import_names_the_extra(tmp_path):
    code = """
        import sys
        sys.modules["optax"] = None
        try:
            import bluefog.jax
        except ModuleNotFoundError as error:
            print(error, "jax" in sys.modules)
    """
    message = "bluefog.jax needs JAX and Optax: pip install 'bluefog-rs[jax]' False"
    assert rank_programs.run_plain(tmp_path, code) == (0, [message], "")


@pytest.mark.thorough
def test_a_program_that_is_left_waiting_blames_its_peer(tmp_path):
    code = """
        bf.init()
        if rank == 0:
            import jax, bluefog.jax as bf
            print("torch" in sys.modules)
            jax.jit(bf.allreduce)(1.0).block_until_ready()
    """
    status, output, errors = rank_programs.run(tmp_path, 2, code)
    assert (status != 0, output) == (True, ["False"])
    assert "rank 1 left rank 0 waiting for a call" in errors
