"""Public functions that take no tensor, such as `bf.set_topology`. All frameworks share them."""

from bluefog._default_group import of_default_group as _of_all
from bluefog._default_group import of_group as _function
from bluefog._group import Group as _Group

new_group = _of_all(_Group.new_group)

set_topology = _function(_Group.set_topology)
load_topology = _function(_Group.load_topology)
in_neighbor_ranks = _function(_Group.in_neighbor_ranks)
out_neighbor_ranks = _function(_Group.out_neighbor_ranks)
is_topo_weighted = _function(_Group.is_topo_weighted)
set_machine_topology = _function(_Group.set_machine_topology)
load_machine_topology = _function(_Group.load_machine_topology)
in_neighbor_machine_ranks = _function(_Group.in_neighbor_machine_ranks)
out_neighbor_machine_ranks = _function(_Group.out_neighbor_machine_ranks)
is_machine_topo_weighted = _function(_Group.is_machine_topo_weighted)
set_skip_negotiate_stage = _function(_Group.set_skip_negotiate_stage)
get_skip_negotiate_stage = _function(_Group.get_skip_negotiate_stage)

alive_ranks = _function(_Group.alive_ranks)
is_newcomer = _of_all(_Group.is_newcomer)
on_rank_lost = _function(_Group.on_rank_lost)
stats = _of_all(_Group.stats)
bytes_sent = _of_all(_Group.bytes_sent)
timeline_start_activity = _of_all(_Group.timeline_start_activity)
timeline_end_activity = _of_all(_Group.timeline_end_activity)
timeline_context = _of_all(_Group.timeline_context)
