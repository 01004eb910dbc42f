"""What a schedule tells of itself, what is left of it after a loss, and `simulate`."""

import functools
import itertools
import pickle
import re
import signal
import subprocess
import sys
import threading

import networkx as nx
import numpy as np
import pytest
import torch

from bluefog import topology
from bluefog.topology import Schedule, base_k, ring, simulate

RANDOM = [topology.random_matching, topology.od_equi_dyn, topology.ou_equi_dyn]


def push_sum(n):
    """Only the columns sum to 1."""
    edges = np.eye(n) + np.roll(np.eye(n), 1, axis=0)
    edges[::2, 0] = 1
    return Schedule.from_matrix(edges / edges.sum(axis=0))


FAMILIES = {
    **{family.__name__: family for family in RANDOM},
    "base_2": base_k,
    "base_4": functools.partial(base_k, k=3),
    "complete": topology.complete,
    "d_equi_static": topology.d_equi_static,
    "u_equi_static": topology.u_equi_static,
    "symmetric_exponential": topology.symmetric_exponential,
    "hyper_cuboid": topology.hyper_cuboid,
    "falling_radices": lambda n: topology.hyper_cuboid([n, 2]),
    "hypercube": lambda n: topology.hypercube(1 << n.bit_length() - 1),
    "one_peer_hypercube": lambda n: topology.one_peer_hypercube(1 << n.bit_length() - 1),
    "torus": lambda n: topology.torus(n, min(n, 2)),
    "best_star": lambda n: Schedule.from_graph(nx.star_graph(n - 1), weights="best_constant"),
    "push_sum": push_sum,
}


@pytest.fixture(params=[1, 2, 3, 8, 13, 20])
def size(request):
    return request.param


@pytest.fixture(params=FAMILIES)
def schedule(request, size):
    return FAMILIES[request.param](size)


def matrices(schedule, count=None):
    return np.array([schedule.matrix(t) for t in range(count or schedule.period or 60)])


def without(schedule, lost):
    return Schedule(schedule.native.without(lost))


def check_properties(schedule):
    rounds = matrices(schedule)
    links = (rounds != 0) & ~np.eye(schedule.size, dtype=bool)
    rows, columns = (np.allclose(rounds.sum(axis=axis), 1) for axis in (2, 1))
    assert schedule.degree == max(links.sum(axis=1).max(), links.sum(axis=2).max())
    assert schedule.is_static == (rounds == rounds[0]).all()
    assert schedule.is_symmetric == np.allclose(rounds, rounds.transpose(0, 2, 1))
    assert (schedule.is_row_stochastic, schedule.is_column_stochastic) == (rows, columns)
    assert schedule.is_doubly_stochastic == (rows and columns and rounds.min() > -1e-12)
    assert schedule.is_connected == nx.is_strongly_connected(nx.DiGraph(links.any(axis=0)))


def test_the_properties_are_those_of_the_matrices(schedule):
    check_properties(schedule)
    assert schedule.is_connected
    assert schedule.is_column_stochastic


@pytest.mark.parametrize(
    "W",
    [
        np.eye(3),
        [[0.5]],
        [[1, 0], [0.5, 0.5]],
        [[1, 0.5], [0, 0.5]],
        [[-1, 2], [2, -1]],
        [[0.5, 0.5], [0.5, 0.5001]],
        [np.full((2, 2), 0.5)] * 2,
        [[[1, 0], [0.5, 0.5]], [[0.5, 0.5], [0, 1]]],
        [np.roll(np.eye(6), 2, axis=0), np.roll(np.eye(6), 3, axis=0)],
        np.roll(np.eye(6), 2, axis=0),
        torch.full((3, 3), 1 / 3),
    ],
)
def test_the_properties_of_odd_matrices(W):
    check_properties(Schedule.from_matrix(W))


def test_an_edge_of_no_weight_connects_nothing():
    for n in (2, 3):
        graph = nx.path_graph(n)
        nx.set_edge_attributes(graph, 0, "weight")
        assert not Schedule.from_graph(graph).is_connected


def test_the_symmetric_exponential_graph_suits_any_size():
    for n, base in itertools.product(range(1, 300), [2, 4, 7]):
        schedule = topology.symmetric_exponential(n, base)
        kinds = ("static", "symmetric", "doubly_stochastic", "connected")
        assert all(getattr(schedule, f"is_{kind}") for kind in kinds)


