"""Ranks with different data find their joint optimum, around any optimizer."""

import copy
from functools import partial

import networkx as nx
import numpy as np
import pytest
import torch
from torch import nn, optim

import bluefog.torch as bf
from bluefog import topology
from bluefog.torch._step.drift import DriftCorrection
from bluefog.torch.algorithms import ALGORITHMS, DiLoCo, NoLoCo
from training.fixture import everyones

REFUSE_ADAM = ["win_put", "pull_get", "push_sum", "clipped_gossip"]
#: With less momentum than by default, so that they come to rest within a test.
QUICK = {
    "diloco": partial(DiLoCo, inner_steps=2, outer_momentum=0.5),
    "noloco": partial(NoLoCo, inner_steps=2),
}


class Skewed:
    """Two numbers. For the first, only the last rank wants anything but 0, so that steps of equal
    length end at the median. For the second, the ranks' losses differ in curvature."""

    def __init__(self, inner=optim.Adam, lr=0.1, **options):
        self.x = nn.Parameter(torch.zeros(2, dtype=torch.float64))
        self.model = nn.ParameterList([self.x])
        self.optimizer = bf.GossipOptimizer(inner([self.x], lr), self.model, **options)

    @staticmethod
    def terms(rank):
        odd = 1 + 2 * (rank % 2)
        return torch.tensor([[1, odd], [10 * (rank == bf.size() - 1), odd]], dtype=torch.float64)

    def train(self, steps):
        curvature, target = self.terms(bf.rank())
        for _ in range(steps):
            self.x.grad = curvature * (self.x.detach() - target)
            self.optimizer.step()
        return self

    def assert_optimal(self, steps=300, within=0.02):
        """For the data of the ranks that are working."""
        terms = torch.stack([self.terms(rank) for rank in bf.allgather_object(bf.rank())])
        optimum = np.average(terms[:, 1], axis=0, weights=terms[:, 0])
        np.testing.assert_allclose(everyones(self.train(steps).x) - optimum, 0, atol=within)

    def correction(self):
        return self.optimizer.state_dict()["gossip"]["drift"]["tensors"]["correction"][0]


@pytest.mark.thorough
@pytest.mark.ranks(4)
@pytest.mark.parametrize("name", [name for name in ALGORITHMS if name not in REFUSE_ADAM])
def test_each_algorithm_finds_the_optimum_around_adam(name):
    Skewed(algorithm=QUICK.get(name, ALGORITHMS[name])()).assert_optimal()


@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("ignore:.*give a radius")
@pytest.mark.parametrize("name", REFUSE_ADAM)
def test_algorithms_that_cannot_correct_drift_refuse_adam(name):
    with pytest.raises(ValueError, match=r"without which Adam finds a wrong optimum.*use SGD"):
        Skewed(algorithm=name)
    assert Skewed(algorithm=name, drift_correction=False).train(2).x.any()


@pytest.mark.ranks(4)
def test_without_the_correction_adam_ends_near_the_median():
    problem = Skewed(algorithm="adapt_then_combine", drift_correction=False).train(200)
    assert everyones(problem.x)[:, 0].max() < 1


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    ("inner", "lr"),
    [
        (optim.SGD, 0.1),
        (partial(optim.SGD, momentum=0.9), 0.03),
        (optim.RMSprop, 0.02),
        (optim.Adagrad, 1),
    ],
    ids=["SGD", "momentum", "RMSprop", "Adagrad"],
)
def test_the_default_needs_no_first_moment(inner, lr):
    Skewed(inner, lr).assert_optimal()


@pytest.mark.thorough
@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    "options",
    [
        {"topology": nx.cycle_graph(4, nx.DiGraph)},
        {"topology": nx.star_graph(3)},
        {"topology": topology.one_peer_exponential(4)},
        {"compression": "sign"},
        {"num_steps_per_communication": 2},
    ],
    ids=["directed_ring", "star", "one_peer_exponential", "sign", "local_steps"],
)
def test_other_graphs_and_settings(options):
    Skewed(**options).assert_optimal()


@pytest.mark.thorough
@pytest.mark.ranks(4, env={"BLUEFOG_NODES_PER_MACHINE": "2"})
@pytest.mark.parametrize("kind", ["allreduce", "hierarchical_neighbor_allreduce"])
def test_other_types_of_communication(kind):
    bf.set_machine_topology(bf.RingGraph(2))
    problem = Skewed()
    problem.optimizer.communication_type = bf.CommunicationType[kind]
    problem.assert_optimal()


