"""Decentralized (gossip) training."""