@pytest.mark.parametrize("family", RANDOM)
def test_a_random_schedule_needs_nothing_the_size_of_the_job(family):
    huge = family(2**31 - 1)
    assert (huge.period, huge.degree, huge.is_connected) == (None, 1, True)
    for t in range(20):
        for peer, weight in huge.native.weights(12345, t)[2]:
            assert huge.weights(peer, t)["src_weights"] == {12345: weight}


def test_a_rank_sees_its_row_and_column(schedule):
    for t, matrix in enumerate(matrices(schedule, 5)):
        for rank, row in enumerate(matrix):
            sources, destinations = (
                [(j, weight) for j, weight in enumerate(line) if weight and j != rank]
                for line in (row, matrix[:, rank])
            )
            assert schedule.native.weights(rank, t) == (row[rank], sources, destinations)


def test_digests_agree_exactly_when_schedules_do():
    schedules = [family(n) for family in FAMILIES.values() for n in (1, 2, 4, 6)]
    schedules += [family(6, seed=1) for family in RANDOM]
    schedules += [without(family(6), [rank]) for family in [base_k, *RANDOM] for rank in (0, 1)]
    schedules += [Schedule.from_matrix(matrices(base_k(4))[::step]) for step in (1, -1, 2)]
    schedules += [Schedule.from_graph(nx.DiGraph([(0, 1, {"weight": w})])) for w in (0.0, -0.0)]
    twins = pickle.loads(pickle.dumps(schedules))
    assert twins == schedules
    for one, other in itertools.product(schedules, twins):
        assert (one.digest() == other.digest()) == (one == other)


def test_another_process_has_the_same_digest():
    program = (
        "import networkx as nx; from bluefog.topology import Schedule;"
        "graph = nx.Graph({('a', 'b'), ('b', 'c'), ('c', 'd'), ('b', 'e')});"
        "print(Schedule.from_graph(graph, weights='best_constant').digest())"
    )
    tree = Schedule.from_graph(nx.Graph([(0, 1), (1, 2), (2, 3), (1, 4)]), weights="best_constant")
    printed = subprocess.check_output([sys.executable, "-c", program], text=True, timeout=60)
    assert printed.strip() == tree.digest()


@pytest.mark.parametrize(
    ("schedule", "text"),
    [
        (base_k(9, np.int64(2)), "base_k(k=2): size 9, period 2"),
        (topology.ou_equi_dyn(9, 5), "ou_equi_dyn(seed=5): size 9, no period"),
        (topology.d_equi_static(9, 3), "d_equi_static(shifts=3, seed=0): size 9, period 1"),
        (topology.hyper_cuboid((3, 2)), "hyper_cuboid([3, 2]): size 6, period 2"),
        (topology.torus(3, 4), "torus(rows=3, columns=4): size 12, period 1"),
        (
            Schedule.from_matrix([[1]], "metropolis"),
            "from_matrix(weights='metropolis'): size 1, period 1",
        ),
    ],
)
def test_the_repr_names_the_settings(schedule, text):
    assert repr(schedule) == f"<Schedule {text}>"


def test_survivors_reach_their_mean(schedule):
    lost = [rank for rank in (7, 0, 4, 5) if rank < schedule.size]
    living = [rank for rank in range(schedule.size) if rank not in lost]
    left = without(schedule, lost)
    check_properties(left)
    for kind in ("static", "symmetric", "row_stochastic", "column_stochastic"):
        assert getattr(left, f"is_{kind}") >= getattr(schedule, f"is_{kind}")
    rounds = matrices(left)
    assert (rounds[:, lost] == np.eye(schedule.size)[lost]).all()
    assert (rounds[:, living][:, :, lost] == 0).all()
    if living:
        among = Schedule.from_matrix(rounds[:, living][:, :, living])
        assert among.is_connected
        assert not schedule.is_row_stochastic or simulate(among, living, 3000)[-1] < 1e-9


@pytest.mark.parametrize("family", [base_k, functools.partial(base_k, k=3), *RANDOM])
def test_a_family_for_any_size_is_rebuilt_on_the_survivors(family):
    for n in (7, 8, 12, 23):
        living = [0, 3, *range(5, n)]
        left = without(family(n), [4, 1, 2, 1])
        among = matrices(left, 12)[:, living][:, :, living]
        np.testing.assert_array_equal(among, matrices(family(n - 3), 12))


