"""Many ranks learn the digits in one process, on a slow network, while one of them dies.

python examples/simulate_digits.py --ranks 256
"""

import argparse
import resource
import time

import torch

import bluefog.torch as bf
from train_digits import BATCH_SIZE, Digits, accuracy, learn, load_data, make_model, make_optimizer


def program(data: Digits, test: Digits, steps: int) -> float:
    bf.init()
    own = data.select(torch.arange(bf.rank(), len(data.labels), bf.size()))
    model = make_model()
    optimizer = bf.GossipOptimizer(make_optimizer(model), model)
    for _ in range(steps):
        learn(model, optimizer, own.select(torch.randint(len(own.labels), [BATCH_SIZE])))
    with bf.averaged(model):
        return accuracy(model, test)


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--ranks", type=int, default=16)
parser.add_argument("--steps", type=int, default=60)
options = parser.parse_args()

torch.manual_seed(0)
start = time.process_time()
results = bf.simulate(
    options.ranks, program, *load_data(), options.steps, latency=0.02, bandwidth=1e8, deaths={1: 2}
)
print(f"accuracy {results[0]:.3f} after {results.seconds:.1f} simulated seconds")
print(f"rank 0 sent {results.bytes_sent[0] / 1e6:.1f} MB, and ranks {results.dead} died")
memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
print(f"that took {time.process_time() - start:.0f} s of processor time, and {memory / 1e9:.2f} GB")
