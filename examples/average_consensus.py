"""Every rank starts with its own vector, and all reach the mean by talking to neighbours alone.

bfrun -np 4 python examples/average_consensus.py
"""

import numpy as np

import bluefog.numpy as bf
from bluefog.topology import one_peer_exponential, ring

TOLERANCE = 1e-9

bf.init()
start = np.random.default_rng(bf.rank()).normal(size=1000)
mean = bf.allreduce(start)  # Only to measure the error.

for schedule in (ring(bf.size()), one_peer_exponential(bf.size())):
    x, rounds = start, 0
    while (error := bf.allgather(np.abs(x - mean).max()).max()) > TOLERANCE:
        x = bf.neighbor_allreduce(x, **schedule.weights(bf.rank(), rounds))
        rounds += 1
    if bf.rank() == 0:
        print(f"{schedule}: error {error:.1e} after {rounds} rounds")
