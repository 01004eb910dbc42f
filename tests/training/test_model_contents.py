"""Whatever a model holds goes through the helpers and checkpoints, or is refused by name."""

import math
from unittest import mock

import pytest
import torch
from torch import nn

import bluefog.torch as bf
from bluefog._default_group import default_group
from checkpoints.absences import among
from checkpoints.runs import assert_same, filled, refused
from training.subclasses import Tagged, holding, with_frozen_base


def unusual(value, rows=1):
    with torch.inference_mode():
        inferred = torch.full((2,), value)
    model = holding(
        expanded=torch.tensor([value, 1]).expand(3, 2),
        sparse=(torch.eye(2) * value).to_sparse(),
        rows=(torch.eye(2) * rows).to_sparse_csr(),
        flags=torch.tensor([value > 2, True]),
        tagged=torch.full((2,), value).as_subclass(Tagged),
        inferred=inferred,
        lazy=torch.tensor([value * 1j]).conj(),
        absent=torch.empty(2, device="meta"),
        empty=torch.empty(0, 2),
    )
    model.layers = nn.Sequential(filled(value), filled(value))
    model.layers[1].weight = model.layers[0].weight
    return model


@pytest.mark.ranks(3)
@pytest.mark.parametrize("way", ["state_dict", "wrapping", "allreduce_parameters", "averaged"])
def test_unusual_tensors_are_copied_and_averaged(way):
    model = unusual(
        1.0 + bf.rank(), rows=1 + (bf.rank() == 1 and way in ("state_dict", "wrapping"))
    )
    if way == "averaged":
        with bf.averaged(model):
            assert_same(model.state_dict(), unusual(2.0).state_dict())
    elif way == "allreduce_parameters":
        bf.allreduce_parameters(model.state_dict())
    elif way == "state_dict":
        bf.broadcast_parameters(model.state_dict(), 2)
    else:
        bf.GossipOptimizer(torch.optim.SGD(model.parameters()), model)
    expected = {"averaged": 1.0 + bf.rank(), "allreduce_parameters": 2.0, "state_dict": 3.0}
    assert_same(model.state_dict(), unusual(expected.get(way, 1.0)).state_dict())


@pytest.mark.ranks(2)
def test_many_small_tensors_travel_together_and_can_still_be_resized():
    model = holding(**{f"b{i}": torch.full((3,), float(i + bf.rank())) for i in range(500)})
    with mock.patch.object(
        default_group(), "broadcast_", wraps=default_group().broadcast_
    ) as broadcast:
        bf.broadcast_parameters(model.state_dict(), 1)
    assert broadcast.call_count == 1
    assert [it[0].item() for it in model.buffers()] == list(range(1, 501))
    assert model.b0.resize_(1000)[0] == 1


@pytest.mark.ranks(2)
def test_what_cannot_be_copied_is_named():
    sparse = holding(links=torch.tensor([1, bf.rank()]).to_sparse())
    for model, error, message in [
        (sparse, bf.MismatchError, r"links is .*indices .*\[1, 1\], .* but on rank 1 .*\[1, 2\]"),
        (with_frozen_base(1, offset=bf.rank()), bf.MismatchError, r"base is .*offset'\] = 0"),
        (nn.LazyLinear(1), ValueError, "broadcast_parameters: tensor bias: a lazy module"),
    ]:
        with pytest.raises(error, match=message):
            bf.broadcast_parameters(model.state_dict(), 0)
    with pytest.raises(TypeError, match="cannot send a Packed, which has no memory"):
        bf.allreduce(with_frozen_base(1).base)


@pytest.mark.ranks(3)
def test_a_quantized_base_has_a_distance_and_a_copy_but_no_mean():
    model = with_frozen_base(2 * bf.rank(), bf.rank())
    assert bf.consensus_distance(model) == pytest.approx(math.sqrt(5 * 2 / 3))
    state = model.state_dict()
    for average in (lambda: bf.averaged(model).__enter__(), lambda: bf.allreduce_parameters(state)):
        with pytest.raises(bf.MismatchError, match=r"base is .*are not averaged"):
            average()
    bf.broadcast_parameters({"base": model.state_dict()["base"]}, 2)
    with bf.averaged(model):
        assert (model.base.dequantize().tolist(), model.head.item()) == ([[2, 2], [2, 2]], 1)
    assert bf.consensus_distance(model) == pytest.approx(math.sqrt(2 / 3))


