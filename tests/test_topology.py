"""`bluefog.topology` and Bluefog's graph functions, as a user calls them."""

import copy
import doctest
import importlib
import itertools
import pickle
import re
import subprocess
import sys

import networkx as nx
import numpy as np
import pytest

from bluefog.common import topology_util as tu
from bluefog.topology import (
    Schedule,
    base_k,
    exponential,
    one_peer_exponential,
    random_matching,
    ring,
)


def lopsided(n):
    """Random directed weights, so that a transposed matrix or a mixed-up end shows."""
    rng = np.random.default_rng(n)
    matrix = rng.random((n, n)) * (rng.random((n, n)) < 0.5) + np.eye(n)
    return Schedule.from_graph(nx.DiGraph(matrix / matrix.sum(axis=0)))


def mesh(n):
    return Schedule.from_graph(tu.MeshGrid2DGraph(n))


def with_weight(weight):
    return nx.DiGraph([(0, 1, {"weight": weight})])


@pytest.fixture(params=[1, 2, 6, 8, 13])
def size(request):
    return request.param


@pytest.fixture(params=[ring, exponential, one_peer_exponential, base_k, mesh, lopsided])
def schedule(request, size):
    return request.param(size)


def test_weights_are_the_matrix_seen_from_one_rank(schedule):
    for t, rank in itertools.product(range(schedule.period + 1), range(schedule.size)):
        matrix = schedule.matrix(t)
        others = [other for other in range(schedule.size) if other != rank]
        assert schedule.weights(rank, t) == {
            "self_weight": matrix[rank, rank],
            "src_weights": {j: matrix[rank, j] for j in others if matrix[rank, j]},
            "dst_weights": [j for j in others if matrix[j, rank]],
        }


def test_the_gap_is_that_of_one_periods_product(schedule):
    product = np.eye(schedule.size)
    for t in range(schedule.period):
        product = schedule.matrix(t) @ product
    expected = 1 - np.linalg.norm(product - 1 / schedule.size, 2)
    assert schedule.spectral_gap() == pytest.approx(expected, abs=1e-12)


def test_a_round_survives_the_trip_through_networkx(schedule):
    t = schedule.period - 1
    graph = schedule.to_graph(t)
    np.testing.assert_array_equal(nx.to_numpy_array(graph), schedule.matrix(t).T)
    np.testing.assert_array_equal(Schedule.from_graph(graph).matrix(), schedule.matrix(t))


def test_copies_are_equal(schedule):
    for twin in (pickle.loads(pickle.dumps(schedule)), copy.deepcopy(schedule)):
        assert (twin, hash(twin), repr(twin)) == (schedule, hash(schedule), repr(schedule))


def test_equality_follows_the_weights_not_the_origin(size):
    assert exponential(size) == Schedule.from_graph(tu.ExponentialGraph(size))
    assert ring(size) == Schedule.from_graph(tu.RingGraph(size))
    assert ring(size) == Schedule.from_graph(nx.cycle_graph(size))
    assert ring(size) != ring(size + 1)
    assert ring(size) != "ring"
    assert (mesh(size) == lopsided(size)) == (size == 1)


def test_large_schedules_stay_small():
    huge = exponential(2_000_000_000)
    assert huge.weights(0)["dst_weights"] == [2**power for power in range(31)]
    assert len(pickle.dumps(huge)) < 2000


@pytest.mark.thorough
def test_a_large_ring_keeps_its_closed_form_through_networkx():
    graph = tu.RingGraph(100_000)
    assert graph.number_of_edges() == 300_000
    expected = 4 / 3 * np.sin(np.pi / 100_000) ** 2
    assert Schedule.from_graph(graph).spectral_gap() == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(
    ("graph", "weighted", "expected"),
    [
        (with_weight(3), None, [[0, 0], [3, 0]]),
        (with_weight(np.float32(0.25)), 1, [[0, 0], [0.25, 0]]),
        (with_weight(float("nan")), False, [[1, 0], [0.5, 0.5]]),
        (nx.DiGraph([(1, 0), (1, 1, {"weight": 0.25})]), True, [[0, 1], [0, 0.25]]),
        (nx.DiGraph([(1, 0), (1, 1, {"weight": 0.25})]), None, [[0.5, 0.5], [0, 1]]),
        (nx.Graph([(1, 0, {"weight": 2}), (1, 1, {"weight": 3})]), None, [[0, 2], [2, 3]]),
        (nx.empty_graph(2), None, [[1, 0], [0, 1]]),
    ],
)
def test_from_graph_reads_weights(graph, weighted, expected):
    assert Schedule.from_graph(graph, weighted).matrix().tolist() == expected


def test_insertion_order_never_matters():
    graph = lopsided(9).to_graph()
    backwards = nx.DiGraph(list(graph.edges(data=True))[::-1])
    assert list(backwards) != list(graph)
    assert Schedule.from_graph(backwards) == Schedule.from_graph(graph)
    assert tu.IsTopologyEquivalent(backwards, graph)
    assert tu.GetRecvWeights(backwards, 2) == tu.GetRecvWeights(graph, 2)


