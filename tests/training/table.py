"""The table of training loops by algorithms."""

import warnings

import torch

import bluefog.torch as bf
from training import loops_of_models, loops_of_optimizers, loops_of_scripts  # noqa: F401
from training.jobs import RealJob, simulate
from training.loops import LOOPS
from training.recipes import RECIPES

#: For the dtypes that are less precise than float64.
TOLERANCES = {torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
MIXED_AND_CLIPPED = "mixed_dtypes", "clipped_gossip"


def check(loop, algorithm):
    """Run one cell of the table on this rank. Rank 0 compares all with the simulation."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = LOOPS[loop](RealJob(RECIPES[algorithm], bf.rank(), bf.size()))
    complaints = [str(each.message) for each in caught if each.category is UserWarning]
    assert not complaints, complaints
    results = bf.allgather_object(model.state_dict())
    if bf.rank() == 0:
        models = simulate(LOOPS[loop], RECIPES[algorithm], bf.size())
        # Under clipping, the norm of the whole model carries the rounding of one dtype to all.
        is_rough = loop.startswith("autocast") or (loop, algorithm) == MIXED_AND_CLIPPED
        least = TOLERANCES[torch.float16] * is_rough
        for rank, (result, model) in enumerate(zip(results, models, strict=True)):
            for name, expected in model.state_dict().items():
                tolerance = max(TOLERANCES.get(expected.dtype, 1e-11), least)
                torch.testing.assert_close(
                    {f"{name} on rank {rank}": result[name]},
                    {f"{name} on rank {rank}": expected},
                    rtol=tolerance,
                    atol=tolerance,
                )
