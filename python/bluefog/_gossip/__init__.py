"""Mixes many tensors with the neighbours', for any framework or optimizer. Start at `gossip.py`."""
