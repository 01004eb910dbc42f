"""What a wrapped optimizer is, and what scripts may do with it."""

import copy
import gc
import pickle
import weakref
from unittest import mock

import pytest
import torch
from torch import nn

import bluefog.torch as bf
from bluefog._gossip.exchanges import Exchanges
from bluefog.common.util import env
from bluefog.torch.algorithms import ALGORITHMS, AdaptThenCombine, Algorithm, GradientAllreduce
from training.probes import Probe, warmed_up

WRAPPERS = [name for name in bf.optimizers.__all__ if name.endswith("Optimizer")]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", WRAPPERS)
def test_wrapper_stands_in_for_the_inner_optimizer(name):
    models = [nn.Linear(2, 2), nn.Linear(2, 1)]
    inner = torch.optim.AdamW(nn.Sequential(*models).parameters())
    nn.Sequential(*models)(torch.ones(2)).backward()
    inner.step()
    wrapper = getattr(bf, name)(model=models, optimizer=inner)
    assert isinstance(wrapper, torch.optim.AdamW)
    assert type(inner) is torch.optim.AdamW
    assert wrapper.param_groups is inner.param_groups
    assert wrapper.defaults is inner.defaults
    assert wrapper.state[models[0].weight]["step"] == 1
    assert repr(wrapper) == repr(inner)
    wrapper.zero_grad(set_to_none=True)
    assert models[0].weight.grad is None


@pytest.mark.ranks(1)
def test_own_optimizer_keeps_its_methods_settings_and_arguments():
    class Shifting(torch.optim.Optimizer):
        def __init__(self, parameters):
            super().__init__(parameters, {})
            self.shift = 1

        def double(self):
            self.shift *= 2

        def step(self, times=1):
            self.param_groups[0]["params"][0].data += times * self.shift
            return "stepped"

    model = Probe()
    wrapper = bf.GossipOptimizer(Shifting(model.parameters()), model)
    calls = []
    wrapper.register_step_post_hook(lambda *_: calls.append(model.x.item()))
    wrapper.shift = 3
    wrapper.double()
    assert wrapper.step(times=10) == "stepped"
    assert (wrapper.shift, calls) == (6, [61])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("algorithm", ["adapt_then_combine", "adapt_with_combine"])
def test_step_runs_the_closure_once_and_returns_its_loss(algorithm):
    model, calls = Probe(), []
    optimizer = model.wrapped(algorithm=algorithm)
    assert optimizer.step(lambda: calls.append(None) or 7 + bf.rank()) == 7 + bf.rank()
    assert len(calls) == 1


@pytest.mark.ranks(2)
def test_gradient_allreduce_returns_the_mean_loss():
    optimizer = Probe().wrapped(algorithm="gradient_allreduce")
    assert optimizer.step(lambda: torch.tensor([7.0 + bf.rank()])).tolist() == [7.5]
    assert optimizer.step(lambda: 7 + bf.rank()) == 7.5
    assert optimizer.step(lambda: [None, 3][bf.rank()]) == [None, 3][bf.rank()]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("algorithm", ["adapt_then_combine", "gradient_allreduce"])
def test_step_function_replaces_the_inner_step(algorithm):
    model = Probe()
    model.unused = nn.Parameter(torch.zeros(1))
    optimizer = model.wrapped(lr=1, algorithm=algorithm)

    def ascend(given, parameter, gradient, group):
        assert given is optimizer
        assert parameter is model.x
        parameter.add_(gradient, alpha=10 * group["lr"])

    optimizer.register_step_function(ascend)
    (model() * bf.rank()).backward()
    optimizer.step()
    assert model.x[bf.rank()] == {"adapt_then_combine": 5.5, "gradient_allreduce": 6}[algorithm]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("is_overlapped", [False, True])