@pytest.mark.parametrize("family", [base_k, *RANDOM])
def test_losses_add_up(family):
    assert without(without(family(12), [4]), [1, 2]) == without(family(12), [1, 2, 4])


def test_equal_schedules_stay_equal_after_a_loss():
    twins = [topology.one_peer_hypercube(8), Schedule.from_matrix(matrices(base_k(8)))]
    assert [without(twin, [3]) for twin in twins] == [without(base_k(8), [3])] * 2


def test_simulate_follows_the_matrices(schedule):
    x = np.random.default_rng(0).normal(5, size=(3, schedule.size)).T
    states = itertools.accumulate(matrices(schedule, 7), lambda x, W: W @ x, initial=x.copy())
    expected = [np.linalg.norm(state - x.mean(axis=0)) / schedule.size**0.5 for state in states]
    np.testing.assert_allclose(simulate(schedule, x, 7), expected, atol=1e-12)
    assert simulate(schedule, torch.tensor(x), 0).tolist() == pytest.approx(expected[:1])


@pytest.mark.thorough
def test_simulate_on_100_000_ranks():
    x = np.random.default_rng(0).normal(size=100_000)
    schedule = base_k(len(x))
    curve = simulate(schedule, x, schedule.period)
    assert curve[-1] < 1e-15 < 1e-6 < curve[-2]
    for family in RANDOM:
        curve = simulate(family(len(x)), x, 10)
        assert (curve[-1] / curve[0]) ** 0.1 == pytest.approx(0.75, abs=0.06)


@pytest.mark.parametrize("schedule", [ring(16), topology.torus(3, 7), topology.hypercube(8)])
def test_rounds_to_consensus_are_the_least_that_suffice(schedule):
    rounds = schedule.rounds_to_consensus(tolerance=1e-3)
    powers = (np.linalg.matrix_power(schedule.matrix(), t) for t in (rounds - 1, rounds))
    before, after = (np.linalg.norm(power - 1 / schedule.size, 2) for power in powers)
    assert after <= 1e-3 < before


def test_rounds_to_consensus_at_the_edges():
    assert topology.hypercube(8).rounds_to_consensus(2**-10) == 10
    assert topology.random_matching(10_001).rounds_to_consensus(2**-10) == 20
    assert topology.one_peer_exponential(6).rounds_to_consensus(0.1) == 6
    assert topology.complete(5).rounds_to_consensus() == 1
    assert base_k(1).rounds_to_consensus() == 0
    swap, biased = [[0, 1], [1, 0]], [[0.6, 0.4], [0.5, 0.5]]
    for W in (np.eye(3), swap, biased):
        assert Schedule.from_matrix(W).rounds_to_consensus() is None


@pytest.mark.parametrize(
    "call",
    [
        lambda: simulate(ring(100_000), np.arange(100_000), 10**7),
        lambda: topology.exponential(2**31 - 1).spectral_gap(),
    ],
)
def test_another_thread_can_run_and_press_ctrl_c(call):
    timer = threading.Timer(0.2, signal.raise_signal, [signal.SIGINT])
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    timer.start()
    try:
        with pytest.raises(KeyboardInterrupt):
            call()
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, previous)


def test_nodes_become_ranks_in_sorted_order_or_else_in_their_own():
    path = Schedule.from_graph(nx.path_graph([2, 0, 1]))
    assert Schedule.from_graph(nx.path_graph("cab")) == path
    assert Schedule.from_graph(nx.path_graph([30, 10, 20])) == path
    assert Schedule.from_graph(nx.Graph([("hub", 1), ("hub", (0, 0))])) == path


def test_parallel_edges_count_once_and_their_weights_add_up():
    graph = nx.MultiGraph([(0, 1, {"weight": 0.25}), (1, 0, {"weight": 0.5})])
    assert Schedule.from_graph(graph).matrix().tolist() == [[0, 0.75], [0.75, 0]]
    assert Schedule.from_graph(graph, weights="max_degree") == topology.complete(2)


