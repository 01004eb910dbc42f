"""SlowMo (arXiv 1910.00643) as an algorithm of your own: bfrun -np 4 python own_algorithm.py"""

import torch

import bluefog.torch as bf


class SlowMo(bf.algorithms.Algorithm):
    def step(self, step: bf.algorithms.Step) -> None:
        anchors, momenta = step.state("anchor", torch.clone), step.state("momentum")
        step.adapt()
        step.combine()
        if step.is_due and step.round % 4 == 3:
            step.average()
            for x, anchor, momentum in zip(step.parameters(), anchors, momenta, strict=True):
                momentum.mul_(0.5).add_(anchor - x)
                x.copy_(anchor.sub_(momentum))


bf.init()
model = torch.nn.ParameterList([torch.zeros((), dtype=torch.float64)])
optimizer = bf.GossipOptimizer(torch.optim.SGD(model, lr=0.05), model, algorithm=SlowMo())
for _ in range(200):
    optimizer.zero_grad()
    (model[0] - bf.rank()).square().backward()  # Each rank pulls towards its own number.
    optimizer.step()
print(f"rank {bf.rank()} has {model[0].item():.6f} and the optimum is {(bf.size() - 1) / 2}")