def test_synchronize_completes_the_exchange_once(is_overlapped):
    model = Probe()
    optimizer = model.wrapped(algorithm="adapt_with_combine")
    if is_overlapped:
        warmed_up(model, optimizer)
    optimizer.synchronize()
    assert model.is_unmixed()
    model().backward()
    optimizer.synchronize()
    assert model.x.tolist() == [0.5, 0.5]
    model.reset()
    optimizer.synchronize()
    with optimizer.skip_synchronize():
        optimizer.step()
    assert model.is_unmixed()


@pytest.mark.ranks(2)
def test_exchange_overlaps_the_passes():
    """Rank 1 ends its step before rank 0 has begun its own."""
    model = Probe()
    optimizer = warmed_up(model, model.wrapped(algorithm="adapt_with_combine"))
    loss = model()
    if bf.rank() == 0:
        bf.barrier()
    assert model.is_unmixed()
    loss.backward()
    optimizer.step()
    if bf.rank() == 1:
        bf.barrier()
    assert model.x.tolist() == [0.5, 0.5]


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("setting", "spare_cores", "is_early"),
    [("auto", 1, False), ("auto", 2, True), ("always", 0, True), ("never", 2, False)],
)
def test_on_one_host_an_exchange_starts_early_only_with_a_core_to_spare(
    setting, spare_cores, is_early
):
    cores = 2 * torch.get_num_threads() + spare_cores
    with env(BLUEFOG_OVERLAP=setting), mock.patch("bluefog._native.cores", return_value=cores):
        bf.shutdown()
        bf.init()
        model = Probe()
        optimizer = warmed_up(model, model.wrapped(algorithm="adapt_with_combine"))
    model().backward()
    assert (optimizer._stepper.combiner._early is not None) == is_early
    optimizer.step()
    assert model.x.tolist() == [0.5, 0.5]


@pytest.mark.ranks(2)
def test_ranks_may_differ_in_when_they_start_an_exchange():
    with env(BLUEFOG_OVERLAP=["always", "never"][bf.rank()]):
        bf.shutdown()
        bf.init()
    model = Probe()
    optimizer = warmed_up(model, model.wrapped(algorithm="adapt_with_combine"))
    model().backward()
    assert (optimizer._stepper.combiner._early is not None) == (bf.rank() == 0)
    optimizer.step()
    assert model.x.tolist() == [0.5, 0.5]


@pytest.mark.ranks(2, env={"BLUEFOG_FUSION_THRESHOLD": "0"})
@pytest.mark.parametrize("compression", [None, "bfloat16"])
def test_buckets_that_were_mixed_before_a_failure_are_marked_as_changed(compression):
    first, second = Probe(), Probe()
    inner = torch.optim.SGD([first.x, second.x])
    optimizer = bf.GossipOptimizer(inner, [first, second], compression=compression)
    first.reset(), second.reset()
    version, start = first.x._version, Exchanges.start

    def start_with_a_failing_end(*args):
        *good, last = start(*args)
        return [*good, mock.Mock(wait=lambda: (last.wait(), 1 / 0))]

    failing = mock.patch.object(Exchanges, "start", start_with_a_failing_end)
    with failing, pytest.raises(ZeroDivisionError):
        optimizer.step()
    assert first.x.tolist() == [0.5, 0.5]
    assert first.x._version > version


@pytest.mark.ranks(2, env={"BLUEFOG_FUSION_THRESHOLD": "0"})
def test_gradients_travel_during_backward():
    first, second = Probe(), Probe()
    inner = torch.optim.SGD([first.x, second.x])
    mean = GradientAllreduce()
    _optimizer = bf.GossipOptimizer(inner, [first, second], algorithm=mean)
    hidden, in_flight = first(), []
    hidden.register_hook(lambda _: in_flight.extend(b.tensors[0] for b in mean._mean._started))
    (hidden * second()).backward()
    assert list(map(id, in_flight)) == [id(second.x)]


