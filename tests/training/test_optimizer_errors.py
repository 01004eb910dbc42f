"""Bad input raises an exception that names the cause, and leaves no rank waiting."""

import contextlib
import math

import pytest
import torch
from torch import nn

import bluefog.torch as bf
from bluefog import topology
from training.probes import Probe, mixed_once, warmed_up

ALGORITHMS = ["drift_corrected", "adapt_then_combine", "adapt_with_combine", "gradient_allreduce"]
ONE_BUCKET_EACH = {"BLUEFOG_FUSION_THRESHOLD": "0"}


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"optimizer": "sgd"}, TypeError, "expected a torch.optim.Optimizer, not str"),
        ({"optimizer": torch.optim.SGD}, TypeError, "expected a torch.optim.Optimizer"),
        ({"model": None}, TypeError, "model must be a torch.nn.Module .* not NoneType"),
        ({"model": [torch.ones(1)]}, TypeError, "model must be a torch.nn.Module .* not Tensor"),
        ({"algorithm": "adapt_then_combin"}, ValueError, "did you mean 'adapt_then_combine'"),
        ({"algorithm": "xyz"}, ValueError, "choose from drift_corrected, "),
        ({"algorithm": 3}, TypeError, "algorithm must be a name or an Algorithm"),
        ({"topology": "ring"}, TypeError, "networkx"),
        ({"topology": bf.RingGraph(3)}, ValueError, "3 nodes, but the job has 2 ranks"),
        ({"num_steps_per_communication": 0}, ValueError, "num_steps_per_comm.* at least 1"),
        ({"num_steps_per_communication": 1.5}, TypeError, "num_steps_per_comm.* an integer"),
        ({"drift_correction": "yes"}, TypeError, "must be True, False or None, not 'yes'"),
        ({"exclude": ["y"]}, ValueError, "exclude has 'y' that is not in the model"),
        ({"exclude": [torch.ones(1)]}, ValueError, "exclude has a Tensor that is not in"),
        ({"exclude": [3]}, TypeError, "exclude takes tensors, modules and their names, not 3"),
    ],
)
def test_bad_argument_on_one_rank(arguments, error, message):
    model = Probe()
    good = {"optimizer": torch.optim.SGD(model.parameters(), lr=0), "model": model}
    if bf.rank() == 1:
        with pytest.raises(error, match=message):
            bf.GossipOptimizer(**good | arguments)
    else:
        with pytest.raises(bf.MismatchError, match=f"rank 1 .*{message}"):
            bf.GossipOptimizer(**good)
    assert mixed_once(model, bf.GossipOptimizer(**good)) == [0.5, 0.5]


@pytest.mark.ranks(1)
def test_other_misuse():
    model = Probe()
    with pytest.raises(TypeError, match=r"must be a bf\.CommunicationType .* not 'allreduce'"):
        model.wrapped(bf.DistributedAdaptWithCombineOptimizer, communication_type="allreduce")
    with pytest.raises(ValueError, match="wrapped already"):
        bf.GossipOptimizer(model.wrapped(), model)
    with pytest.raises(TypeError, match="tensor on meta"):
        Probe().to("meta").wrapped().step()
    bf.shutdown()
    with pytest.raises(ValueError, match=r"call bf\.init\(\) first"):
        model.wrapped()


ODD_MODELS = {
    "shape": lambda: nn.Linear(2, 4),
    "transposed_shape": lambda: nn.Sequential(nn.Linear(2, 3, False), nn.Linear(1, 2, False)),
    "dtype": lambda: nn.Linear(3, 2).double(),
    "more_layers": lambda: nn.Sequential(nn.Linear(3, 2), nn.Linear(2, 2)),
    "fewer_parameters": lambda: nn.Linear(3, 2, bias=False),
    "all_frozen": lambda: nn.Linear(3, 2).requires_grad_(False),
}


@pytest.mark.ranks(3)
@pytest.mark.parametrize("difference", ODD_MODELS)
def test_different_models_are_found_when_the_optimizer_is_built(difference):
    model = ODD_MODELS[difference]() if bf.rank() == 1 else nn.Linear(3, 2)
    with pytest.raises(bf.MismatchError, match=r"on rank 0 .*, but on rank 1 "):
        bf.GossipOptimizer(torch.optim.SGD(model.parameters()), model)