@pytest.mark.parametrize(
    "convert",
    [
        list,
        np.array,
        np.asfortranarray,
        torch.tensor,
        functools.partial(torch.tensor, dtype=torch.bfloat16, requires_grad=True),
        lambda rows: [torch.tensor(row, requires_grad=True) for row in rows],
    ],
)
def test_from_matrix_reads_any_array(convert):
    rounds = [[[1.0, 0.0], [0.25, 0.75]], [[0.5, 0.5], [0.0, 1.0]]]
    assert matrices(Schedule.from_matrix(convert(rounds[0]))).tolist() == rounds[:1]
    assert matrices(Schedule.from_matrix(convert(rounds))).tolist() == rounds


from_graph, from_matrix, PAIR = Schedule.from_graph, Schedule.from_matrix, nx.path_graph(2)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: base_k(0), ValueError, "size must be between 1 and 2147483647, got 0"),
        (lambda: base_k(8, 0), ValueError, "k must be at least 1, got 0"),
        (lambda: base_k(8, 1.5), TypeError, "k must be an integer, got 1.5"),
        (lambda: base_k(10**7), MemoryError, "10000000 ranks"),
        (lambda: topology.hypercube(6), ValueError, "power of two, got 6; base_k"),
        (lambda: topology.one_peer_hypercube(6), ValueError, "power of two, got 6"),
        (lambda: topology.hyper_cuboid([2, 0]), ValueError, "got [2, 0]"),
        (lambda: topology.hyper_cuboid([2.5]), TypeError, "each radix must be an integer, got 2.5"),
        (lambda: topology.hyper_cuboid(2**31 - 1), MemoryError, "2147483647 ranks"),
        (lambda: topology.torus(2**40, 2**40), ValueError, "multiply to at most 2147483647"),
        (lambda: topology.torus(-1, 3), ValueError, "rows must not be negative, got -1"),
        (lambda: topology.d_equi_static(8, 0), ValueError, "shifts must be at least 1, got 0"),
        (lambda: topology.random_matching(8, None), TypeError, "seed must be an integer, got None"),
        (lambda: topology.random_matching(8).weights(8), ValueError, "rank 8 is out of range"),
        (lambda: without(base_k(5), [5]), ValueError, "rank 5 is out of range"),
        (lambda: ring(4).rounds_to_consensus(0), ValueError, "above 0 and below 1, got 0"),
        (lambda: ring(4).rounds_to_consensus("a"), TypeError, "tolerance must be a float, got 'a'"),
        (lambda: from_graph(PAIR, weights="best"), ValueError, "'best_constant', got 'best'"),
        (lambda: from_graph(PAIR, "metropolis"), TypeError, "write weights='metropolis'"),
        (lambda: from_graph(PAIR, True, weights="metropolis"), TypeError, "not both"),
        (lambda: from_matrix([[1, 0], [1, 1]], "metropolis"), ValueError, "0 sends to rank 1 and"),
        (lambda: from_matrix(np.eye(3), "best_constant"), ValueError, "this one has 3 parts"),
        (lambda: from_matrix(np.ones((2, 3))), ValueError, "square matrix, got shape (2, 3)"),
        (lambda: from_matrix([]), ValueError, "square matrix, got shape (0,)"),
        (lambda: from_matrix([[1, 0], [1]]), ValueError, "the rows of W must be equally long"),
        (lambda: from_matrix([np.eye(2), np.eye(3)]), ValueError, "round 1 has 3 ranks"),
        (lambda: from_matrix([[1, np.nan], [0, 1]]), ValueError, "W[0, 1] must be finite, got nan"),
        (lambda: from_matrix([[1j]]), TypeError, "complex128"),
        (lambda: from_matrix(PAIR), TypeError, "Schedule.from_graph"),
        (lambda: simulate(PAIR, [0, 1], 1), TypeError, "must be a Schedule, got Graph"),
        (lambda: simulate(ring(3), [0, 1], 1), ValueError, "each of the 3 ranks, but it has 2"),
        (lambda: simulate(ring(2), 1.0, 1), ValueError, "2-D array, got shape ()"),
        (lambda: simulate(ring(2), [[], []], 1), ValueError, "columns of x must be at least 1"),
        (lambda: simulate(ring(2), [0, np.inf], 1), ValueError, "x[1] must be finite, got inf"),
        (lambda: simulate(ring(2), [0, 1], -1), ValueError, "rounds must not be negative, got -1"),
        (lambda: simulate(ring(2), [0, 1], 2**62), MemoryError, f"{2**62} rounds"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=re.escape(message)):
        call()
