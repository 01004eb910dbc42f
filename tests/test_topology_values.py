"""Each family of schedules against its equations and known values."""

import collections
import functools
import itertools
import math
from fractions import Fraction

import networkx as nx
import numpy as np
import pytest

from bluefog import topology
from bluefog.topology import Schedule

approx = functools.partial(pytest.approx, abs=1e-12)
six_places = functools.partial(pytest.approx, abs=1e-6)


def matrices(schedule, count=None):
    return [schedule.matrix(t) for t in range(count or schedule.period)]


def product(rounds):
    return functools.reduce(lambda so_far, matrix: matrix @ so_far, rounds)


def shift(n, u):
    return np.roll(np.eye(n), u, axis=0)


def rho(schedule):
    return 1 - schedule.spectral_gap()


def test_the_exponential_graph():
    for n in range(2, 129):
        tau = (n - 1).bit_length()
        schedule = topology.exponential(n)
        expected = (np.eye(n) + sum(shift(n, 2**j) for j in range(tau))) / (1 + tau)
        np.testing.assert_allclose(schedule.matrix(), expected)
        assert schedule.degree == tau
        excess = schedule.spectral_gap() - 2 / (1 + tau)
        assert excess > 1e-6 if n % 2 else excess == approx(0)
    assert rho(topology.one_peer_exponential(6)) == six_places(0.216506)


@pytest.mark.parametrize("radices", [[2, 3], [3, 2, 2], [4, 1, 5], [7]])
def test_a_hyper_cuboid_is_exact_in_any_order(radices):
    n, rounds = math.prod(radices), matrices(topology.hyper_cuboid(radices))
    for t, (radix, matrix) in enumerate(zip(radices, rounds, strict=True)):
        below, above = np.eye(math.prod(radices[:t])), np.eye(math.prod(radices[t + 1 :]))
        clique = np.full((radix, radix), 1 / radix)
        np.testing.assert_array_equal(matrix, np.kron(above, np.kron(clique, below)))
    for order in itertools.permutations(rounds):
        np.testing.assert_allclose(product(order), 1 / n)


def test_a_hyper_cuboid_of_a_size_takes_its_prime_factors():
    assert topology.hyper_cuboid(180) == topology.hyper_cuboid([2, 2, 3, 3, 5])
    assert topology.hyper_cuboid(49) == topology.hyper_cuboid(np.array([7, 7]))
    assert topology.hyper_cuboid(13) == topology.complete(13)


@pytest.mark.parametrize("m", range(1, 9))
def test_hypercubes(m):
    n = 2**m
    one_peer = topology.one_peer_hypercube(n)
    for rank, t in itertools.product(range(n), range(m + 1)):
        assert one_peer.weights(rank, t)["src_weights"] == {rank ^ 2 ** (t % m): 0.5}
    assert one_peer == topology.base_k(n)
    static = topology.hypercube(n)
    assert static.weights(0)["src_weights"] == {2**bit: 1 / (m + 1) for bit in range(m)}
    assert rho(static) == approx((m - 1) / (m + 1))


def is_exact_in_rationals(rounds, n):
    """No weight's denominator exceeds `n`, so each round is a matrix of integers over one."""
    rows, scale = np.eye(n, dtype=int).astype(object), 1
    for matrix in rounds:
        exact = {weight: Fraction(weight).limit_denominator(n) for weight in np.unique(matrix)}
        denominator = math.lcm(*(weight.denominator for weight in exact.values()))
        whole = {weight: int(fraction * denominator) for weight, fraction in exact.items()}
        rows = [sum(whole[row[j]] * rows[j] for j in np.flatnonzero(row)) for row in matrix]
        scale *= denominator
    return (np.array(rows) * n == scale).all()


@pytest.mark.parametrize("k", [1, 2, 3])
def test_base_k_is_exact_for_every_size(k):
    for n in range(2, 65):
        schedule = topology.base_k(n, k)
        rounds = matrices(schedule)
        assert all((matrix >= 0).all() and (matrix == matrix.T).all() for matrix in rounds)
        assert schedule.degree <= k
        assert schedule.period <= 2 * math.log(n, k + 1) + 2
        assert np.abs(product(rounds) - 1 / n).max() <= 2e-16
        assert is_exact_in_rationals(rounds, n)