def test_numpy_integers_count_as_integers():
    two, six = np.uint8(2), np.int64(6)
    assert one_peer_exponential(six).weights(two, two) == one_peer_exponential(6).weights(2, 2)
    assert Schedule.from_graph(nx.cycle_graph(np.arange(6))) == ring(6)
    assert tu.IsTopologyEquivalent(tu.MeshGrid2DGraph(six, np.array([2, 3])), tu.MeshGrid2DGraph(6))
    assert next(tu.GetInnerOuterRingDynamicSendRecvRanks(six, six // two, two)) == ([1], [1])


@pytest.mark.parametrize(
    ("graph", "sent_by_rank_zero", "regular"),
    [
        (tu.ExponentialTwoGraph(6), np.array([1, 1, 1, 0, 1, 0]) / 4, True),
        (tu.ExponentialGraph(6, base=3), np.array([1, 1, 0, 1, 0, 0]) / 3, True),
        (tu.SymmetricExponentialGraph(9), np.array([1, 1, 0, 0, 1, 1, 0, 0, 1]) / 5, True),
        (tu.RingGraph(4), [1 / 3, 1 / 3, 0, 1 / 3], True),
        (tu.RingGraph(4, connect_style=1), [0.5, 0, 0, 0.5], True),
        (tu.RingGraph(4, connect_style=2), [0.5, 0.5, 0, 0], True),
        (tu.MeshGrid2DGraph(6, shape=(3, 2)), [5 / 12, 1 / 3, 1 / 4, 0, 0, 0], False),
        (tu.StarGraph(4, center_rank=2), [0.75, 0, 0.25, 0], False),
        (tu.FullyConnectedGraph(4), [0.25] * 4, True),
    ],
)
def test_classic_graphs(graph, sent_by_rank_zero, regular):
    np.testing.assert_allclose(nx.to_numpy_array(graph)[0], sent_by_rank_zero)
    assert tu.IsRegularGraph(graph) is regular


def test_send_and_receive_weights_take_opposite_ends():
    assert tu.GetSendWeights(with_weight(3), 0) == (0, {1: 3})
    assert tu.GetRecvWeights(with_weight(3), 0) == (0, {})
    assert tu.GetRecvWeights(with_weight(3), 1) == (0, {0: 3})


def test_equivalence_compares_weight_matrices():
    assert tu.IsTopologyEquivalent(tu.RingGraph(3), tu.FullyConnectedGraph(3))
    assert tu.IsTopologyEquivalent(with_weight(0), nx.empty_graph(2))
    assert not tu.IsTopologyEquivalent(nx.empty_graph(2), nx.empty_graph(3))
    assert not tu.IsTopologyEquivalent(with_weight(1), with_weight(2))
    assert not tu.IsTopologyEquivalent(None, None)


@pytest.mark.parametrize(
    ("pattern", "arguments", "expected"),
    [
        (tu.GetDynamicSendRecvRanks, (tu.StarGraph(3), 0), [([1], [1, 2]), ([2], [1, 2])]),
        (tu.GetDynamicOnePeerSendRecvRanks, (tu.StarGraph(3), 2), [([0], []), ([0], [0])]),
        (tu.GetDynamicOnePeerSendRecvRanks, (tu.RingGraph(1), 0), [([], []), ([], [])]),
        (tu.GetExp2DynamicSendRecvMachineRanks, (10, 2, 3, 1), [([2], [0]), ([3], [4])]),
        (tu.GetInnerOuterRingDynamicSendRecvRanks, (12, 4, 0), [([4], [8]), ([2], [3])]),
        (tu.GetInnerOuterExpo2DynamicSendRecvRanks, (12, 4, 0), [([4], [8]), ([3], [2])]),
    ],
)
def test_dynamic_patterns(pattern, arguments, expected):
    assert list(itertools.islice(pattern(*arguments), 2)) == expected


@pytest.mark.parametrize(
    ("function", "arguments", "error", "message"),
    [
        (ring, [0], ValueError, "size must be between 1 and 2147483647, got 0"),
        (exponential, [-3], ValueError, "size must not be negative, got -3"),
        (one_peer_exponential, [2**64 - 1], ValueError, "size must be between"),
        (ring, [10**30], ValueError, "size is too large"),
        (ring, [4.0], TypeError, "size must be an integer, got 4.0"),
        (ring(4).weights, [4], ValueError, "rank 4 is out of range for 4 ranks"),
        (ring(4).weights, [np.int32(-1)], ValueError, "rank must not be negative, got -1"),
        (ring(4).matrix, [-1], ValueError, "t must not be negative, got -1"),
        (ring(10**6).matrix, [], MemoryError, "dense 1000000 x 1000000 matrix"),
        (ring(10**9).to_graph, [], MemoryError, "3000000000 edges"),
        (Schedule, [nx.path_graph(2)], TypeError, "use Schedule.from_graph"),
        (Schedule.from_graph, [np.eye(2)], TypeError, "got ndarray"),
        (tu.IsRegularGraph, [nx.MultiDiGraph([(0, 1)])], TypeError, "got MultiDiGraph"),
        (Schedule.from_graph, [nx.DiGraph()], TypeError, "no nodes"),
        (tu.IsRegularGraph, [nx.Graph([(1, 2)])], TypeError, "0..1, but one is 2"),
        (tu.IsRegularGraph, [nx.Graph([(0, 1.0)])], TypeError, "but one is 1.0"),
        (Schedule.from_graph, [with_weight(np.nan)], ValueError, "(0, 1) must be finite, got NaN"),
        (Schedule.from_graph, [with_weight("1")], TypeError, "(0, 1) must be a float, got '1'"),
        (tu.ExponentialGraph, [8, 1], ValueError, "base must be at least 2, got 1"),
        (tu.SymmetricExponentialGraph, [0], ValueError, "got 0"),
        (tu.RingGraph, [4, 3], ValueError, "connect_style must be 0"),
        (tu.StarGraph, [4, 7], ValueError, "rank 7 is out of range"),
        (tu.MeshGrid2DGraph, [6, (2, 2)], ValueError, "(2, 2) does not multiply to size 6"),
        (tu.MeshGrid2DGraph, [6, (-2, -3)], ValueError, "shape[0] must not be negative"),
        (tu.MeshGrid2DGraph, [6, (1, 2, 3)], TypeError, "shape must be a pair"),
        (tu.FullyConnectedGraph, [10**6], MemoryError, "1000000000000 edges"),
        (tu.IsRegularGraph, [None], TypeError, "got NoneType"),
        (tu.GetSendWeights, [tu.RingGraph(4), 4], ValueError, "rank 4 is out of range"),
        (tu.GetDynamicSendRecvRanks, [tu.RingGraph(4), 4], ValueError, "rank 4 is out of range"),
        (tu.GetExp2DynamicSendRecvMachineRanks, [8, 0, 0, 0], ValueError, "at least 1, got 0"),
        (tu.GetExp2DynamicSendRecvMachineRanks, [8, 4, 5, 0], ValueError, "local_rank is 0"),
        (tu.GetInnerOuterRingDynamicSendRecvRanks, [8, 2, 0], ValueError, "at least 3, got 2"),
        (tu.GetInnerOuterExpo2DynamicSendRecvRanks, [8, 3, 0], ValueError, "not a multiple"),
    ],
)
def test_bad_arguments_are_named_at_the_call(function, arguments, error, message):
    with pytest.raises(error, match=re.escape(message)):
        function(*arguments)


@pytest.fixture
def pyplot():
    from matplotlib import pyplot

    pyplot.switch_backend("agg")
    yield pyplot
    pyplot.close("all")


def test_a_plot_has_a_panel_a_round_and_an_arrow_a_pair(pyplot):
    figure = one_peer_exponential(8).plot()
    figure.canvas.draw()
    assert [len(axes.patches) for axes in figure.axes] == [8, 8, 4]


def test_a_large_plot_shows_the_pattern_of_the_matrix(pyplot):
    schedule = exponential(100)
    (axes,) = schedule.plot().axes
    dots = {(row, column) for column, row in axes.lines[0].get_xydata()}
    assert dots == set(map(tuple, np.argwhere(schedule.matrix())))


def test_a_plot_shows_the_start_of_a_long_or_random_schedule(pyplot):
    assert [len(axes.patches) for axes in random_matching(7).plot().axes] == [3] * 4
    assert len(base_k(127).plot().axes) == 12
    assert len(base_k(127).plot(rounds=13).axes) == 13
    with pytest.raises(ValueError, match="rounds must be at least 1, got 0"):
        ring(4).plot(0)


@pytest.mark.parametrize("schedule", [ring(1), base_k(5), random_matching(100)])
def test_a_notebook_gets_a_picture_that_pyplot_never_shows(pyplot, schedule):
    assert schedule._repr_png_().startswith(b"\x89PNG")
    assert pyplot.get_fignums() == []


def test_a_notebook_gets_only_text_for_a_huge_schedule():
    assert ring(10**9)._repr_png_() is None


def test_plotting_without_matplotlib_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.delitem(sys.modules, "bluefog.topology._plot", raising=False)
    with pytest.raises(ModuleNotFoundError, match=re.escape("bluefog-rs[plot]")):
        ring(4).plot()
    assert ring(4)._repr_png_() is None


def test_slow_libraries_load_only_on_use():
    program = (
        "import sys, bluefog.common.topology_util, bluefog.topology;"
        "bluefog.topology.ring(4).weights(0);"
        "print([name for name in ('networkx', 'matplotlib') if name in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"


@pytest.mark.parametrize("module", ["_schedule", "_schedules", "_simulate", "classic"])
def test_docstring_examples(module):
    results = doctest.testmod(importlib.import_module(f"bluefog.topology.{module}"))
    assert results.attempted > 0
    assert results.failed == 0
