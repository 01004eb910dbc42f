"""`bluefog.jax.gossip`, on three ranks unless a test says otherwise."""

import io
import runpy
from contextlib import redirect_stdout, suppress
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import rank_programs
from bluefog.topology import base_k, ring
from jax_job import bf, both_ways, fails, jax, jnp, on_ranks, optax
from jax_job import jobs as jobs
from marks import needs_jax

pytestmark = needs_jax

EXAMPLE = str(Path(__file__).parents[1] / "examples/train_jax.py")


def problem(dtype):
    """A start that all ranks share, and this rank's own data."""
    shared, own = np.random.default_rng(0), np.random.default_rng(1 + bf.rank())
    start = {"b": shared.normal(size=9), "w": shared.normal(size=(11, 9)) / 3}
    data = own.normal(size=(16, 11)), own.normal(size=(16, 9)) + bf.rank()
    return jax.tree.map(lambda it: it.astype(dtype), (start, data))


def loss(xp, params, x, y):
    return ((xp.tanh(x @ params["w"]) + params["b"] - y) ** 2).mean()


def stepper(optimizer, gradient):
    def step(carry, _=None):
        params, state = carry
        updates, state = optimizer.update(gradient(params), state, params)
        return (optax.apply_updates(params, updates), state), params

    return step


def toward(target):
    return lambda params: jax.tree.map(lambda p: p - target, params)


def train(optimizer, steps, params=None, state=None, target=None):
    """Each rank pulls toward a target of its own. Those of three ranks have the mean 4."""
    params = jnp.zeros(2) if params is None else params
    step = jax.jit(stepper(optimizer, toward([0, 1, 11][bf.rank()] if target is None else target)))
    carry = params, optimizer.init(params) if state is None else state
    for _ in range(steps):
        carry, _ = step(carry)
    return jax.block_until_ready(carry)


def difference_from_torch(name, dtype, topology=None, steps=30):
    import torch

    import bluefog.torch as bf_torch

    start, data = problem(dtype)
    make_ours, make_theirs = {
        "sgd": (optax.sgd(0.1, 0.9), partial(torch.optim.SGD, lr=0.1, momentum=0.9)),
        "adam": (optax.adam(0.03), partial(type("NoGain", (torch.optim.Adam,), {}), lr=0.03)),
    }[name]
    model = torch.nn.ParameterDict({key: torch.tensor(it) for key, it in start.items()})
    theirs = bf_torch.GossipOptimizer(make_theirs(model.parameters()), model, topology=topology)
    path = []
    for _ in range(steps):
        path.append({key: it.detach().numpy().copy() for key, it in model.items()})
        theirs.zero_grad()
        loss(torch, model, *map(torch.tensor, data)).backward()
        theirs.step()
    with jax.enable_x64(dtype == np.float64):
        ours = bf.gossip(make_ours, topology)
        step = stepper(ours, lambda params: jax.grad(loss, 1)(jnp, params, *data))
        our_path = jax.device_get(jax.lax.scan(step, (start, ours.init(start)), length=steps)[1])
    assert np.abs(path[-1]["b"] - start["b"]).max() > 0.3
    return max(np.abs(our_path[key] - [it[key] for it in path]).max() for key in start)


@on_ranks
def test_the_trajectory_is_torchs():
    assert base_k(3).period > 1
    for name in "sgd", "adam":
        assert difference_from_torch(name, np.float64) < 1e-12


@pytest.mark.thorough
@partial(on_ranks, size=5)
def test_the_trajectory_is_torchs_on_five_ranks():
    for name, topology in ("sgd", ring(5)), ("adam", None):
        assert difference_from_torch(name, np.float64, topology) < 1e-12
    # Here a last bit can round a tracker to another of its 15 levels.
    assert difference_from_torch("adam", np.float32) < 1e-2


@on_ranks
def test_a_saved_state_resumes_exactly_and_eager_steps_match():
    whole, _ = train(bf.gossip(optax.adam(0.1)), 9)
    optimizer = bf.gossip(optax.adam(0.1))
    leaves, structure = jax.tree.flatten(train(optimizer, 4))
    np.savez(file := io.BytesIO(), *leaves)
    file.seek(0)
    saved = structure.unflatten(np.load(file).values())
    assert_array_equal(train(optimizer, 5, *saved)[0], whole)
    # As in a new process, nothing is known of the state.
    bf.join()
    assert_array_equal(train(bf.gossip(optax.adam(0.1)), 5, *saved)[0], whole)
    for _ in range(5):
        saved, _ = stepper(optimizer, toward([0, 1, 11][bf.rank()]))(saved)
    assert_allclose(saved[0], whole, atol=1e-5)
    assert saved[1].position.round == 9


