"""`GossipOptimizer`, which ties a torch optimizer's step to an algorithm and a `Gossip`.

`wrapper.py` is what the program sees, and `stepper.py` does the work.
"""