@pytest.mark.ranks(4)
def test_the_optimum_is_that_of_the_ranks_that_work():
    problem = Skewed(optim.SGD).train(21)
    if bf.rank() != 3:
        problem.assert_optimal(200, within=1e-5)
    bf.join()
    problem.assert_optimal(200, within=1e-5)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("way", ["broadcast", "one_state_dict", "older_on_one_rank"])
def test_corrections_that_no_longer_cancel_are_dropped(way):
    problem = Skewed(optim.SGD, topology=topology.ring(4)).train(3)
    optimizer, older = problem.optimizer, copy.deepcopy(problem.optimizer.state_dict())
    problem.train(18)
    if way == "broadcast":
        bf.broadcast_optimizer_state(optimizer, 1)
    elif way == "one_state_dict":
        optimizer.load_state_dict(bf.broadcast_object(optimizer.state_dict(), 1))
    elif bf.rank() == 2:
        optimizer.load_state_dict(older)
    np.testing.assert_allclose(everyones(problem.train(6).correction()).sum(axis=0), 0, atol=1e-12)
    problem.assert_optimal(200, within=1e-5)


@pytest.mark.ranks(4)
def test_state_from_a_job_of_another_size_brings_no_corrections():
    problem = Skewed(optim.SGD).train(21)
    state = copy.deepcopy(problem.optimizer.state_dict())
    state["gossip"]["drift"]["place"][1] += 1
    state["gossip"]["drift"]["tensors"]["correction"][0] += 1
    problem.optimizer.load_state_dict(state)
    problem.assert_optimal(200, within=1e-5)


def two_parts(**options):
    """The optimizer, its two parameters, and a function that trains those that it is given."""
    parts = nn.ParameterList(torch.zeros(64) for _ in range(2))
    optimizer = bf.GossipOptimizer(optim.SGD(parts, 0.1), parts, **options)

    def train(*chosen, steps=1):
        for index, p in enumerate(parts):
            p.requires_grad_(index in chosen)
        for _ in range(steps):
            optimizer.zero_grad()
            sum((p - 10 * (bf.rank() == 3)).square().sum() / 2 for p in parts).backward()
            optimizer.step()

    return optimizer, parts, train


@pytest.mark.ranks(4)
def test_a_frozen_parameter_drops_its_correction_too_and_holds_no_more_than_its_own():
    optimizer, parts, train = two_parts()
    train(0, 1, steps=50)
    train(0)
    kept = optimizer.state_dict()["gossip"]["drift"]["tensors"]
    assert kept["correction"][1].untyped_storage().nbytes() == parts[1].nbytes
    if bf.rank() != 3:
        train(0, steps=10)
        train(0, 1, steps=150)
        assert parts[1].abs().max() < 1e-3
    train(0, 1, steps=0)
    bf.join()


@pytest.mark.thorough
@pytest.mark.ranks(4)
def test_parts_that_take_turns_agree_or_are_refused():
    _, parts, train = two_parts(topology=topology.ring(4))
    for step in range(300):
        train(step % 2)
    assert [p[0].item() for p in parts] == pytest.approx([2.5, 2.5], abs=0.01)
    *_, train = two_parts()
    with pytest.raises(ValueError, match="'1' is frozen in time with the topology"):
        [train(step % 2) for step in range(100)]


@pytest.mark.ranks(4)
def test_a_hook_clips_the_corrected_gradient():
    problem, norms = Skewed(), []
    clip = partial(nn.utils.clip_grad_norm_, [problem.x], 1.0)
    problem.optimizer._inner.register_step_pre_hook(lambda *_: norms.append(clip()))
    problem.assert_optimal()
    assert max(norms) > 1


