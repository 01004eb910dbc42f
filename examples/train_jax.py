"""JAX models that each see a few of the ten digits learn all ten, by gossip.

bfrun -np 4 python examples/train_jax.py
"""

from typing import Any

import jax
import numpy as np
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import bluefog.jax as bf

bf.init()
pixels, labels = load_digits(return_X_y=True)
x, test_x, y, test_y = train_test_split(pixels / 8 - 1, labels, test_size=360, random_state=0)
own = np.flatnonzero(y % bf.size() == bf.rank() % 10)
random = np.random.default_rng(bf.rank())

params = [random.normal(0, 0.1, shape) for shape in [(64, 64), (64,), (64, 10)]]
params = bf.broadcast(params, 0)
# The wrapper averages with a neighbour in each step.
optimizer = bf.gossip(optax.adam(3e-3))


def logits(params: Any, x: Any) -> Any:
    hidden, bias, output = params
    return jax.nn.relu(x @ hidden + bias) @ output


@jax.jit
def step(params: Any, state: Any, x: Any, y: Any) -> Any:
    def loss(params: Any) -> Any:
        return optax.softmax_cross_entropy_with_integer_labels(logits(params, x), y).mean()

    updates, state = optimizer.update(jax.grad(loss)(params), state, params)
    return optax.apply_updates(params, updates), state


state = optimizer.init(params)
for _ in range(300):
    batch = random.choice(own, 32)
    params, state = step(params, state, x[batch], y[batch])

mean = bf.allreduce(params)
if bf.rank() == 0:
    accuracy = (logits(mean, test_x).argmax(axis=1) == test_y).mean()
    print(f"accuracy {accuracy:.3f} of the averaged model, on {len(test_y)} held-out images")
