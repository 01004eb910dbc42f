"""FSDP2 inside each replica, and gossip between equal shards. The reference is torch's HSDP."""

import copy
import io
from collections import OrderedDict
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
from torch import nn

import bluefog.torch as bf
from bluefog import topology
from bluefog.torch.algorithms import ALGORITHMS


@contextmanager
def process_group(folder, ranks=4):
    """Gives a mesh of replicas of two ranks each."""
    from torch.distributed.device_mesh import init_device_mesh

    store = f"file://{folder}/store{ranks}"
    dist.init_process_group("gloo", init_method=store, rank=bf.rank(), world_size=ranks)
    try:
        yield init_device_mesh("cpu", (ranks // 2, 2), mesh_dim_names=("replica", "shard"))
    finally:
        dist.destroy_process_group()


def sharded(mesh, seed=0):
    """The first layer's shards are uneven, and of the last layer one rank holds nothing."""
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 1))
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def whole(model):
    return torch.cat([it.full_tensor().flatten() for it in model.state_dict().values()])


def train(model, optimizer, steps=range(8), clips=False):
    for step in steps:
        x = torch.randn(8, 4, generator=torch.Generator().manual_seed(9 * step + bf.rank()))
        optimizer.zero_grad()
        (model(x) - x.sum(1, keepdim=True)).square().mean().backward()
        if clips:
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
    return whole(model)


def gossiping(mesh, kind=torch.optim.AdamW, seed=0, **options):
    model = sharded(mesh["shard"], seed)
    return model, bf.GossipOptimizer(kind(model.parameters(), 0.05), model, **options)


GLOO = {"GLOO_SOCKET_IFNAME": "lo"}


@pytest.mark.ranks(4, env=GLOO)
def test_full_averaging_equals_hsdp(tmp_path):
    with process_group(tmp_path) as mesh:
        for kind, algorithm in (
            (torch.optim.SGD, "adapt_then_combine"),
            (torch.optim.AdamW, "gradient_allreduce"),
        ):
            model, clips = sharded(mesh), algorithm == "gradient_allreduce"
            reference = train(model, kind(model.parameters(), 0.05), clips=clips)
            # The second replica starts from other values, and must get the first one's.
            ours = gossiping(mesh, kind, seed=bf.rank() // 2, algorithm=algorithm)
            torch.testing.assert_close(train(*ours, clips=clips), reference, atol=1e-6, rtol=0)


@pytest.mark.thorough
@pytest.mark.ranks(4, env=GLOO)
def test_every_algorithm_and_compression_trains_shards(tmp_path):
    choices = [{"algorithm": it} for it in ALGORITHMS]
    with process_group(tmp_path) as mesh:
        for options in [*choices, *({"compression": it} for it in ("bfloat16", "int8", "top_k"))]:
            model, optimizer = gossiping(mesh, torch.optim.SGD, **options)
            start, sent = whole(model), bf.bytes_sent()
            train(model, optimizer, range(3))
            assert not torch.equal(whole(model), start), options
            with bf.averaged(model):
                means = bf.allgather(whole(model)[None])
            assert means.isfinite().all(), options
            assert (means == means[0]).all(), options
            assert bf.bytes_sent() > sent
            optimizer.unregister_window()


@pytest.mark.ranks(4, env=GLOO)
def test_the_mean_and_the_distance_of_shards(tmp_path):
    with process_group(tmp_path) as mesh:
        model, x = sharded(mesh["shard"], seed=bf.rank() // 2), torch.ones(1, 4)
        own = whole(model)
        replicas = bf.allgather(own[None])[::2]
        with torch.no_grad():
            before = model(x)
            with bf.averaged(model):
                state, inside = model.state_dict(), model(x)
            assert torch.equal(model(x), before)
        plain = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 1))
        plain.load_state_dict({name: it.full_tensor() for name, it in state.items()})
        torch.testing.assert_close(
            nn.utils.parameters_to_vector(plain.parameters()), replicas.mean(0)
        )
        torch.testing.assert_close(inside, plain(x))
        distance = (replicas[0] - replicas[1]).norm().item() / 2
        assert bf.consensus_distance(model) == pytest.approx(distance)
        assert torch.equal(whole(model), own)


@pytest.mark.ranks(4, env=GLOO)
def test_gossip_follows_memory_that_fsdp_replaces(tmp_path):
    with process_group(tmp_path) as mesh:
        model, optimizer = gossiping(mesh, torch.optim.SGD, algorithm="adapt_then_combine")
        other = sharded(mesh["shard"], seed=1 + bf.rank() // 2)
        model.double().float().load_state_dict(other.state_dict())
        assert bf.consensus_distance(model) > 0.1
        replicas = bf.allgather(train(model, optimizer, range(1))[None])
        torch.testing.assert_close(replicas[0], replicas[2])


@pytest.mark.ranks(4, env=GLOO)
def test_a_checkpoint_of_shards_resumes_and_opens_with_fewer_replicas(tmp_path):
    with process_group(tmp_path) as mesh:
        model, optimizer = gossiping(
            mesh, topology=topology.Schedule.from_matrix([[0.8, 0.2], [0.2, 0.8]])
        )
        train(model, optimizer, range(3))
        bf.save_checkpoint(tmp_path / "saved", model, optimizer)
        with bf.averaged(model):
            mean = whole(model)
        unbroken = train(model, optimizer, range(3, 6))
        resumed = gossiping(
            mesh, seed=5, topology=topology.Schedule.from_matrix([[0.8, 0.2], [0.2, 0.8]])
        )
        bf.load_checkpoint(tmp_path / "saved", *resumed)
        assert torch.equal(train(*resumed, range(3, 6)), unbroken)
        bf.broadcast_optimizer_state(resumed[1], 1)
        moments = bf.allgather(resumed[1].state[resumed[0][0].bias]["exp_avg"].full_tensor()[None])
        assert (moments == moments[0]).all()
        plain = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 1))
        with pytest.raises(bf.CheckpointError, match="but this rank has the whole model"):
            bf.load_checkpoint(tmp_path / "saved", plain, None)
        # With the second replica away, the first is all that loads.
        if bf.rank() < 2:
            alone = sharded(mesh["shard"], seed=7)
            bf.load_checkpoint(tmp_path / "saved", alone, None)
            torch.testing.assert_close(whole(alone), mean)
        bf.join()


