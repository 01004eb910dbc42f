"""What `one_bit_gossip` sends, when it waits, and how its edges get over a disturbance."""

import copy
import math

import pytest
import torch
from torch import nn, optim

import bluefog.torch as bf
from bluefog import topology
from training.fixture import everyones
from training.test_drift import Skewed

LENGTH = 100_000


class Walk:
    """Parameters that take random steps."""

    def __init__(self, length=LENGTH, **options):
        self.x = nn.Parameter(torch.randn(length))
        self.model, options = nn.ParameterList([self.x]), {"algorithm": "one_bit_gossip"} | options
        self.optimizer = bf.GossipOptimizer(optim.SGD([self.x], 0.001), self.model, **options)

    def go(self, steps, noise=1):
        """Returns the bytes sent in a step."""
        before = bf.bytes_sent()
        for _ in range(steps):
            self.x.grad = noise * torch.randn_like(self.x)
            self.optimizer.step()
        self.optimizer.state_dict()
        bf.barrier()
        return (bf.bytes_sent() - before) / steps

    def spread(self):
        return everyones(self.x).std(axis=0).max()


def test_it_sends_a_fiftieth_of_allreduces_bytes_from_the_first_step():
    ours = bf.simulate(8, lambda: Walk().go(10))
    theirs = bf.simulate(8, lambda: Walk(algorithm="gradient_allreduce").go(10))
    assert LENGTH / 8 < max(ours) < min(theirs) / 50


def test_an_exchange_that_is_shorter_than_a_step_takes_no_time():
    def seconds(steps):
        link = {"step_time": 0.2, "latency": 0.025, "bandwidth": LENGTH / 0.1}
        return bf.simulate(4, lambda: Walk().go(steps), **link).seconds

    assert seconds(30) - seconds(10) == pytest.approx(20 * 0.2, rel=0.01)


def test_a_rank_waits_for_no_one_but_its_peer():
    """In the first step rank 0 meets rank 1, and so cannot know that rank 2 is late."""

    def program(order):
        walk = Walk(100)
        bf.simulate_work(10 * (bf.rank() == late))
        for _ in range(2):
            walk.optimizer.step()
        order.append(bf.rank())

    [peer] = topology.base_k(4).matrix(0)[0, 1:].nonzero()[0] + 1
    late, order = min({1, 2, 3} - {peer}), []
    bf.simulate(4, program, order)
    assert set(order[:2]) == {0, peer}


@pytest.mark.ranks(3, 4)
def test_ranks_that_start_apart_meet_at_their_mean():
    torch.manual_seed(bf.rank())
    walk = Walk(3000, broadcast=False)
    mean = bf.allreduce(walk.x.detach())
    walk.go(60, noise=0)
    torch.testing.assert_close(walk.x.detach(), mean, rtol=0, atol=0.02)
    torch.testing.assert_close(bf.allreduce(walk.x.detach()), mean)


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    "event", ["load", "write_on_one", "one_state_dict", "older_on_one", "join"]
)
def test_the_edges_get_over(event):
    torch.manual_seed(bf.rank())
    walk = Walk(10_000)
    walk.go(4)
    older = copy.deepcopy(walk.optimizer.state_dict())
    usual = walk.go(6)
    if event == "load":
        walk.model.load_state_dict({"0": torch.linspace(-50, 50, 10_000)})
    elif event == "write_on_one" and bf.rank() == 1:
        walk.x.data += 50
    elif event == "one_state_dict":
        walk.optimizer.load_state_dict(bf.broadcast_object(walk.optimizer.state_dict(), 1))
    elif event == "older_on_one" and bf.rank() == 2:
        walk.optimizer.load_state_dict(older)
    elif event == "join":
        bf.join()
    sent = walk.go(14)
    assert walk.spread() < 0.02
    assert walk.go(4) == pytest.approx(usual, rel=0.1)
    # Ranks that have loaded the same weights have no need to mix exactly.
    assert event != "load" or sent == pytest.approx(usual, rel=0.1)


@pytest.mark.ranks(4)
def test_small_writes_cost_no_bytes():
    walk = Walk(10_000)
    usual = walk.go(4)
    for _ in range(3):
        walk.x.data[0] *= 0.9
        assert walk.go(3) == pytest.approx(usual, rel=0.1)


@pytest.mark.ranks(4)
def test_ranks_still_mix_if_the_loop_keeps_moving_the_parameters_far():
    torch.manual_seed(bf.rank())
    walk = Walk(100, broadcast=False)
    for _ in range(20):
        walk.x.data[0] += 50
        walk.go(2)
    assert walk.spread() < 0.02


@pytest.mark.ranks(4)
def test_the_optimum_is_that_of_the_ranks_that_work():
    problem = Skewed(lr=0.03, algorithm="one_bit_gossip").train(21)
    if bf.rank() != 3:
        problem.assert_optimal(400, within=0.1)
    bf.join()
    problem.assert_optimal(400, within=0.1)


@pytest.mark.ranks(4)
def test_maximizing_mirrors_minimizing():
    ends = []
    for sign in (1, -1):
        x = nn.Parameter(torch.zeros(3))
        inner = optim.Adam([x], 0.1, maximize=sign < 0)
        optimizer = bf.GossipOptimizer(inner, nn.ParameterList([x]), algorithm="one_bit_gossip")
        for _ in range(30):
            x.grad = sign * (x.detach() - (1 + bf.rank()) ** 2)
            optimizer.step()
        ends.append(x)
    torch.testing.assert_close(*ends)


@pytest.mark.ranks(2)
def test_a_correction_does_not_grow_while_the_learning_rate_is_zero():
    problem = Skewed(algorithm="one_bit_gossip").train(5)
    problem.optimizer.param_groups[0]["lr"] = 0

    def correction():
        return problem.optimizer.state_dict()["gossip"]["kept"]["tensors"]["correction"][0].clone()

    problem.train(2)
    before = correction()
    problem.train(20)
    assert before.any()
    assert torch.equal(correction(), before)


@pytest.mark.ranks(2)
def test_a_mask_of_infinities_stays():
    torch.manual_seed(bf.rank())
    x = nn.Parameter(torch.tensor([-math.inf, bf.rank(), 2]))
    model, options = nn.ParameterList([x]), {"algorithm": "one_bit_gossip", "broadcast": False}
    optimizer = bf.GossipOptimizer(optim.SGD([x], 0.01), model, **options)
    for _ in range(8):
        x.grad = torch.randn(3)
        optimizer.step()
    assert x[0] == -math.inf
    assert x[1:].tolist() == pytest.approx([0.5, 2], abs=0.1)


@pytest.mark.ranks(4)
def test_another_topology_is_refused():
    with pytest.raises(ValueError, match=r"runs only on base_k\(n\), and not on .*ring"):
        Walk(1, topology=topology.ring(4))
