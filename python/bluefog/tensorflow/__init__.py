"""Gossip training for TensorFlow and Keras 3: `import bluefog.tensorflow as bf`."""

from importlib.util import find_spec as _find_spec

if _find_spec("tensorflow") is None:
    raise ModuleNotFoundError(
        "bluefog.tensorflow needs TensorFlow: pip install 'bluefog-rs[tensorflow]'",
        name="tensorflow",
    )

from bluefog._api.process import *
from bluefog._api.queries import *
from bluefog._group import Group as Group
from bluefog.compat.no_ops import *
from bluefog.errors import MismatchError as MismatchError
from bluefog.errors import PeerLostError as PeerLostError
from bluefog.errors import StallError as StallError
from bluefog.tensorflow._callbacks import *
from bluefog.tensorflow._eager import *
from bluefog.tensorflow._gradients import *
from bluefog.tensorflow._operations import *
from bluefog.topology.classic import *
