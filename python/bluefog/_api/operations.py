"""Public functions such as `bf.allreduce`. Each calls that method of a `Group`."""

from bluefog._api.short_cuts import with_short_cut as _quick
from bluefog._default_group import of_default_group as _of_all
from bluefog._default_group import of_group as _function
from bluefog._default_group import replayed as _replayed
from bluefog._gossip import models as _models
from bluefog._group import Group as _Group
from bluefog.compat import spellings as _spellings

allreduce = _quick(_replayed(_Group.allreduce), is_gossip=False, in_place=False)
allreduce_ = _quick(_replayed(_Group.allreduce_), is_gossip=False, in_place=True)
allreduce_nonblocking = _replayed(_Group.allreduce_nonblocking)
allreduce_nonblocking_ = _replayed(_Group.allreduce_nonblocking_)
allgather = _replayed(_Group.allgather)
allgather_nonblocking = _replayed(_Group.allgather_nonblocking)
broadcast = _replayed(_Group.broadcast)
broadcast_ = _replayed(_Group.broadcast_)
broadcast_nonblocking = _replayed(_Group.broadcast_nonblocking)
broadcast_nonblocking_ = _replayed(_Group.broadcast_nonblocking_)
barrier = _function(_Group.barrier)
broadcast_object = _replayed(_Group.broadcast_object)
allgather_object = _replayed(_Group.allgather_object)
join = _of_all(_Group.join)
broadcast_parameters = _function(_models.broadcast_parameters)
allreduce_parameters = _function(_models.allreduce_parameters)

# These also take their weights as Bluefog 0.2.2 did.
neighbor_allreduce = _quick(
    _spellings.between_ranks(_Group.neighbor_allreduce), is_gossip=True, in_place=False
)
neighbor_allreduce_ = _quick(
    _spellings.between_ranks(_Group.neighbor_allreduce_), is_gossip=True, in_place=True
)
neighbor_allreduce_nonblocking = _spellings.between_ranks(_Group.neighbor_allreduce_nonblocking)
neighbor_allreduce_nonblocking_ = _spellings.between_ranks(_Group.neighbor_allreduce_nonblocking_)
hierarchical_neighbor_allreduce = _spellings.between_machines(
    _Group.hierarchical_neighbor_allreduce
)
hierarchical_neighbor_allreduce_nonblocking = _spellings.between_machines(
    _Group.hierarchical_neighbor_allreduce_nonblocking
)

neighbor_allgather = _function(_Group.neighbor_allgather)
neighbor_allgather_nonblocking = _function(_Group.neighbor_allgather_nonblocking)
pair_gossip = _function(_Group.pair_gossip)
pair_gossip_nonblocking = _function(_Group.pair_gossip_nonblocking)

win_create = _function(_Group.win_create)
win_free = _function(_Group.win_free)
get_current_created_window_names = _function(_Group.get_current_created_window_names)
get_win_version = _function(_Group.get_win_version)
turn_on_win_ops_with_associated_p = _function(_Group.turn_on_win_ops_with_associated_p)
turn_off_win_ops_with_associated_p = _function(_Group.turn_off_win_ops_with_associated_p)
win_associated_p = _function(_Group.win_associated_p)
win_mutex = _function(_Group.win_mutex)
win_lock = _function(_Group.win_lock)
win_update = _function(_Group.win_update)
win_update_then_collect = _function(_Group.win_update_then_collect)
win_read = _function(_Group.win_read)
win_put = neighbor_win_put = _function(_Group.win_put)
win_put_nonblocking = neighbor_win_put_nonblocking = _function(_Group.win_put_nonblocking)
win_accumulate = neighbor_win_accumulate = _function(_Group.win_accumulate)
win_accumulate_nonblocking = neighbor_win_accumulate_nonblocking = _function(
    _Group.win_accumulate_nonblocking
)
win_get = neighbor_win_get = _function(_Group.win_get)
win_get_nonblocking = neighbor_win_get_nonblocking = _function(_Group.win_get_nonblocking)