@pytest.mark.parametrize(
    ("k", "lengths", "total"),
    [
        (1, [3, 5, 4, 5, 3, 6, 5, 9, 9, 9, 7, 11, 6], 522),
        (2, [1, 3, 2, 4, 3, 4, 3, 5, 6, 7, 5, 6, 6], 343),
        (3, [1, 3, 2, 3, 2, 4, 2, 5, 5, 5, 3, 5, 3], 279),
    ],
)
def test_base_k_has_the_published_lengths(k, lengths, total):
    sizes = [3, 5, 6, 7, 8, 10, 12, 17, 25, 31, 48, 63, 64]
    assert [topology.base_k(n, k).period for n in sizes] == lengths
    assert sum(topology.base_k(n, k).period for n in range(2, 65)) == total


def test_base_k_on_five_ranks():
    links = [
        {(i, j): matrix[i, j] for i, j in np.argwhere(np.triu(matrix, 1)).tolist()}
        for matrix in matrices(topology.base_k(5))
    ]
    first, second = {(0, 1): 0.5, (2, 3): 0.5}, {(0, 2): 0.5, (1, 3): 0.5}
    assert links == [first, second, {(3, 4): 0.8, (0, 1): 0.5}, first, second]


def test_base_k_is_not_misled_by_the_logarithm_of_243():
    schedule = topology.base_k(247, k=2)
    assert (schedule.period, schedule.degree, rho(schedule)) == (11, 2, approx(0))


@pytest.mark.parametrize(("n", "k"), [(10_000, 1), (9_973, 2), (1_009, 6), (997, 40), (9, 2**63)])
def test_base_k_is_exact_beyond_the_table(n, k):
    schedule = topology.base_k(n, k)
    assert schedule.degree <= k
    assert schedule.is_doubly_stochastic
    assert rho(schedule) == approx(0)
    assert schedule.rounds_to_consensus() == schedule.period


@pytest.mark.parametrize(("n", "shifts"), [(8, 1), (12, 2), (30, 1), (30, 5), (101, 20)])
def test_equi_static(n, shifts):
    for seed in range(10):
        directed = topology.d_equi_static(n, shifts, seed)
        column = directed.matrix()[:, 0]
        counts = column[1:] * shifts * n / (n - 1)
        assert (column[0], counts.sum(), counts) == (1 / n, approx(shifts), approx(counts.round()))
        assert directed.degree <= shifts
        assert directed.is_connected
        assert rho(directed) == approx(np.abs(np.fft.fft(column))[1:].max())
        symmetric = (directed.matrix() + directed.matrix().T) / 2
        np.testing.assert_allclose(topology.u_equi_static(n, shifts, seed).matrix(), symmetric)


def test_enough_shifts_give_any_rho_and_all_give_the_mean():
    n, eps, p = 2000, 0.5, 0.1
    shifts = math.ceil(8 * math.log(2 * n / p) / (3 * eps**2))
    assert all(rho(topology.d_equi_static(n, shifts, seed)) < eps for seed in range(5))
    assert topology.d_equi_static(8, 7) == topology.u_equi_static(8, 7) == topology.complete(8)


def test_od_equi_dyn_plays_every_shift():
    c = 7 / 16
    expected = {((1 - c) * np.eye(8) + c * shift(8, u)).tobytes() for u in range(1, 8)}
    assert {matrix.tobytes() for matrix in matrices(topology.od_equi_dyn(8), 100)} == expected


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("family", "n", "factor"),
    [
        (topology.od_equi_dyn, 8, 0.4375),
        (topology.ou_equi_dyn, 8, 0.507813),
        (topology.ou_equi_dyn, 32, 0.559518),
        *[(topology.random_matching, n, (n - 2) / (2 * (n - 1))) for n in (2, 4, 6, 8, 16)],
        *[(topology.random_matching, n, 1 / 2) for n in (3, 5, 7, 17)],
    ],
)
def test_random_rounds_shrink_the_disagreement_by_the_stated_factor(family, n, factor):
    schedule = family(n, seed=1)
    assert rho(schedule) ** 2 == six_places(factor)
    sampled = np.mean([matrix.T @ matrix for matrix in matrices(schedule, 10_000)], axis=0)
    assert np.linalg.norm(sampled - 1 / n, 2) == pytest.approx(factor, abs=0.015)


@pytest.mark.thorough
@pytest.mark.parametrize(("n", "matchings"), [(3, 3), (4, 3), (5, 15), (6, 15), (7, 105), (8, 105)])
def test_matchings_are_uniform_and_independent(n, matchings):
    drawn = [matrix.tobytes() for matrix in matrices(topology.random_matching(n), 50_000)]
    pairs = list(zip(drawn[::2], drawn[1::2], strict=True))
    for sample, cells in [(drawn, matchings), (pairs, matchings**2)]:
        counts = np.array(list(collections.Counter(sample).values()))
        chi_squared = (counts**2).sum() * cells / len(sample) - len(sample)
        assert chi_squared < cells + 5 * math.sqrt(2 * cells)


