"""With whom an optimizer exchanges, and when."""

import inspect

import networkx as nx
import numpy as np
import pytest

import bluefog.torch as bf
from bluefog import topology
from bluefog.compat import spellings
from training.probes import Probe, mixed_once

WRAPPERS = ["DistributedAdaptThenCombineOptimizer", "DistributedAdaptWithCombineOptimizer"]
TWO_PER_MACHINE = {"BLUEFOG_NODES_PER_MACHINE": "2"}


def assert_follows(model, optimizer, matrices):
    for matrix in matrices:
        assert mixed_once(model, optimizer) == pytest.approx(matrix[bf.rank()], abs=1e-15)


def rounds(schedule):
    return [schedule.matrix(t) for t in range(7)]


@pytest.mark.ranks(1, 2, 5)
def test_the_default_is_the_base_2_graph():
    model = Probe()
    assert_follows(model, model.wrapped(), rounds(topology.base_k(bf.size())))


@pytest.mark.ranks(5)
@pytest.mark.parametrize("name", [*WRAPPERS, "DistributedNeighborAllreduceOptimizer"])
def test_bluefogs_wrappers_default_to_the_static_graph(name):
    model = Probe()
    assert_follows(model, model.wrapped(getattr(bf, name)), rounds(topology.exponential(5)))


@pytest.mark.ranks(5)
@pytest.mark.parametrize("name", [*WRAPPERS, "GossipOptimizer"])
def test_set_topology_applies_before_and_after_wrapping(name):
    bf.set_topology(bf.RingGraph(5))
    model = Probe()
    optimizer = model.wrapped(getattr(bf, name))
    assert_follows(model, optimizer, rounds(topology.ring(5)))
    bf.set_topology(bf.StarGraph(5), is_weighted=True)
    assert_follows(model, optimizer, [nx.to_numpy_array(bf.StarGraph(5)).T] * 2)


@pytest.mark.ranks(3)
def test_topology_argument_overrides_set_topology():
    bf.set_topology(bf.FullyConnectedGraph(3))
    schedule, directed = topology.one_peer_exponential(3), bf.RingGraph(3, connect_style=1)
    for given, matrices in [
        (schedule, rounds(schedule)),
        (directed, [nx.to_numpy_array(directed).T]),
        (nx.path_graph(3), [[[1 / 2, 1 / 2, 0], [1 / 3, 1 / 3, 1 / 3], [0, 1 / 2, 1 / 2]]]),
    ]:
        model = Probe()
        assert_follows(model, model.wrapped(topology=given), matrices)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("name", WRAPPERS)
def test_communication_type_can_be_assigned(name):
    bf.set_topology(ring := bf.RingGraph(3, connect_style=1))
    model, kinds = Probe(), bf.CommunicationType
    optimizer = model.wrapped(getattr(bf, name), communication_type=kinds.empty)
    assert_follows(model, optimizer, [np.eye(3)] * 3)
    optimizer.communication_type = kinds.allreduce
    assert_follows(model, optimizer, [np.full((3, 3), 1 / 3)])
    optimizer.communication_type = kinds.neighbor_allreduce
    assert_follows(model, optimizer, [nx.to_numpy_array(ring).T])


@pytest.mark.ranks(3)
@pytest.mark.parametrize("name", [*WRAPPERS, "GossipOptimizer"])
@pytest.mark.parametrize("per_edge", [False, True])
def test_dynamic_weights(name, per_edge):
    bf.set_skip_negotiate_stage(per_edge)
    model, rank = Probe(), bf.rank()
    optimizer = model.wrapped(getattr(bf, name))
    optimizer.enable_topo_check = True
    for shift in 1, 2, 1, 2:
        optimizer.self_weight = 0.25
        optimizer.src_weights = {(rank - shift) % 3: 0.5}
        optimizer.dst_weights = {(rank + shift) % 3: 1.5}
        assert_follows(model, optimizer, [np.eye(3) / 4 + 0.75 * np.roll(np.eye(3), shift, 0)])


@pytest.mark.ranks(3)
@pytest.mark.parametrize("name", WRAPPERS)
def test_static_weights_may_leave_a_neighbour_out(name):
    model = Probe()
    optimizer = model.wrapped(getattr(bf, name))
    optimizer.self_weight, optimizer.src_weights = 0.25, {(bf.rank() - 1) % 3: 0.75}
    assert_follows(model, optimizer, [np.eye(3) / 4 + 0.75 * np.roll(np.eye(3), 1, 0)] * 3)
    optimizer.self_weight = optimizer.src_weights = None
    assert_follows(model, optimizer, [np.full((3, 3), 1 / 3)])


