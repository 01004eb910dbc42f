"""`Group`: a set of ranks, whose methods are the operations between them.

`base.py` holds a group's state, and each of the other modules adds one family of methods.
"""

from bluefog._group.admission import Admission
from bluefog._group.drain import Draining
from bluefog._group.graphs import Graphs
from bluefog._group.observing import Observing
from bluefog._group.one_sided import OneSided
from bluefog._tensors import numpy as numpy  # The operations on objects send arrays.


class Group(Admission, Draining, OneSided, Graphs, Observing):
    """Functions such as `bf.allreduce` are the methods of the default group, of all ranks."""
