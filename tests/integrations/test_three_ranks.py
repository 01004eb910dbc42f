"""What two ranks cannot show: sums in another order than DDP's, and resuming on other ranks."""

from pathlib import Path

import pytest

import fork_server
from integrations.on_ranks import with_modules
from integrations.test_trainer_examples import output
from standing_job import BFRUN

pytestmark = pytest.mark.integration
ALLREDUCE = {"algorithm": "gradient_allreduce"}


@pytest.mark.ranks(3)
@with_modules("loop_runs")
def test_gradient_allreduce_equals_ddp_to_rounding(runs, common, folder):
    from integrations import lightning_runs, transformers_runs

    def weights(gossip):
        settings = {"gradient_accumulation_steps": 2, "adam_epsilon": 1e-4}
        clipped = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.5, "max_epochs": 3}
        return {
            "Transformers": transformers_runs.trained(folder, None, gossip, **settings).model,
            "Accelerate": runs.AccelerateLoop(gossip, 2).train(3).model,
            "Fabric": runs.FabricLoop(gossip, 2).train(3).model,
            "Lightning": lightning_runs.fitted(folder, gossip, **clipped),
        }

    ddp, ours = weights(None), weights(ALLREDUCE)
    for name, model in ours.items():
        found = common.distance(common.flat(model), common.flat(ddp[name]), f"3 ranks, {name}")
        assert found < 1e-5


def test_a_checkpoint_resumes_on_other_ranks(tmp_path):
    code = f"""if True:
        import sys
        sys.path.append({str(Path(__file__).parents[1])!r})
        from pathlib import Path
        import bluefog.torch as bf
        from integrations import common, loop_runs
        bf.init()
        run = loop_runs.AccelerateLoop({{}})
        if bf.size() == 3:
            assert not common.is_everywhere(run.train().own[0])
            run.model[0].bias.data += bf.rank()
            run.save("saved")
        else:
            run.load("saved")
            saved = common.net()
            saved.load_state_dict(run.saved_weights(Path("saved")))
            assert common.flat(run.model).allclose(common.flat(saved), atol=1e-6)
            run.train()
        run.accelerator.print(int(run.optimizer.state[run.model[0].bias]["step"]))
    """
    steps = [output([BFRUN, "-np", it, *fork_server.python(), "-c", code], tmp_path) for it in "32"]
    assert steps == ["3\n", "7\n"]
