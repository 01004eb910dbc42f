"""Training gives what the algorithm's equations give, whatever the loop does.

A loop tests the wrapper, so it runs under one algorithm for each path through the wrapper. An
algorithm runs in the loops that can reach its own code.
"""

import pytest

from bluefog.torch.algorithms import ALGORITHMS
from training.recipes import RANKS_PER_MACHINE, RECIPES
from training.table import LOOPS, check

MACHINES = {"BLUEFOG_NODES_PER_MACHINE": str(RANKS_PER_MACHINE)}
SMALL_BUCKETS = MACHINES | {"BLUEFOG_FUSION_THRESHOLD": "100"}

#: The algorithms that hook into the forward or backward pass, or change the gradients.
WITH_HOOKS = [
    "drift_corrected",  # Adds a correction to the gradients, and exchanges after the inner step.
    "adapt_with_combine",  # Starts its exchange at the forward pass.
    "gradient_allreduce",  # Exchanges from gradient hooks.
]
#: One algorithm for each other path through the wrapper.
OTHER_PATHS = [
    "exact_diffusion",  # Keeps tensors from step to step.
    "push_sum",  # Uses windows.
    "choco",  # Compresses.
]

#: The plain loop, around each of torch's optimizers.
OF_OPTIMIZERS = [name for name in LOOPS if name.startswith("optimizer-")]
#: Loops that take seconds to compile, or that fork workers. Only hooks can notice either.
SLOW = [name for name in LOOPS if name.startswith(("compiled", "data_loader"))]
OTHER_LOOPS = [name for name in LOOPS if name not in OF_OPTIMIZERS + SLOW]
#: One loop for each thing that an algorithm's own code must cope with.
FOR_ALGORITHMS = [
    "accumulation-both",  # Steps that do not exchange.
    "add_param_group",
    "broadcasting_after_wrapping",  # All ranks overwrite the parameters.
    "closure-accumulating",  # A closure decides whether the step exchanges.
    "frozen_and_thawed_midway-set_to_none",  # The set of parameters changes.
    "gan-freezing_and_clamping",  # Each rank changes the parameters between steps.
    "grad_scaler-unscale",  # One rank skips its inner step.
    "lbfgs-plain",  # The inner step evaluates the loss several times.
    "mixed_dtypes",
    "odd_layouts",
    "resuming-between_exchanges",  # Its state is saved and loaded.
    "scheduler-both",  # The learning rate changes.
    "sparse_adam-plain",
    "tied-one_memory",
    "unused-on_some_ranks",  # Gradients are missing.
]
#: Loops that change the buckets, or in which backward completes them in an unusual order.
WHERE_BUCKETS_MATTER = [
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


def test_every_algorithm_has_its_equations():
    assert set(ALGORITHMS) <= set(RECIPES)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("algorithm", WITH_HOOKS)
@pytest.mark.parametrize("loop", OTHER_LOOPS)
def test_each_loop(loop, algorithm):
    check(loop, algorithm)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("loop", OF_OPTIMIZERS)
# The second changes the inner optimizer's momentum.
@pytest.mark.parametrize("algorithm", ["drift_corrected", "quasi_global_momentum"])
def test_each_inner_optimizer(loop, algorithm):
    check(loop, algorithm)


@pytest.mark.ranks(1, 3, thorough=(2, 5), env=MACHINES)
@pytest.mark.parametrize("algorithm", RECIPES)
def test_each_algorithm(algorithm):
    check("unused-on_some_ranks", algorithm)


@pytest.mark.ranks(3, env=SMALL_BUCKETS)
@pytest.mark.parametrize("algorithm", WITH_HOOKS)
@pytest.mark.parametrize("loop", WHERE_BUCKETS_MATTER)
def test_hooks_with_many_buckets(loop, algorithm):
    check(loop, algorithm)


@pytest.mark.thorough
@pytest.mark.ranks(2)
@pytest.mark.parametrize("algorithm", WITH_HOOKS)
@pytest.mark.parametrize("loop", SLOW)
def test_each_slow_loop(loop, algorithm):
    check(loop, algorithm)


@pytest.mark.thorough
@pytest.mark.ranks(2)
@pytest.mark.parametrize("algorithm", OTHER_PATHS)
@pytest.mark.parametrize("loop", [name for name in OTHER_LOOPS if name not in FOR_ALGORITHMS])
def test_each_other_path_in_each_loop(loop, algorithm):
    check(loop, algorithm)


@pytest.mark.thorough
@pytest.mark.ranks(3, env=SMALL_BUCKETS)
@pytest.mark.parametrize("algorithm", [name for name in RECIPES if name not in WITH_HOOKS])
@pytest.mark.parametrize("loop", FOR_ALGORITHMS)
def test_each_other_algorithm_in_hard_loops(loop, algorithm):
    check(loop, algorithm)
