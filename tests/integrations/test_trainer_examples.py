"""The trainers' examples, under each launcher."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import fork_server
from manual import pages
from standing_job import BFRUN

EXAMPLES = Path(__file__).parents[2] / "examples"
TORCHRUN = [BFRUN.with_name("torchrun"), "--nproc-per-node=2", "--local-addr=127.0.0.1"]
TORCHRUN += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]

each_launcher = pytest.mark.parametrize(
    "launcher", ["bfrun", pytest.param("torchrun", marks=pytest.mark.integration)]
)


def output(command, folder):
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1", "TMPDIR": str(folder)}
    job = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=240)
    assert job.returncode == 0, job.stderr
    return job.stdout


def run(script, launcher, folder):
    start = TORCHRUN if launcher == "torchrun" else [BFRUN, "-np", "2", *fork_server.python()]
    return output([*start, EXAMPLES / script], folder)


def loss(printed):
    """Only one rank prints it."""
    [figure] = re.findall(r"held-out loss (\S+)", printed)
    return float(figure)


@each_launcher
def test_transformers(launcher, tmp_path):
    printed = run("train_transformers.py", launcher, tmp_path)
    assert loss(printed) < 0.2
    assert "after 5, 6 comes 7" in printed


@each_launcher
def test_accelerate(launcher, tmp_path):
    printed = run("train_accelerate.py", launcher, tmp_path)
    assert loss(printed) < 1e-4
    assert "on 100 samples" in printed
    assert (tmp_path / "out/accelerate/model.safetensors").exists()


@each_launcher
def test_lightning(launcher, tmp_path):
    printed = run("train_lightning.py", launcher, tmp_path)
    assert loss(printed) < 1e-4
    assert "the saved model's is 0.0000" in printed


@pytest.mark.thorough
@each_launcher
def test_fabric(launcher, tmp_path):
    assert loss(run("train_fabric.py", launcher, tmp_path)) < 1e-4
    assert (tmp_path / "out/fabric/final.ckpt.gossip").is_dir()


@pytest.mark.thorough
def test_accelerate_outlives_rank_0(tmp_path):
    start = [BFRUN, "-np", "3", "--min-np", "2", *fork_server.python()]
    printed = output([*start, EXAMPLES / "spot_accelerate.py"], tmp_path)
    assert loss(printed) < 1e-4
    assert "on 100 samples" in printed
    assert "rank 1 is the main one of 2" in printed


@pytest.mark.integration
@pytest.mark.parametrize("devices", [1, 2])
def test_lightning_starts_the_ranks_itself(devices, tmp_path):
    source = (EXAMPLES / "train_lightning.py").read_text()
    source = source.replace("max_epochs=2", f"max_epochs=2, devices={devices}")
    source += "    import bluefog.torch as bf; print(bf.size(), 'ranks', bf.bytes_sent() > 0)"
    (tmp_path / "train.py").write_text(source)
    printed = output([sys.executable, "train.py"], tmp_path)
    assert loss(printed) < 1e-4
    assert f"{devices} ranks {devices > 1}" in printed


@pytest.mark.integration
def test_a_last_save_pretrained_is_not_lost_when_the_other_ranks_have_ended(tmp_path):
    code = """if True:
        import pytest, torch
        from bluefog.accelerate import Accelerator

        class Model(torch.nn.Linear):
            def save_pretrained(self, path):
                torch.save(self.state_dict(), path)

        accelerator, model = Accelerator(), Model(1, 1)
        model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
        optimizer.step()
        if accelerator.is_main_process:
            with pytest.warns(UserWarning, match="not the mean"):
                model.save_pretrained("saved")
        accelerator.end_training()
    """
    output([BFRUN, "-np", "2", *fork_server.python(), "-c", code], tmp_path)
    assert (tmp_path / "saved").exists()


def test_the_manuals_changed_lines_are_in_the_examples():
    blocks = pages.blocks("text", pages=["docs/trainers.md"])
    added = [it for block in blocks for it in re.findall(r"^\+ *(.+)", block.text, re.M)]
    sources = [it.read_text() for it in EXAMPLES.glob("*.py")]
    assert added
    assert [line for line in added if not any(line in source for source in sources)] == []
