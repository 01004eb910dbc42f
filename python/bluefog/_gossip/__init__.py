"""`Gossip` and its parts. Nothing here knows a framework or an optimizer; start at `gossip.py`."""