@pytest.mark.thorough
@on_ranks
def test_adam_finds_the_joint_optimum_only_with_the_correction():
    adam = optax.adam(optax.cosine_decay_schedule(0.3, 300))
    assert_allclose(train(bf.gossip(adam), 300)[0], 4, atol=0.01)
    assert train(bf.gossip(adam, drift_correction=False), 300)[0].max() < 2


@pytest.mark.thorough
@on_ranks
def test_one_ranks_state_on_all_ranks_restarts_the_corrections():
    optimizer = bf.gossip(optax.sgd(0.2))
    params, state = train(optimizer, 80, *bf.broadcast(train(optimizer, 10), 0))
    assert_allclose(params, 4, atol=0.01)
    assert_allclose(bf.allreduce(state.correction), 0, atol=1e-5)


@on_ranks
def test_uneven_data():
    optimizer = bf.gossip(optax.sgd(0.2))
    carry = jnp.zeros(2), None
    for counts in (4, 0, 8), (3, 7, 0), (60, 60, 60):
        carry = train(optimizer, counts[bf.rank()], *carry)
        bf.join()
    # In the second epoch, rank 1 goes on from rank 0's round.
    assert carry[1].position.round == 4 + 7 + 60
    assert_allclose(carry[0], 4, atol=0.01)
    assert_allclose(bf.allreduce(carry[1].correction), 0, atol=1e-5)


@on_ranks
def test_ranks_that_differ_are_told_how():
    rank, sgd = bf.rank(), optax.sgd(0.1)

    def first_step(optimizer, params):
        return optimizer.update(params, optimizer.init(params), params)

    apart = {"w": jnp.full(2, float(rank == 2))}
    text = r"ranks 0 and 2 start from different values of params\['w'\]; write params = bf.broad"
    assert isinstance(fails(text, first_step, bf.gossip(sgd), apart), bf.MismatchError)
    assert bf.allreduce(first_step(bf.gossip(sgd, check_start=False), apart)[0])["w"][0] < 0
    text = r"params\['w'\] is float32 of shape \[1\], but on rank 1 params\['w'\] is float32 of"
    fails(text, first_step, bf.gossip(sgd), {"w": jnp.ones(1 + rank)})
    fails("topology has digest", first_step, bf.gossip(sgd, ring(3) if rank else None), apart)
    fails("the topology has 4 nodes", bf.gossip, sgd, ring(4))
    fails("expected an Optax transformation", bf.gossip, optax.sgd)


@on_ranks
def test_uses_that_would_be_wrong_are_refused():
    x, inner = jnp.ones(2), bf.gossip(optax.sgd(0.1))
    state = inner.init(x)
    fails("call optimizer.update", inner.update, x, state)
    fails("gradients shaped like the parameters", inner.update, x, inner.init([x]), [x])
    fails(r"params\[1\] a NoneType", inner.update, [x, x], inner.init([x, x]), [x, None])
    fails(r"optimizer.init for params\[1\]", inner.update, [x, x], inner.init([x, None]), [x, x])
    fails("line search", partial(inner.update, value_fn=jnp.sum), x, state, x)
    fails("jax.vmap", jax.vmap(lambda it: inner.update(it, state, x)), jnp.ones((3, 2)))
    fails("differentiated", jax.grad(lambda it: inner.update(it, state, x)[0].sum()), x)
    for outer, text in [
        (optax.chain(inner, optax.scale(2)), "must come last"),
        (optax.chain(optax.chain(inner), optax.scale(2)), "must come last"),
        (optax.named_chain(("a", inner), ("b", optax.scale(2))), "must come last"),
        (optax.apply_if_finite(inner, 3), "put that inside instead"),
        (optax.contrib.schedule_free(inner, 0.1), "put that inside instead"),
    ]:
        for update in both_ways(outer.update):
            fails(text, update, x, outer.init(x), x)


