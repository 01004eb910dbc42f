"""Training while ranks come and go. Start at `loop.py`; docs/spot-machines.md has the rules."""

from bluefog.torch._elastic.loop import steps
from bluefog.torch._elastic.sampler import ElasticSampler

__all__ = ["ElasticSampler", "steps"]
