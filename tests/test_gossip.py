"""`Gossip` on numpy arrays, with no optimizer and no torch."""

import numpy as np
import pytest

from bluefog._default_group import default_group
from bluefog._gossip.gossip import Gossip
from bluefog._gossip.routing import Routing
from bluefog.topology import one_peer_exponential


def arrays_of(rank):
    """Two dtypes, an empty array, and one with gaps."""
    wide = np.full((3, 4), rank, np.float32)
    return [np.full(5, rank, np.float32), np.full(2, rank, np.float64), np.empty(0), wide[:, ::2]]


def on_one_peer(arrays):
    group = default_group()
    routing = Routing(group, topology=one_peer_exponential(group.size))
    return Gossip(group, lambda: arrays, routing=routing)


def values_in(arrays):
    return set(np.concatenate(arrays, axis=None).tolist())


@pytest.mark.ranks(4)
def test_rounds_follow_the_schedule_to_the_exact_mean():
    rank = default_group().rank
    gossip = on_one_peer(arrays := arrays_of(rank))
    gossip.mix()
    assert values_in(arrays) == {(rank + (rank - 1) % 4) / 2}
    gossip.round += 1
    gossip.mix()
    assert values_in(arrays) == {1.5}


@pytest.mark.ranks(2)
def test_buckets_last_until_a_tensor_is_replaced():
    rank = default_group().rank
    gossip = on_one_peer(arrays := arrays_of(rank))
    buckets = gossip.buckets()
    assert gossip.buckets() is buckets
    old, arrays[0] = arrays[0], np.full(7, rank, np.float32)
    gossip.mix()
    assert (values_in(arrays), values_in([old])) == ({0.5}, {rank})


@pytest.mark.ranks(2)
def test_an_early_mix_keeps_what_the_program_adds_meanwhile():
    gossip = on_one_peer(arrays := arrays_of(default_group().rank))
    finish = gossip.prepare_early_mix(arrays)()
    for array in arrays:
        array += 10
    finish()
    assert values_in(arrays) == {10.5}


@pytest.mark.ranks(2)
def test_kept_state_is_saved_by_position_and_a_bad_load_changes_nothing():
    gossip = on_one_peer(arrays := arrays_of(0))
    for kept in gossip.kept.get("velocity", arrays, np.zeros_like, precise=True):
        kept += 3
    saved, others = gossip.state_dict(arrays), arrays_of(1)
    second = on_one_peer(others)
    second.load_state_dict(saved, others)
    with pytest.raises(ValueError, match=r"'velocity' has shape \[5\] for parameter 0"):
        second.load_state_dict(saved, others[::-1])
    assert values_in(second.kept.get("velocity", others, np.zeros_like, precise=True)) == {3}