@on_ranks
def test_updates_that_the_program_scales_are_refused():
    def run(inner, apply):
        optimizer, (params, data) = bf.gossip(inner), problem(np.float32)
        state, update = optimizer.init(params), jax.jit(optimizer.update)
        for _ in range(6):
            updates, state = update(jax.tree.map(lambda p: p - data[1][0], params), state, params)
            params = jax.tree.map(apply, params, jax.device_get(updates))

    fails("updates by -0.001,", run, optax.scale_by_adam(), lambda p, u: p - 1e-3 * u)
    with suppress(jax.errors.JaxRuntimeError):
        bf.stats()
    bf.barrier()
    # A projection and a decay.
    run(optax.sgd(0.1), lambda p, u: 0.9 * np.clip(p + u, -0.3, 0.3))


@pytest.mark.thorough
@on_ranks
def test_wrappers_that_keep_the_updates():
    def make(learning_rate):
        return bf.gossip(optax.sgd(learning_rate))

    expected, _ = train(make(0.1), 5)
    for optimizer in (
        optax.chain(optax.clip(100), make(0.1)),
        optax.named_chain(("a", optax.clip(100)), ("b", make(0.1))),
        optax.inject_hyperparams(make)(0.1),
        bf.gossip(optax.MultiSteps(optax.sgd(0.1), 1)),
    ):
        assert_allclose(train(optimizer, 5)[0], expected, atol=1e-5)
    parts = optax.partition({"shared": make(0.1), "own": optax.sgd(1.0)}, ["shared", "own"])
    (shared, own), _ = train(parts, 5, [jnp.zeros(2), jnp.full(1 + bf.rank(), 7.0)])
    assert_allclose(shared, expected, atol=1e-5)
    assert_array_equal(own, [0, 1, 11][bf.rank()])


@on_ranks
def test_accumulation_sends_once_for_each_step():
    def run(optimizer, steps):
        before = bf.bytes_sent()
        params, _ = train(optimizer, steps, jnp.zeros(10_000))
        return params, bf.bytes_sent() - before

    plain, sent = run(bf.gossip(optax.adam(0.1)), 4)
    accumulated, sent_then = run(optax.MultiSteps(bf.gossip(optax.adam(0.1)), 3), 12)
    assert_allclose(accumulated, plain, atol=1e-5)
    assert sent_then == pytest.approx(sent, rel=0.02)


@pytest.mark.thorough
@on_ranks
def test_kinds_of_parameters_with_donated_buffers():
    start = {
        "half": jnp.zeros(3, jnp.bfloat16),
        "complex": jnp.zeros((), jnp.complex64),
        "empty": jnp.zeros((0, 2)),
        "mask": jnp.array([0, -np.inf]),
        "count": jnp.array(bf.rank()),
    }
    optimizer, target = bf.gossip(optax.sgd(0.2)), [0, 1, 11][bf.rank()]

    def gradient(params):
        pulls = toward(target)(params) | {"complex": params["complex"] - 1j * target}
        return pulls | {"mask": jnp.zeros(2), "count": jnp.array(0)}

    step = jax.jit(lambda carry: stepper(optimizer, gradient)(carry)[0], donate_argnums=0)
    dtypes, carry = jax.tree.map(lambda it: it.dtype, start), (start, optimizer.init(start))
    for _ in range(80):
        carry = step(carry)
    params, state = carry
    assert jax.tree.map(lambda it: it.dtype, params) == dtypes
    assert state.tracker["half"].dtype == jnp.float32
    assert_allclose(np.asarray(params["half"], float), 4, atol=0.1)
    assert_allclose(params["complex"], 4j, atol=0.01)
    assert (params["mask"].tolist(), params["count"]) == ([0, -np.inf], bf.rank())


@on_ranks
def test_parameters_without_a_gradient_stay_out():
    """As in Equinox, where a model also holds functions and constants."""
    optimizer, x = bf.gossip(optax.sgd(0.1)), jnp.ones(2)
    model = {"a": x, "b": {"w": x}, "own": x * bf.rank(), "rate": 0.5, "activation": jnp.tanh}
    state = optimizer.init(model | {"rate": None, "activation": None})
    none = dict.fromkeys(model)
    with jax.numpy_dtype_promotion("strict"):
        updates, state = optimizer.update(none | {"a": x * bf.rank()}, state, model)
    assert updates | {"a": None} == none
    assert_allclose(bf.allreduce(updates["a"]), -0.1, atol=1e-6)
    other = none | {"b": {"w": x}}
    fails(r"params\['a'\] has a gradient in only some steps", optimizer.update, other, state, model)
    bf.join()
    assert_allclose(optimizer.update(other, state, model)[0]["b"]["w"], -0.1, atol=1e-6)


