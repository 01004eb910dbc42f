"""`Group`: a set of ranks, whose methods are the operations between them.

`base.py` holds a group's state, and each of the other modules adds one family of methods.
"""

from bluefog._group.admission import Admission
from bluefog._group.drain import Draining
from bluefog._group.graphs import Graphs
from bluefog._group.observing import Observing
from bluefog._group.one_sided import OneSided
from bluefog._group.subgroups import Subgroups
from bluefog._tensors import numpy as numpy  # The operations on objects send arrays.


class Group(Admission, Draining, OneSided, Graphs, Observing, Subgroups):
    """Ranks that make calls together: all those of the job, or those given to `new_group`.

    `bf.allreduce(x, group=group)` is `group.allreduce(x)`, and so for the other operations. `rank`
    and `size` are as in the group, and `ranks` lists its ranks in the job.
    """
