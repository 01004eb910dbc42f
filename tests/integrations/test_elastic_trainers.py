"""The trainers in a job that may lose ranks. test_trainer_examples.py has a plain loss."""

import json

import pytest

import fork_server
from integrations.test_trainer_examples import output
from standing_job import BFRUN

pytestmark = pytest.mark.integration

#: Rank 0 dies, and comes back as a newcomer. The others slow down until it has.
RESPAWNED = """
import json, os, signal, time
from itertools import chain
from pathlib import Path
import pytest, torch
from torch.utils.data import DataLoader
import bluefog.torch as bf
from bluefog.accelerate import Accelerator

accelerator = Accelerator()
is_newcomer = bf.is_newcomer()
with accelerator.main_process_first():
    model, data = torch.nn.Linear(1, 1), torch.linspace(-1, 1, 64)[:, None]
optimizer = torch.optim.SGD(model.parameters(), 0.2)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.999)
sampler = bf.ElasticSampler(data)
loaders = DataLoader(data, 4, sampler=sampler), DataLoader(range(13), 2, shuffle=True)
model, optimizer, scheduler, training, held_out = accelerator.prepare(
    model, optimizer, scheduler, *loaders
)
with pytest.raises(ValueError, match="needs sampler=bf.ElasticSampler"):
    next(iter(held_out))

def evaluate():
    model.eval()
    numbers = torch.cat([accelerator.gather_for_metrics(it) for it in held_out]).tolist()
    objects = [n for it in held_out for n in accelerator.gather_for_metrics(it.tolist())]
    model.train()
    assert sorted(numbers) == sorted(objects) == list(range(13)), (numbers, objects)

batches, sizes = chain(training), []
for step in bf.steps(10**6, model, optimizer, sampler=sampler, scheduler=scheduler):
    if step == 10 and bf.rank() == 0 and not is_newcomer:
        os.kill(os.getpid(), signal.SIGKILL)
    if step % 5 == 2:
        evaluate()
    x = next(batches)
    accelerator.backward((model(x) - 3 * x).square().mean())
    optimizer.step(); scheduler.step(); optimizer.zero_grad()
    sizes.append(accelerator.reduce(torch.tensor(1)).item())
    if step > 60 and step % 5 == 4 and sizes[-1] == 3:
        break
    time.sleep(0.2 * (step > 60))

accelerator.wait_for_everyone()
accelerator.save_state("saved")
index = accelerator.process_index
padded = accelerator.pad_across_processes(torch.ones(index + 1), pad_first=True)
with accelerator.split_between_processes([*"abc"]) as part:
    facts = dict(
        is_newcomer=is_newcomer, sizes=sorted(set(sizes)), is_main=accelerator.is_main_process,
        steps=step + 1, rate=scheduler.get_last_lr()[0], weight=model.weight.item(), part=part,
        padded=padded.tolist(), mean=accelerator.reduce(torch.tensor(index), "mean").item(),
        has_group=torch.distributed.is_initialized(),
    )
Path(f"rank{bf.rank()}.json").write_text(json.dumps(facts))
"""


def test_accelerate_takes_a_newcomer_in_place_of_rank_0(tmp_path):
    flags = ["-np", "3", "--min-np", "2", "--respawn", "1"]
    output([BFRUN, *flags, *fork_server.python(), "-c", RESPAWNED], tmp_path)
    ranks = [json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in range(3)]
    found = {key: [it[key] for it in ranks] for key in ranks[0]}
    assert found["is_newcomer"] == found["is_main"] == [True, False, False]
    assert found["sizes"] == [[3], [2, 3], [2, 3]]
    assert found["rate"] == [pytest.approx(0.2 * 0.999 ** (3 * found["steps"][1]))] * 3
    assert found["weight"] == [found["weight"][0]] * 3
    assert found["weight"][0] == pytest.approx(3, abs=0.01)
    assert found["part"] == [["a"], ["b"], ["c"]]
    assert found["padded"] == [[0, 0, 1], [0, 1, 1], [1, 1, 1]]
    assert (found["mean"], found["has_group"]) == ([1] * 3, [False] * 3)
    assert (tmp_path / "saved/model.safetensors").exists()


def test_the_other_trainers_refuse_such_a_job(tmp_path):
    code = """if True:
        import pytest
        from bluefog.lightning import GossipStrategy
        from bluefog.transformers import Trainer
        for make in GossipStrategy, Trainer:
            with pytest.raises(RuntimeError, match="cannot outlive a lost rank"):
                make()
            print("refused")
    """
    command = [BFRUN, "-np", "1", "--min-np", "1", *fork_server.python(), "-c", code]
    assert output(command, tmp_path).split() == ["refused"] * 2