@pytest.mark.thorough
@on_ranks
def test_sharded_parameters():
    optimizer = bf.gossip(optax.adam(0.1))
    expected, _ = train(optimizer, 4)
    for kind in jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit:
        mesh = jax.make_mesh((2,), ("a",), (kind,))
        start = jax.device_put(jnp.zeros(2), jax.NamedSharding(mesh, jax.P("a")))
        carry = train(optimizer, 3, start)
        (params, _), _ = stepper(optimizer, toward([0, 1, 11][bf.rank()]))(carry)
        assert_allclose(params, expected, atol=1e-5)


@on_ranks
def test_a_nan_stops_on_its_rank_or_is_skipped():
    rank = bf.rank()
    optimizer = bf.gossip(optax.apply_if_finite(optax.sgd(0.2), 3))
    params, state = train(optimizer, 1, target=np.nan if rank == 1 else 1)
    assert state.inner_state.total_notfinite == (rank == 1)
    assert_allclose(train(optimizer, 60, params, state)[0], 4, atol=0.01)

    optimizer, params = bf.gossip(optax.sgd(0.2)), {"w": jnp.zeros(2)}
    update = partial(optimizer.update, state=optimizer.init(params), params=params)
    if rank == 1:
        error = fails(r"rank 1: its own step .* in params\['w'\]", update, toward(np.nan)(params))
        assert isinstance(error, FloatingPointError)
    else:
        assert np.isfinite(update(params)[0]["w"]).all()
    bf.join()


@pytest.mark.thorough
@on_ranks
def test_a_group_and_a_branch():
    group = bf.new_group([1, 2] if bf.rank() else [0])
    inner = bf.gossip(optax.sgd(0.2), group=group)

    def update(grads, state, params):
        return jax.lax.cond(state.position.round < 60, inner.update, skip, grads, state, params)

    def skip(grads, state, params):
        return 0 * grads, state

    params, state = train(optax.GradientTransformation(inner.init, update), 70)
    assert_allclose(params, 6 if bf.rank() else 0, atol=0.01)
    assert state.position.round == 60


@pytest.mark.thorough
@on_ranks
def test_a_step_that_one_rank_drops_is_mended_or_refused():
    for topology in ring(3), None:
        optimizer = bf.gossip(optax.sgd(0.2), topology)
        kept = train(optimizer, 3)
        carry = train(optimizer, 1, *kept)
        carry = kept if bf.rank() == 1 else carry
        if topology:
            assert_allclose(train(optimizer, 80, *carry)[0], 4, atol=0.01)
        elif bf.rank() == 1:
            fails("different rounds", stepper(optimizer, toward(0)), carry)
        else:
            with suppress(bf.MismatchError):
                stepper(optimizer, toward(0))(carry)
        bf.join()


@pytest.mark.thorough
@on_ranks
def test_the_example():
    with redirect_stdout(io.StringIO()) as printed:
        runpy.run_path(EXAMPLE)
    assert float(bf.broadcast_object(printed.getvalue()).split()[1]) > 0.93


@pytest.mark.thorough
def test_the_survivors_find_their_own_optimum(tmp_path):
    code = """
        import jax, optax, bluefog.jax as bf
        bf.init()
        optimizer, x = bf.gossip(optax.sgd(0.2)), jax.numpy.zeros(())

        @jax.jit
        def step(x, state):
            updates, state = optimizer.update(x - [0, 1, 11][rank], state, x)
            return x + updates, state

        state = optimizer.init(x)
        for count in range(150):
            if (rank, count) == (0, 20):
                os.kill(os.getpid(), signal.SIGKILL)
            x, state = step(x, state)
        print(f"{x:.2f}")
    """
    status, output, errors = rank_programs.run(tmp_path, 3, code, flags="--min-np 2")
    assert (status, output) == (0, ["6.00", "6.00"]), errors