@pytest.mark.thorough
@pytest.mark.ranks(4)
@pytest.mark.parametrize("spread", [0.5, 10])
def test_lbfgs_finds_the_optimum_or_is_refused(spread):
    torch.manual_seed(bf.rank())
    inputs = torch.randn(40, 3, dtype=torch.float64) * (1 + spread * bf.rank())
    targets = inputs.sum(1) * 10 * (bf.rank() == 3)
    x = nn.Parameter(torch.zeros(3, dtype=torch.float64))
    optimizer = bf.GossipOptimizer(optim.LBFGS([x]), nn.ParameterList([x]))

    def closure():
        optimizer.zero_grad()
        (loss := (inputs @ x - targets).square().mean()).backward()
        return loss

    errors = []
    for _ in range(80):
        try:
            optimizer.step(closure)
        except ValueError as error:
            errors.append(str(error))
        if any(bf.allgather_object(errors)):
            break
    optimum = torch.linalg.solve(bf.allreduce(inputs.T @ inputs), bf.allreduce(inputs.T @ targets))
    messages = [error for ranks_errors in bf.allgather_object(errors) for error in ranks_errors]
    assert "LBFGS diverges" in messages[0] if spread > 1 else (x - optimum).norm() < 0.05


@pytest.mark.ranks(2)
def test_gradients_may_be_wider_than_their_parameters():
    model = nn.Linear(2, 1, bias=False, dtype=torch.bfloat16)
    model.weight.grad_dtype, before = torch.float32, bf.broadcast(model.weight.detach(), 0)
    optimizer = bf.GossipOptimizer(optim.SGD(model.parameters(), 1), model)
    model.weight.sum().backward()
    optimizer.step()
    torch.testing.assert_close(model.weight, before - 1)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("has_closure", [False, True])
def test_the_program_keeps_its_own_gradient(has_closure):
    problem = Skewed().train(3)
    own = torch.full_like(problem.x, 0.1 + bf.rank())
    problem.x.grad = None if has_closure else own
    problem.optimizer.step((lambda: setattr(problem.x, "grad", own)) if has_closure else None)
    assert problem.x.grad is own
    assert own.tolist() == [0.1 + bf.rank()] * 2


@pytest.mark.ranks(2)
def test_a_parameter_that_no_rank_uses_comes_to_rest():
    problem = Skewed(partial(optim.AdamW, weight_decay=0.1)).train(5)
    problem.x.grad = None
    for _ in range(40):
        problem.optimizer.step()
    before = problem.x.tolist()
    problem.optimizer.step()
    assert problem.x.tolist() == before


@pytest.mark.ranks(4)
@pytest.mark.parametrize(("dtype", "most"), [(torch.float32, 1.14), (torch.bfloat16, 1.28)])
def test_a_step_sends_little_more_than_the_model(dtype, most):
    model = nn.Linear(128, 128).to(dtype)
    optimizer = bf.GossipOptimizer(optim.AdamW(model.parameters()), model)
    before = bf.bytes_sent()
    for _ in range(20):
        model(torch.ones(128, dtype=dtype)).sum().backward()
        optimizer.step()
    size = sum(parameter.nbytes for parameter in model.parameters())
    assert 1 < (bf.bytes_sent() - before) / 20 / size < most


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.complex64])
def test_the_fused_passes_give_the_bits_of_torch_s_operations(dtype, monkeypatch):
    def program():
        model = nn.ParameterList(
            torch.zeros(shape, dtype=dtype) for shape in [(3, 70), (), (0,), (64,)]
        )
        inner = optim.SGD(model.parameters(), 0.1)
        optimizer = bf.GossipOptimizer(inner, model, topology=topology.ring(4))
        for step in range(6):
            for place, p in enumerate(model):
                p.grad = torch.randn_like(p) if (step + place + bf.rank()) % 3 else None
            optimizer.step()
        return [p.tolist() for p in model]

    def unfused(self, rate, boost, _):
        return self._by_operations(rate, boost, exchanges=True)

    fused = bf.simulate(4, program)
    monkeypatch.setattr(DriftCorrection, "_in_two_passes", unfused)
    assert fused == bf.simulate(4, program)


def test_a_gradient_that_the_inner_optimizer_keeps_is_not_overwritten():
    def program():
        x, kept = nn.Parameter(torch.zeros(100_000)), []
        inner = optim.SGD([x], 0.1)
        inner.register_step_pre_hook(lambda *_: kept.append(x.grad.detach()))
        optimizer = bf.GossipOptimizer(inner, nn.ParameterList([x]))
        for step in range(3):
            x.grad = torch.full_like(x, step)
            optimizer.step()
        return [it.unique().tolist() for it in kept]

    assert bf.simulate(2, program)[0] == [[0], [1], [2]]