@pytest.mark.ranks(3)
def test_a_quantized_base_is_saved_and_loaded(tmp_path):
    def loaded(model):
        bf.load_checkpoint(tmp_path, model, None)
        return model.base.dequantize()[0, 0].item(), model.head.item()

    bf.save_checkpoint(tmp_path, with_frozen_base(2 * bf.rank(), bf.rank()), None)
    assert loaded(with_frozen_base(9)) == (bf.rank(), bf.rank())
    plain = with_frozen_base(9)
    plain.base = nn.Parameter(torch.ones(2, 2))
    for odd, message in [(plain, "is Packed of"), (with_frozen_base(9, offset=1.0), "offset")]:
        with refused(rf"does not fit: models\[0\]\['base'\] .*{message}"):
            loaded(odd)

    among([1, 2], lambda: bf.save_checkpoint(tmp_path, with_frozen_base(4, bf.rank()), None))
    assert loaded(with_frozen_base(9)) == (2, 1.5)
    among([1, 2], lambda: bf.save_checkpoint(tmp_path, with_frozen_base(bf.rank()), None))
    with refused(r"no mean: models\[0\]\['base'\] is quantized, and differs"):
        loaded(with_frozen_base(9))


@pytest.mark.ranks(3)
def test_a_failed_load_gives_a_quantized_base_back(tmp_path):
    bf.save_checkpoint(tmp_path, [with_frozen_base(2), holding(x=torch.ones(1))], None)
    model = with_frozen_base(8)
    with refused("on rank 1: .*"):
        bf.load_checkpoint(tmp_path, [model, holding(x=torch.ones(1 + (bf.rank() == 1)))], None)
    assert model.base.dequantize().tolist() == [[4, 4], [4, 4]]


@pytest.mark.ranks(3)
def test_a_trained_subclass_resumes(tmp_path):
    def trained(value, steps):
        model = nn.ParameterList([nn.Parameter(torch.full((2,), value).as_subclass(Tagged))])
        optimizer = torch.optim.Adam(model.parameters(), 0.1)
        for _ in range(steps):
            step(model, optimizer)
        return model, optimizer

    def step(model, optimizer):
        optimizer.zero_grad()
        model[0].square().sum().backward()
        optimizer.step()
        return model[0].tolist()

    bf.save_checkpoint(tmp_path, *(saved := trained(1.0, 2)))
    bf.load_checkpoint(tmp_path, *(resumed := trained(5.0, 0)))
    assert step(*resumed) == step(*saved)
    assert type(resumed[0][0]) is Tagged


@pytest.mark.thorough
@pytest.mark.ranks(2)
def test_an_adapter_trains_on_a_base_that_torchao_has_quantized(tmp_path):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    def new(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(32, 32, bias=False).requires_grad_(False), nn.Linear(32, 1))
        quantize_(model[0], Int8WeightOnlyConfig())
        return model

    model, inputs = new(bf.rank()), torch.eye(32)
    assert bf.consensus_distance(model[0]) > 1
    optimizer = bf.GossipOptimizer(torch.optim.SGD(model[1].parameters(), 0.1), model)
    assert torch.equal(model(inputs), new(0)(inputs))
    model(inputs * bf.rank()).square().mean().backward()
    optimizer.step()
    with bf.averaged(model):
        assert bf.consensus_distance(model) == 0
        outputs = model(inputs)
    for writers in ([0, 1], [1]):
        among(writers, lambda: bf.save_checkpoint(tmp_path, model, optimizer))
        bf.load_checkpoint(tmp_path, resumed := new(9), None)
        torch.testing.assert_close(resumed(inputs), outputs)