@pytest.mark.ranks(3, env=ONE_BUCKET_EACH)
@pytest.mark.parametrize("wrapper", ["AdaptThenCombine", "AdaptWithCombine", "GradientAllreduce"])
@pytest.mark.parametrize("difference", ODD_MODELS)
def test_bluefogs_wrappers_find_different_models_in_the_first_step(wrapper, difference):
    model = ODD_MODELS[difference]() if bf.rank() == 1 else nn.Linear(3, 2)
    before = nn.utils.parameters_to_vector(model.parameters())
    inner = torch.optim.SGD(model.parameters())
    optimizer = getattr(bf, f"Distributed{wrapper}Optimizer")(inner, model)
    with pytest.raises(bf.MismatchError, match="rank 1 called"):
        optimizer.step()
    bf.barrier()
    assert torch.equal(nn.utils.parameters_to_vector(model.parameters()), before)
    probe = Probe()
    assert mixed_once(probe, probe.wrapped(topology=topology.ring(3))) == pytest.approx([1 / 3] * 3)


@pytest.mark.ranks(2, env=ONE_BUCKET_EACH)
@pytest.mark.parametrize("algorithm", ALGORITHMS[:3])
@pytest.mark.parametrize(
    ("assigned", "error", "message"),
    [
        ({"self_weight": 0.5}, ValueError, "self_weight and src_weights go together"),
        ({"self_weight": "half", "src_weights": {}}, TypeError, "must be a real number"),
        ({"self_weight": math.nan, "src_weights": {0: 1}}, ValueError, "must be finite"),
        ({"self_weight": 1, "src_weights": {7: 1}}, ValueError, "rank 7 is out of range"),
        ({"self_weight": 1, "src_weights": {}, "dst_weights": [0, 0]}, ValueError, "listed twice"),
        ({"communication_type": "allreduce"}, TypeError, "must be a bf.CommunicationType"),
        ({"communication_type": bf.CommunicationType.allreduce}, ValueError, "1 called allreduce"),
    ],
)
def test_bad_weights_on_one_rank(algorithm, assigned, error, message):
    model = Probe()
    model.second = nn.Parameter(torch.zeros(1))
    optimizer = warmed_up(model, model.wrapped(algorithm=algorithm))
    good = {name: getattr(optimizer, name) for name in assigned}
    for name in assigned if bf.rank() == 1 else ():
        setattr(optimizer, name, assigned[name])
    with pytest.raises(error if bf.rank() == 1 else bf.MismatchError, match=message):
        mixed_once(model, optimizer)
    assert model.is_unmixed()
    for name, value in good.items():
        setattr(optimizer, name, value)
    model.second.detach().fill_(bf.rank())
    assert mixed_once(model, optimizer) == [0.5, 0.5]
    assert model.second == 0.5


@pytest.mark.ranks(2)
def test_edge_that_only_one_end_lists():
    model = Probe()
    optimizer = model.wrapped()
    optimizer.self_weight, optimizer.dst_weights = [0.5, 1][bf.rank()], []
    optimizer.src_weights = {1: 0.5} if bf.rank() == 0 else {}
    if bf.rank() == 0:
        with pytest.raises(bf.MismatchError, match="rank 1 does not send to rank 0"):
            optimizer.step()
    else:
        # Rank 1 hears of it only if it is still in the call.
        with contextlib.suppress(bf.MismatchError):
            optimizer.step()
    optimizer.self_weight = optimizer.src_weights = optimizer.dst_weights = None
    assert mixed_once(model, optimizer) == [0.5, 0.5]


@pytest.mark.ranks(3)
@pytest.mark.parametrize("algorithm", ALGORITHMS[:3])
def test_step_that_fails_before_its_exchange_can_be_taken_again(algorithm):
    model = Probe()
    optimizer = warmed_up(model, model.wrapped(algorithm=algorithm))
    for round in 2, 3:
        model.reset()
        model()
        if bf.rank() == 1:
            with pytest.raises(ZeroDivisionError):
                optimizer.step(lambda: 1 / 0)
        optimizer.step()
        assert model.x.tolist() == list(topology.base_k(3).matrix(round)[bf.rank()])


@pytest.mark.ranks(2, env=ONE_BUCKET_EACH)
def test_backward_that_fails_halfway_leaves_no_stale_gradient():
    first, second = Probe(), Probe()
    inner = torch.optim.SGD([first.x, second.x])
    optimizer = bf.DistributedGradientAllreduceOptimizer(inner, [first, second])
    if bf.rank() == 1:
        hidden = first()
        hidden.register_hook(lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            (hidden * second()).backward()
    optimizer.zero_grad()
    (first() if bf.rank() == 1 else first() + 4 * second()).backward()
    assert second.x.grad.tolist() == [2, 2]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_peer_that_takes_fewer_steps(algorithm):
    model = Probe()
    optimizer = warmed_up(model, model.wrapped(algorithm=algorithm))
    if bf.rank() == 0:
        with pytest.raises(bf.PeerLostError, match="rank 1 has shut down"):
            mixed_once(model, optimizer)
