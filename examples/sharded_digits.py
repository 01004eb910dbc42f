"""FSDP2 shards the model over each pair of ranks, and the pairs gossip.

bfrun -np 4 python examples/sharded_digits.py
"""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import bluefog.torch as bf
from train_digits import (
    BATCH_SIZE,
    accuracy,
    learn,
    load_data,
    make_model,
    make_optimizer,
    share_of,
)

bf.init()
dist.init_process_group("gloo", rank=bf.rank(), world_size=bf.size())
mesh = init_device_mesh("cpu", (bf.size() // 2, 2), mesh_dim_names=("replica", "shard"))

torch.manual_seed(0)
data, test = load_data()
own = share_of(data, bf.alive_ranks())
model = make_model()
fully_shard(model, mesh=mesh["shard"])
optimizer = bf.GossipOptimizer(make_optimizer(model), model)
for _ in range(150):
    learn(model, optimizer, own.select(torch.randint(len(own.labels), [BATCH_SIZE])))

with bf.averaged(model):
    score = accuracy(model, test)
if bf.rank() == 0:
    print(f"accuracy {score:.3f}")
dist.destroy_process_group()
