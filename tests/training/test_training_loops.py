"""Every loop under every algorithm gives what the equations give."""

import pytest

from bluefog.torch.algorithms import ALGORITHMS
from training.recipes import RANKS_PER_MACHINE, RECIPES
from training.table import LOOPS, check

MACHINES = {"BLUEFOG_NODES_PER_MACHINE": str(RANKS_PER_MACHINE)}
#: The loops in which the number of ranks, or of buckets, is most likely to matter.
PART = [
    "accumulation-both",
    "attention",
    "checkpointing-reentrant",
    "frozen_and_thawed_midway-set_to_none",
    "grad_scaler-unscale",
    "mixed_dtypes",
    "odd_layouts",
    "optimizer_per_head",
    "resuming-between_exchanges",
    "tied-one_memory",
    "unused-on_some_ranks",
]


def test_every_algorithm_has_a_row():
    assert set(ALGORITHMS) <= set(RECIPES)


@pytest.mark.ranks(3, env=MACHINES)
@pytest.mark.parametrize("algorithm", RECIPES)
@pytest.mark.parametrize("loop", LOOPS)
def test_loop(loop, algorithm):
    check(loop, algorithm)


@pytest.mark.ranks(1, 2, 5, env=MACHINES)
@pytest.mark.parametrize("algorithm", RECIPES)
@pytest.mark.parametrize("loop", PART)
def test_loop_at_other_sizes(loop, algorithm):
    check(loop, algorithm)


@pytest.mark.ranks(3, env=MACHINES | {"BLUEFOG_FUSION_THRESHOLD": "100"})
@pytest.mark.parametrize("algorithm", RECIPES)
@pytest.mark.parametrize("loop", PART)
def test_loop_in_small_buckets(loop, algorithm):
    check(loop, algorithm)
