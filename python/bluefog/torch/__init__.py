"""Gossip training for PyTorch: `import bluefog.torch as bf`."""

from importlib.util import find_spec as _find_spec

if _find_spec("torch") is None:
    raise ModuleNotFoundError(
        "bluefog.torch needs PyTorch: pip install 'bluefog-rs[torch]'", name="torch"
    )

from bluefog._api import *
from bluefog.torch import algorithms as algorithms
from bluefog.torch import compression as compression
from bluefog.torch._accum_adam import *
from bluefog.torch._checkpoint import *
from bluefog.torch._elastic import *
from bluefog.torch._optimizer.wrapper import GossipOptimizer as GossipOptimizer
from bluefog.torch._simulation import *
from bluefog.torch.optimizers import *
from bluefog.torch.utility import *