def test_a_partner_among_many_is_uniform():
    schedule = topology.random_matching(1000)
    partners = [schedule.weights(0, t)["dst_weights"][0] for t in range(50_000)]
    counts = np.bincount(partners)[1:]
    assert counts.var() / counts.mean() == pytest.approx(1, abs=0.2)


def test_draws_never_change():
    """Ranks of different versions, and runs resumed from a checkpoint, must agree."""

    def peers(schedule):
        return [schedule.weights(0, t)["dst_weights"] for t in (0, 1, 2, 2**63)]

    assert peers(topology.random_matching(1000, seed=7)) == [[599], [261], [714], [734]]
    assert peers(topology.od_equi_dyn(1000, seed=7)) == [[815], [625], [844], [128]]
    assert peers(topology.ou_equi_dyn(1000, seed=7)) == [[], [], [844], [128]]
    assert topology.d_equi_static(1000, 4, seed=7).weights(0)["dst_weights"] == [101, 609, 635, 654]
    assert topology.base_k(7).digest() == "32fd6366a65d96dd3c61c70e95c55b38"


@pytest.mark.parametrize(("rows", "columns"), [(3, 3), (3, 5), (4, 4), (8, 8)])
def test_a_torus_has_the_eigenvalues_of_two_rings(rows, columns):
    p, q = np.mgrid[:rows, :columns]
    expected = (1 + 2 * np.cos(math.tau * p / rows) + 2 * np.cos(math.tau * q / columns)) / 5
    matrix = topology.torus(rows, columns).matrix()
    assert np.linalg.eigvalsh(matrix) == approx(np.sort(expected, axis=None))
    assert set(matrix.flat) == {0, 1 / 5}


def test_the_gaps_of_tori():
    assert rho(topology.torus(4, 4)) == approx(0.6)
    assert np.linalg.eigvalsh(topology.torus(4, 4).matrix())[0] == approx(-0.6)
    assert rho(topology.torus(8, 8)) == six_places(0.882843)
    assert rho(topology.torus(100, 100)) == approx((3 + 2 * math.cos(math.tau / 100)) / 5)


@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (1, 2), (2, 2), (5, 1), (2, 5), (4, 3)])
def test_a_torus_is_the_periodic_grid_under_the_metropolis_rule(rows, columns):
    grid = nx.grid_2d_graph(rows, columns, periodic=True)
    assert topology.torus(rows, columns) == Schedule.from_graph(grid, weights="metropolis")


def test_the_rules_on_a_small_tree():
    tree = nx.Graph([(0, 1), (0, 2), (0, 3), (3, 4)])
    rules = ["metropolis", "max_degree", "best_constant"]
    schedules = [Schedule.from_graph(tree, weights=rule) for rule in rules]
    assert list(map(rho, schedules)) == six_places([0.861925, 0.870299, 0.778709])
    assert schedules[2].matrix().diagonal().min() == six_places(-0.279620)
    assert [schedule.is_doubly_stochastic for schedule in schedules] == [True, True, False]


@pytest.mark.parametrize(
    "graph",
    [
        nx.path_graph(2),
        nx.path_graph(300),
        nx.cycle_graph(9),
        nx.complete_bipartite_graph(3, 3),
        nx.karate_club_graph(),
        nx.barbell_graph(20, 5),
        nx.connected_watts_strogatz_graph(200, 4, 0.2, seed=0),
    ],
)
def test_the_rules_follow_their_equations(graph):
    links = nx.to_numpy_array(graph, nodelist=range(len(graph)), weight=None)
    degrees = links.sum(axis=0)
    _, second, largest = np.linalg.eigvalsh(np.diag(degrees) - links)[[0, 1, -1]]
    for rule, weights in {
        "metropolis": links / (1 + np.maximum.outer(degrees, degrees)),
        "max_degree": links / (1 + degrees.max()),
        "best_constant": links * 2 / (second + largest),
    }.items():
        schedule = Schedule.from_graph(graph, weights=rule)
        expected = weights + np.diag(1 - weights.sum(axis=0))
        np.testing.assert_allclose(schedule.matrix(), expected, atol=1e-12)
        assert rho(schedule) == approx(np.linalg.norm(expected - 1 / len(graph), 2))
        assert schedule == Schedule.from_matrix(links, weights=rule)
    assert rho(schedule) == approx((largest - second) / (largest + second))
