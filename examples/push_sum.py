"""Asynchronous push-sum: ranks run at their own pace on a directed graph, and still find the mean.

    bfrun -np 4 python examples/push_sum.py

Each rank gives shares of its vector x and of a weight p to its out-neighbours, and adds what has
arrived. The totals of x and p never change, so x / p tends to the mean.
"""

import time

import numpy as np

import bluefog.numpy as bf

ROUNDS = 100

bf.init()
rng = np.random.default_rng(bf.rank())
x = rng.normal(size=1000)
mean = bf.allreduce(x)  # Only to measure the error.

bf.turn_on_win_ops_with_associated_p()
bf.win_create(x, "x", zero_init=True)
share = 1 / (len(bf.out_neighbor_ranks()) + 1)
shares = dict.fromkeys(bf.out_neighbor_ranks(), share)

# A rank that stopped would soak up the others' shares, so all go on until the last has done enough.
rounds, everyone = 0, None
while everyone is None or not bf.poll(everyone):
    # A rank that is far ahead waits for weight to come back, or p would underflow.
    if bf.win_associated_p("x") > 1e-3:
        bf.win_accumulate(x, "x", self_weight=share, dst_weights=shares)
        rounds += 1
    bf.win_update_then_collect("x")
    if everyone is None and rounds == ROUNDS:
        everyone = bf.allreduce_nonblocking(np.zeros(1))
    time.sleep(rng.uniform(0, 0.001) * (1 + bf.rank() % 3))

error = bf.allgather(np.abs(x / bf.win_associated_p("x") - mean).max()).max()
counts = bf.allgather_object(rounds)
bf.win_free("x")
if bf.rank() == 0:
    print(f"error {error:.1e} after {counts} rounds")
