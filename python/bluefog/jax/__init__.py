"""Gossip training for JAX and Optax: `import bluefog.jax as bf`."""

from importlib.util import find_spec as _find_spec

if not (_find_spec("jax") and _find_spec("optax")):
    raise ModuleNotFoundError(
        "bluefog.jax needs JAX and Optax: pip install 'bluefog-rs[jax]'",
        name="optax" if _find_spec("jax") else "jax",
    )

from bluefog._api.process import *
from bluefog._api.queries import *
from bluefog._group import Group as Group
from bluefog.errors import MismatchError as MismatchError
from bluefog.errors import PeerLostError as PeerLostError
from bluefog.errors import StallError as StallError

# This replaces a few of the names above, with forms that first wait for JAX.
from bluefog.jax._eager import *
from bluefog.jax._operations import *
from bluefog.jax._transformation import *
from bluefog.topology.classic import *
