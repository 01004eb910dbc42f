"""Decentralized least squares: each rank holds some rows of A and b, and all find the same x.

    bfrun -np 4 python examples/least_squares.py

With a constant step, plain decentralized descent stops short of the solution. Gradient tracking
also gossips an estimate of the mean gradient, and reaches it.
"""

import torch

import bluefog.torch as bf

ROWS, COLUMNS, STEPS, RATE = 50, 10, 1000, 0.05

bf.init(bf.RingGraph)
torch.manual_seed(bf.rank())
torch.set_default_dtype(torch.float64)
A, b = torch.randn(ROWS, COLUMNS), torch.randn(ROWS)
solution = torch.linalg.solve(bf.allreduce(A.T @ A), bf.allreduce(A.T @ b))  # Only to compare.


def gradient(x: torch.Tensor) -> torch.Tensor:
    return A.T @ (A @ x - b) / ROWS


def descent() -> torch.Tensor:
    x = torch.zeros(COLUMNS)
    for _ in range(STEPS):
        x = bf.neighbor_allreduce(x - RATE * gradient(x))
    return x


def gradient_tracking() -> torch.Tensor:
    x = torch.zeros(COLUMNS)
    estimate = gradient(x)
    for _ in range(STEPS):
        mixing = bf.neighbor_allreduce_nonblocking(estimate)
        before, x = x, bf.neighbor_allreduce(x - RATE * estimate)
        estimate = bf.wait(mixing) + gradient(x) - gradient(before)
    return x


for method in (descent, gradient_tracking):
    error = bf.allgather((method() - solution).norm()).max()
    if bf.rank() == 0:
        print(f"{method.__name__}: error {error:.1e}")