@pytest.mark.ranks(4, env=GLOO)
def test_what_would_mix_unequal_shards_is_refused(tmp_path):
    with process_group(tmp_path) as mesh:
        model = sharded(mesh)
        with pytest.warns(UserWarning, match="no replica to gossip with"):
            bf.GossipOptimizer(torch.optim.SGD(model.parameters()), model)
        with pytest.raises(bf.MismatchError, match=r"holds the shard at \[0\].* at \[1\]"):
            gossiping(mesh, group=bf.new_group(range(4)))
        model = sharded(mesh["shard"])
        with pytest.raises(TypeError, match="use GossipOptimizer"):
            bf.DistributedAdaptThenCombineOptimizer(torch.optim.SGD(model.parameters()), model)


@pytest.mark.ranks(4, env=GLOO)
def test_torchs_distributed_checkpoint_saves_the_mean_or_refuses(tmp_path):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import (
        StateDictOptions,
        get_model_state_dict,
        get_state_dict,
    )

    with process_group(tmp_path) as mesh:
        plain = nn.Linear(4, 1)
        optimizer = bf.GossipOptimizer(torch.optim.AdamW(plain.parameters(), 0.1), plain)
        plain(torch.randn(1, 4) + bf.rank()).sum().backward()
        optimizer.step()
        model, of_shards = gossiping(mesh)
        train(model, of_shards, range(2))
        for index, (it, its) in enumerate([(plain, optimizer), (model, of_shards)]):
            folder = tmp_path / str(index)
            for state in (
                it.state_dict,
                lambda it=it: {"model": nn.Sequential(it).state_dict()},
                lambda it=it: get_model_state_dict(it, options=StateDictOptions(cpu_offload=True)),
                lambda its=its: {"optimizer": its.state_dict()},
                lambda it=it, its=its: get_state_dict(it, its),
            ):
                with pytest.raises(
                    (RuntimeError, dcp.CheckpointException), match=r"use bf\.save_checkpoint"
                ):
                    dcp.save(state(), checkpoint_id=folder)
            with bf.averaged(it):
                dcp.save(mean := it.state_dict(), checkpoint_id=folder)
            dcp.load(loaded := it.state_dict(), checkpoint_id=folder)
            torch.testing.assert_close(dict(loaded), dict(mean), rtol=0, atol=0)
        dcp.save(plain.state_dict(), checkpoint_id=tmp_path / f"rank{bf.rank()}", no_dist=True)
        for state in (
            plain.state_dict(),
            copy.copy(plain.state_dict()),
            copy.deepcopy(plain.state_dict()),
        ):
            assert type(state) is OrderedDict
        assert vars(state).keys() == {"_metadata"}
        file = io.BytesIO()
        torch.save([plain.state_dict(), optimizer.state_dict(), plain], file)
        assert b"bluefog" not in file.getvalue()
        state, _, loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
        assert type(state) is type(loaded.state_dict()) is OrderedDict
        assert state._metadata == plain.state_dict()._metadata


@pytest.mark.ranks(4, env=GLOO)
def test_passes_in_which_fsdp_does_not_sync_count_too(tmp_path):
    def accumulate(model, optimizer):
        torch.manual_seed(bf.rank())
        for index, x in enumerate(torch.randn(6, 8, 4)):
            model.set_requires_gradient_sync(index % 2 == 1)
            model(x).square().mean().backward()
            if index % 2:
                optimizer.step()
                optimizer.zero_grad()
        return whole(model)

    with process_group(tmp_path) as mesh:
        model = sharded(mesh)
        reference = accumulate(model, torch.optim.SGD(model.parameters(), 0.05))
        for algorithm in "gradient_allreduce", "adapt_then_combine":
            ours = gossiping(
                mesh, torch.optim.SGD, algorithm=algorithm, num_steps_per_communication=2
            )
            torch.testing.assert_close(accumulate(*ours), reference, atol=1e-6, rtol=0)


@pytest.mark.ranks(4, env=GLOO)
def test_buffers_have_one_mean_over_all_ranks(tmp_path):
    with process_group(tmp_path) as mesh:
        model, _ = gossiping(mesh)
        model.register_buffer("statistic", torch.tensor(float(bf.rank())))
        with bf.averaged(model):
            assert model.statistic.item() == 1.5