@pytest.mark.ranks(2)
def test_weights_that_are_always_set_after_the_forward_pass_apply():
    model, peer = Probe(), 1 - bf.rank()
    optimizer = model.wrapped(algorithm="adapt_with_combine")
    optimizer.self_weight, optimizer.src_weights = 1, {}
    for weight in range(5):
        model.reset()
        model().backward()
        optimizer.self_weight, optimizer.src_weights[peer] = 1 - weight, weight
        optimizer.step()
        assert model.x[peer] == weight


@pytest.mark.ranks(3, env=TWO_PER_MACHINE)
def test_machine_weights():
    model, other = Probe(), 1 - bf.machine_rank()
    optimizer = model.wrapped(bf.DistributedHierarchicalNeighborAllreduceOptimizer)
    with pytest.raises(RuntimeError, match="set_machine_topology"):
        mixed_once(model, optimizer)
    optimizer.self_weight = 0.75
    optimizer.src_machine_weights, optimizer.dst_machine_weights = {other: 0.25}, [other]
    assert_follows(model, optimizer, [np.array([[3, 3, 2], [3, 3, 2], [1, 1, 6]]) / 8] * 3)


@pytest.mark.ranks(2, env={"BLUEFOG_NODES_PER_MACHINE": "1"})
@pytest.mark.parametrize(
    ("kind", "sources", "destinations"),
    [
        ("neighbor_allreduce", "neighbor_weights", "send_neighbors"),
        ("hierarchical_neighbor_allreduce", "neighbor_machine_weights", "send_neighbor_machines"),
    ],
)
def test_old_spellings_work_and_warn_once(kind, sources, destinations):
    spellings._warned.clear()
    model, peer = Probe(), 1 - bf.rank()
    optimizer = model.wrapped(algorithm="adapt_with_combine")
    optimizer.communication_type, optimizer.self_weight = bf.CommunicationType[kind], 0.75
    for name, value in (sources, {peer: 0.25}), (destinations, [peer]):
        with pytest.warns(FutureWarning, match=f"{name} is the spelling") as caught:
            [setattr(optimizer, name, value) for _ in range(2)]
        assert [warning.filename for warning in caught] == [
            inspect.currentframe().f_code.co_filename
        ]
        assert getattr(optimizer, name) == value
    assert_follows(model, optimizer, [[[0.75, 0.25], [0.25, 0.75]]])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", WRAPPERS)
def test_passes_are_backward_runs_or_steps_after_none(name):
    model = Probe()
    optimizer = model.wrapped(getattr(bf, name), num_steps_per_communication=3)
    exchanged = []
    for backward_runs in 0, 0, 0, 1, 2, 3, 7, 0, 1, 1:
        model.reset()
        model()
        for _ in range(backward_runs):
            model().backward()
        optimizer.step()
        exchanged.append(int(not model.is_unmixed()))
    assert exchanged == [0, 0, 1, 0, 1, 1, 1, 0, 0, 1]


@pytest.mark.ranks(2, env={"BLUEFOG_NODES_PER_MACHINE": "1"})
@pytest.mark.parametrize("name", [*WRAPPERS, "GossipOptimizer"])
@pytest.mark.parametrize("way", ["static", "dynamic", "machines", "graph"])
@pytest.mark.parametrize(
    ("weight", "effect"), [(0.45, "0.9, .* shrink"), (0.55, "1.1, .* magnify")]
)
def test_weights_that_would_scale_the_model_are_refused(name, way, weight, effect):
    model, peer = Probe(), 1 - bf.rank()
    optimizer = model.wrapped(getattr(bf, name))
    if way == "graph":
        bf.set_topology(nx.DiGraph(np.full((2, 2), weight)), is_weighted=True)
    elif way == "machines":
        optimizer.communication_type = bf.CommunicationType.hierarchical_neighbor_allreduce
        optimizer.self_weight, optimizer.src_machine_weights = weight, {peer: weight}
        optimizer.dst_machine_weights = [peer]
    else:
        optimizer.self_weight, optimizer.src_weights = weight, {peer: weight}
        optimizer.dst_weights = [peer] if way == "dynamic" else None
    with pytest.raises(ValueError, match=f"sum to {effect} the model"):
        mixed_once(model, optimizer)
    assert model.is_unmixed()
