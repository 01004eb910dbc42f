"""Cells that train, on the CPU and on the stand-ins for GPUs, or that print a lot."""

import gpus
import pytest
from bfrun_harness import wait_until

from notebook.ibfrun_harness import cell, ibfrun, started

pytestmark = pytest.mark.thorough


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    with started(folder, 3, env=gpus.environment()) as (job, client):
        yield job, client
        assert ibfrun(folder, "stop") == (0, "", "")
        assert job.finish()[0] == 0


@pytest.fixture
def client(cluster):
    code = "import os, bluefog.numpy as bf; bf.shutdown(); bf.init(); rank = bf.rank()"
    assert cell(cluster[1], code) == [""] * 3
    return cluster[1]


TRAINING = """
    import torch
    import bluefog.torch as bft
    model = torch.nn.Linear(2, 1)
    def wrap():
        return bft.GossipOptimizer(torch.optim.SGD(model.parameters(), 0.1), model, algorithm={!r})
    def train(steps, fail_at=None):
        for step in range(steps):
            optimizer.zero_grad()
            model(torch.ones(2)).square().sum().backward()
            assert step != fail_at
            optimizer.step()
"""


@pytest.mark.parametrize(
    "algorithm", ["adapt_then_combine", "adapt_with_combine", "gradient_allreduce", "push_sum"]
)
def test_training_goes_on_after_ranks_stopped_at_different_steps(client, algorithm):
    assert cell(client, TRAINING.format(algorithm)) == [""] * 3
    # Only some ranks make this wrapper.
    assert all("AssertionError" in it for it in cell(client, "assert rank; wrap(); bf.barrier()"))
    assert cell(client, "optimizer = wrap()") == [""] * 3
    for step in (5, 6):
        results = cell(client, f"train(10**9, fail_at={step} if rank == 1 else None)")
        assert all("AssertionError" in result for result in results)
    code = """
        bft.broadcast_parameters(model.state_dict(), 0)
        for _ in range(60): train(1); bf.barrier()
        print(model(torch.ones(2)).abs().item() < 1e-3); optimizer.unregister_window()
    """
    assert cell(client, code) == ["True"] * 3


def test_output_is_kept_by_no_process_of_the_cluster(cluster, client):
    def memory():
        return sum(process.memory_info().rss for process in cluster[0].processes())

    code = """
        for _ in range(20): print('.' * 100_000, flush=True); os.write(2, b'.' * 10_000)
    """
    for turn in range(25):
        if turn == 5:
            before = memory()
        assert all(len(text) >= 2_000_000 for text in cell(client, code))
        client.purge_local_results("all")
    # 120 MB have been printed since.
    wait_until(lambda: memory() - before < 40e6)


def test_engines_survive_an_error_of_nccl_and_train_on(client):
    prelude = "import stand_in; from training_script import *; train(3); optimizer.synchronize()"
    assert cell(client, prelude) == [""] * 3
    for function in ("ncclRecv", "ncclGroupEnd", "async"):
        code = f"""
            if bf.rank() == 1: stand_in.inject({function!r}, 5, skip=3)
            train(10**9)
        """
        for result in cell(client, code):
            assert "returned 5 (invalid usage" in result
        code = """
            before = stand_in.counts()["nccl_bytes_sent"]
            print(train(30).item() < 1e-6, stand_in.counts()["nccl_bytes_sent"] - before)
            optimizer.synchronize()
        """
        # In each period of the default schedule, the ranks send 2, 3 and 1 models of 12 bytes,
        # and as many trackers of 68.
        assert cell(client, code) == ["True 1600", "True 2400", "True 800"]
    assert cell(client, "print(stand_in.violations())") == ["[]"] * 3
