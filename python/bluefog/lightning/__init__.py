"""Gossip in DDP's place under Lightning and Fabric: `strategy=GossipStrategy()`."""

from bluefog._trainers import require as _require

_require("lightning", "lightning")

from bluefog.lightning._fabric import FabricGossipStrategy  # noqa: E402
from bluefog.lightning._strategy import GossipStrategy  # noqa: E402

__all__ = ["FabricGossipStrategy", "GossipStrategy"]