@pytest.mark.ranks(2)
def test_rare_change_of_the_weights_after_the_forward_pass_warns_once():
    model = Probe()
    optimizer = warmed_up(model, model.wrapped(algorithm="adapt_with_combine"))

    def step():
        model.reset()
        optimizer.communication_type = bf.CommunicationType.neighbor_allreduce
        model().backward()
        optimizer.communication_type = bf.CommunicationType.empty
        optimizer.step()
        return model.x[bf.rank()].item()

    with pytest.warns(UserWarning, match="changed after the forward pass") as caught:
        results = [step(), step()]
    assert results == [0.5, 1]
    assert len(caught) == 1


@pytest.mark.ranks(2)
@pytest.mark.parametrize("old", ALGORITHMS)
def test_wrapping_again_silences_the_old_wrapper(old):
    """As when a notebook's cell is run again, after an interruption in the middle of a step."""
    model = Probe()
    replaced = weakref.ref(warmed_up(model, model.wrapped(algorithm=old)))
    model()
    optimizer = model.wrapped()
    gc.collect()
    assert replaced() is None
    if bf.rank() == 0:
        model().backward()
    bf.barrier()
    optimizer.step()
    assert model.x.tolist() == [0.5, 0.5]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_dropped_model_and_optimizer_are_freed(algorithm):
    model = Probe()
    warmed_up(model, model.wrapped(algorithm=algorithm, num_steps_per_communication=2))
    parameter = weakref.ref(model.x)
    del model
    gc.collect()
    assert parameter() is None


@pytest.mark.ranks(2)
@pytest.mark.parametrize("algorithm", ["adapt_with_combine", "gradient_allreduce"])
def test_copies_of_a_wrapped_model_are_plain_models(algorithm):
    model = nn.Linear(2, 1)
    optimizer = bf.GossipOptimizer(torch.optim.SGD(model.parameters()), model, algorithm=algorithm)
    pickled = pickle.dumps(model)
    assert b"bluefog" not in pickled
    if bf.rank() == 0:
        for twin in copy.deepcopy(model), pickle.loads(pickled):
            twin(torch.ones(2)).backward()
            assert torch.equal(twin(torch.ones(2)), model.eval()(torch.ones(2)))
            assert twin.weight.grad.tolist() == [[1, 1]]
    bf.barrier()
    with pytest.raises(TypeError, match="save its state_dict"):
        copy.deepcopy(optimizer)


@pytest.mark.ranks(1)
def test_wrapped_and_plain_optimizers_load_each_others_state():
    model = Probe()
    wrapper = model.wrapped(lr=0.25)
    plain = torch.optim.SGD(model.parameters(), lr=0.5)
    own, foreign = wrapper.state_dict(), plain.state_dict()
    plain.load_state_dict(own)
    wrapper.load_state_dict(foreign)
    assert [o.param_groups[0]["lr"] for o in (wrapper, plain)] == [0.5, 0.25]


@pytest.mark.ranks(2)
def test_own_algorithm():
    class CombineOnly(Algorithm):
        def step(self, step):
            step.combine()

    model = Probe()
    optimizer = model.wrapped(lr=1, algorithm=CombineOnly())
    model().backward()
    optimizer.step()
    assert model.x.tolist() == [0.5, 0.5]


@pytest.mark.ranks(1)
def test_algorithm_serves_one_optimizer():
    algorithm = AdaptThenCombine()
    Probe().wrapped(algorithm=algorithm)
    with pytest.raises(ValueError, match="serves another optimizer"):
        Probe().wrapped(algorithm=algorithm)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("algorithm", ["adapt_with_combine", "gradient_allreduce"])
def test_model_works_after_shutdown(algorithm):
    model = Probe()
    optimizer = warmed_up(model, model.wrapped(algorithm=algorithm))
    bf.barrier()
    bf.shutdown()
    model().backward()
    assert model.x.grad.tolist() == [1, 1]
    with pytest.raises(ValueError, match=r"bf\.init"):
        optimizer.step()
