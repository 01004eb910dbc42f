"""What `GossipOptimizer` has for the trainers, and what it refuses of a DDP program."""

import pytest

from rank_programs import run_plain


@pytest.mark.ranks(2)
def test_gossip_with_ddp_is_refused_unless_ddp_has_fewer_ranks(tmp_path):
    import torch
    from torch.nn.parallel import DistributedDataParallel

    import bluefog.torch as bf
    from integrations import common

    def wrapped(model):
        return bf.GossipOptimizer(torch.optim.SGD(model.parameters(), 0.1), model)

    with common.process_group(tmp_path):
        around = wrapped(DistributedDataParallel(common.net()))
        under = wrapped(model := common.net())
        ddp = DistributedDataParallel(model)
        for optimizer in around, under:
            with pytest.raises(RuntimeError, match="remove the line that wraps the model"):
                optimizer.step()

        # The first DDP is now garbage, which only a collection frees.
        ddp.itself = [ddp]
        own, _ = torch.distributed.new_subgroups(1)
        ddp = DistributedDataParallel(model, process_group=own)
        ddp(torch.randn(2, 4)).sum().backward()
        assert not common.is_everywhere(model[0].weight.grad)
        under.step()
        assert common.is_everywhere(common.flat(model))


@pytest.mark.ranks(1, 2)
def test_sync_batch_norm_is_refused_where_it_would_not_synchronize():
    import torch

    import bluefog.torch as bf

    model = torch.nn.Sequential(torch.nn.BatchNorm1d(1))
    optimizer = bf.GossipOptimizer(torch.optim.SGD(model.parameters(), 0.1), model)
    torch.nn.SyncBatchNorm.convert_sync_batchnorm(model)
    model(torch.randn(8, 1)).sum().backward()
    if bf.size() > 1:
        with pytest.raises(RuntimeError, match=r"'0' is a SyncBatchNorm.*init_process_group"):
            optimizer.step()
    else:
        optimizer.step()
    assert model[0].bias.item() == pytest.approx(-0.8 if bf.size() == 1 else 0)
    model.eval().requires_grad_(False).append(torch.nn.Linear(1, 1))
    frozen = bf.GossipOptimizer(torch.optim.SGD(model[1].parameters(), 0.1), model)
    frozen.step()
    assert frozen.state_dict()["gossip"]["round"] == 1


@pytest.mark.ranks(2)
@pytest.mark.parametrize("algorithm", ["gradient_allreduce", "adapt_with_combine"])
def test_passes_in_no_sync_send_nothing(algorithm):
    import torch

    import bluefog.torch as bf
    from integrations import common

    def train(pattern):
        """A pass for each letter, of which an "n" is in `no_sync`. Gives weights and bytes."""
        model = common.net()
        inner = torch.optim.SGD(model.parameters(), 0.1)
        optimizer = bf.GossipOptimizer(inner, model, algorithm=algorithm)
        start = bf.bytes_sent()
        for _ in range(4):
            for letter in pattern:
                before = bf.bytes_sent()
                with optimizer.no_sync() if letter == "n" else torch.enable_grad():
                    (model(torch.full([4], 1.0 + bf.rank())).sum() / len(pattern)).backward()
                assert pattern[0] != "n" or letter != "n" or bf.bytes_sent() == before
            optimizer.step()
            optimizer.zero_grad()
        return common.flat(model), bf.bytes_sent() - start

    weights, sent = train("s")
    for pattern in "nns", "nn", "sn":
        found, cost = train(pattern)
        assert found.allclose(weights, atol=1e-5)
        assert cost == sent or pattern == "sn"


@pytest.mark.ranks(1)
def test_a_fingerprint_tells_tensors_apart():
    import torch

    from bluefog._trainers.tensors import fingerprint

    base = torch.arange(6.0).reshape(2, 3)
    bits = base.view(torch.int32)
    others = [base.flip(0), -base, (bits + torch.tensor([1, -2, 1])).int().view(torch.float32)]
    others += [base.bfloat16(), base.double(), base > 2, base[0, 1], base[:0], base.t()]
    assert len({fingerprint(it) for it in [base, *others]}) == 1 + len(others)
    assert fingerprint(base.t().contiguous().t()) == fingerprint(torch.nn.Parameter(base))


@pytest.mark.ranks(1)
def test_the_frameworks_are_imported_only_by_their_integrations():
    import importlib
    import re
    import sys
    from pathlib import Path
    from unittest import mock

    import bluefog

    importing = re.compile(r"^\s*(?:import|from) (accelerate|transformers|lightning)\b", re.M)
    root = Path(bluefog.__file__).parent
    users = {it.parent.name for it in root.rglob("*.py") if importing.search(it.read_text())}
    assert users == {"accelerate", "transformers", "lightning"}
    for name in users:
        with mock.patch.dict(sys.modules, {name: None}):
            sys.modules.pop(f"bluefog.{name}", None)
            with pytest.raises(ModuleNotFoundError, match=rf"pip install 'bluefog-rs\[{name}\]'"):
                importlib.import_module(f"bluefog.{name}")


@pytest.mark.integration
def test_importing_bluefog_imports_no_trainer(tmp_path):
    code = """
        import os, sys
        import bluefog.torch
        print(sys.modules.keys() & {"accelerate", "transformers", "lightning"})
    """
    assert run_plain(tmp_path, code) == (0, ["set()"], "")
