"""The public names that `bluefog.torch` and `bluefog.numpy` share."""

from bluefog._api.operations import *
from bluefog._api.process import *
from bluefog._api.queries import *
from bluefog._group import Group as Group
from bluefog._group.calls import Handle as Handle
from bluefog._group.calls import poll as poll
from bluefog._group.calls import wait as wait
from bluefog._group.one_sided import Slot as Slot
from bluefog.compat.handles import *
from bluefog.compat.infer import *
from bluefog.compat.no_ops import *
from bluefog.errors import DeviceError as DeviceError
from bluefog.errors import MismatchError as MismatchError
from bluefog.errors import PeerLostError as PeerLostError
from bluefog.errors import StallError as StallError
from bluefog.topology.classic import *
