"""A run that goes on from a checkpoint equals one that never stopped."""

import bfrun_harness
import gpus
import pytest
import torch
from torch import nn

import bluefog.torch as bf
from bluefog.common.util import env
from checkpoints.runs import Run, assert_same, filled, refused
from fork_server import forked
from operands import TWO_PER_MACHINE
from training.recipes import RECIPES

PATTERNS = {
    "plain": {"inner": "adam"},
    "local_steps": {"inner": "sgd", "every": 3},
    "accumulation": {"inner": "adam", "every": 2, "passes_per_step": 2},
}


@pytest.mark.ranks(3, env=TWO_PER_MACHINE)
@pytest.mark.parametrize(
    ("algorithm", "pattern"),
    [
        *((name, "accumulation") for name in RECIPES),
        *(pytest.param(name, "local_steps", marks=pytest.mark.thorough) for name in RECIPES),
        # These differ when every step exchanges: something is in flight at the save.
        *((name, "plain") for name in ("adapt_with_combine", "overlap_gradient_push", "push_sum")),
        ("drift_corrected", "plain"),
        ("one_bit_gossip", "plain"),
    ],
)
def test_a_resumed_run_is_the_same_bit_for_bit(tmp_path, algorithm, pattern):
    def new(seed):
        return Run(seed, RECIPES[algorithm].wrap, **PATTERNS[pattern])

    expected = new(0).train(until=14).state()
    saved = new(0).train(until=7)
    saved.save(tmp_path)
    assert_same(saved.train(until=14).state(), expected)
    assert_same(new(1).load(tmp_path).train(until=14).state(), expected)
    # Back in time, from the middle of another step.
    assert_same(saved.train(until=17).load(tmp_path).train(until=14).state(), expected)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("algorithm", ["adapt_with_combine", "gradient_allreduce", "push_sum"])
def test_saving_and_loading_between_backward_and_step(tmp_path, algorithm):
    def halfway(run):
        run.model(torch.randn(4, 3)).sum().backward()
        return run

    def finished(run):
        run.optimizer.step()
        return run.train(until=8).model.state_dict()

    # By now adapt_with_combine has an exchange under way.
    run = halfway(Run(0, RECIPES[algorithm].wrap, "sgd").train(until=4))
    run.save(tmp_path)
    expected = {name: tensor.clone() for name, tensor in finished(run).items()}
    # gradient_allreduce takes the mean of the mean gradients, which may round.
    compare = torch.testing.assert_close if algorithm == "gradient_allreduce" else assert_same
    compare(dict(finished(halfway(run).load(tmp_path))), expected)


@pytest.mark.thorough
def test_fresh_processes_resume_bit_for_bit(tmp_path, pytestconfig):
    program = f"""
        sys.path.insert(0, {str(pytestconfig.rootpath / "tests")!r})
        import bluefog.torch as bf
        assert "safetensors" not in sys.modules
        from checkpoints.runs import Run, assert_same
        bf.init()
        options = dict(every=2, passes_per_step=2)
        if sys.argv[1] == "first":
            Run(0, **options).load("saved").train(until=5).save("saved")
        else:
            resumed = Run(1, **options).load("saved").train(until=12).state()
            assert_same(resumed, Run(0, **options).train(until=12).state())
    """
    for turn in ("first", "second"):
        arguments = [*bfrun_harness.python(2, program), turn]
        # One new interpreter is enough for the two runs to differ in hash seed and addresses.
        arguments = forked(arguments) if turn == "first" else arguments
        # torch would leave this folder in TMPDIR, which the harness checks.
        env = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
        status, _, errors = bfrun_harness.run(tmp_path, arguments, env=env)
        assert status == 0, errors


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    ("name", "options"),
    [("NAdam", {}), ("ASGD", {}), ("LBFGS", {"max_iter": 2}), ("AdamW", {"fused": True})],
)
def test_lists_of_models_and_plain_optimizers_resume(tmp_path, name, options):
    def new(seed):
        torch.manual_seed(seed + bf.rank())
        conv = nn.Conv2d(2, 3, 2).double().to(memory_format=torch.channels_last)
        tied = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)).double()
        tied[1].weight = tied[0].weight
        if name == "LBFGS":
            conv.to(memory_format=torch.contiguous_format)
        return [conv, tied], [
            getattr(torch.optim, name)(model.parameters(), 0.01, **options)
            for model in (conv, tied)
        ]

    def train(models, optimizers):
        for _ in range(3):
            inputs = torch.randn(2, 2, 3, 2).double()
            for model, optimizer in zip(models, optimizers, strict=True):

                def closure(model=model, optimizer=optimizer, inputs=inputs):
                    optimizer.zero_grad()
                    loss = model(inputs).square().mean()
                    loss.backward()
                    return loss

                optimizer.step(closure)
        return [each.state_dict() for each in models + optimizers]

    train(*(saved := new(0)))
    bf.save_checkpoint(tmp_path, *saved)
    expected = train(*saved)
    resumed = new(9)
    assert bf.load_checkpoint(tmp_path, *resumed) == {}
    assert_same(train(*resumed), expected)


@pytest.mark.ranks(3)
def test_no_checkpoint_gives_none_and_makes_nothing(tmp_path):
    for folder in (tmp_path, tmp_path / "absent"):
        assert bf.load_checkpoint(folder, filled(0), None) is None
    assert not list(tmp_path.iterdir())


@pytest.mark.ranks(3)
def test_models_load_alone_lazily_compiled_or_under_a_plain_optimizer(tmp_path):
    model = filled(bf.rank())
    optimizer = bf.GossipOptimizer(torch.optim.SGD(model.parameters(), 0.25), model)
    bf.save_checkpoint(str(tmp_path / "a" / "b"), model, optimizer)
    lazy, inner, plain = nn.LazyLinear(1, dtype=torch.float64), filled(9), filled(9)
    sgd = torch.optim.SGD(plain.parameters(), 1)
    for given in [(lazy, None), (torch.compile(inner, backend="eager"), None), (plain, sgd)]:
        bf.load_checkpoint(tmp_path / "a" / "b", *given)
    for loaded in (lazy, inner, plain):
        assert_same(loaded.state_dict(), model.state_dict())
    assert sgd.param_groups[0]["lr"] == 0.25


def on_windows(value, algorithm):
    model = filled(value)
    inner = torch.optim.SGD(model.parameters())
    return model, bf.GossipOptimizer(inner, model, algorithm=algorithm, broadcast=False)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("has_windows", [True, False])
def test_push_sum_keeps_the_mass_that_waits_in_slots(tmp_path, has_windows):
    model, optimizer = on_windows([9, 0, 3][bf.rank()], "push_sum")
    # Most of rank 0's mass is now in the others' slots.
    for _ in range(3 * (bf.rank() == 0)):
        optimizer.step()
    bf.save_checkpoint(tmp_path, model, optimizer)
    other, its_optimizer = on_windows(100, "push_sum")
    if not has_windows:
        its_optimizer.unregister_window()
    elif bf.rank() == 1:
        its_optimizer.step()
    bf.load_checkpoint(tmp_path, other, its_optimizer)
    for each, wrapper in [(model, optimizer), (other, its_optimizer)]:
        wrapper.force_barrier = True
        for _ in range(3):
            wrapper.step()
        assert each.bias.item() == pytest.approx(4)


@pytest.mark.ranks(3)
def test_push_sums_weights_follow_their_parameters_into_other_buckets(tmp_path):
    def new(threshold):
        bf.shutdown()
        with env(BLUEFOG_FUSION_THRESHOLD=threshold):
            bf.init()
        return on_windows([9, 0, 3][bf.rank()], "push_sum")

    model, optimizer = new("1000")
    for _ in range(3 * (bf.rank() == 0)):
        optimizer.step()
    bf.save_checkpoint(tmp_path, model, optimizer)
    [p] = optimizer.state_dict()["gossip"]["p"]
    model, optimizer = new("8")
    bf.load_checkpoint(tmp_path, model, optimizer)
    assert optimizer.state_dict()["gossip"]["p"] == [p, p]

    state = optimizer.state_dict()
    state["gossip"]["p"] = [0.5, 1]
    optimizer.load_state_dict(state)
    bf.save_checkpoint(tmp_path, model, optimizer)
    with refused("different push-sum weights now share a bucket"):
        bf.load_checkpoint(tmp_path, *new("1000"))


@pytest.mark.ranks(3)
@pytest.mark.parametrize("algorithm", ["win_put", "pull_get", "push_sum"])
def test_nothing_from_before_the_load_is_mixed_in(tmp_path, algorithm):
    bf.save_checkpoint(tmp_path, *on_windows(1, algorithm))
    model, optimizer = on_windows(100, algorithm)
    optimizer.step()
    optimizer.step()
    bf.load_checkpoint(tmp_path, model, optimizer)
    if bf.rank() == 0:
        optimizer.step()
    bf.barrier()
    assert model.bias.item() == pytest.approx(1)
    bf.win_free()
    bf.save_checkpoint(tmp_path, model, optimizer)


@pytest.mark.cuda
@pytest.mark.ranks(3)
@pytest.mark.parametrize("algorithm", ["adapt_then_combine", "push_sum"])
def test_a_run_on_a_gpu_resumes(tmp_path, algorithm):
    def new(seed):
        torch.manual_seed(seed + bf.rank())
        model = nn.Sequential(nn.Dropout(), nn.Linear(8, 1)).to(gpus.device())
        return model, RECIPES[algorithm].wrap(torch.optim.Adam(model.parameters()), model)

    def train(model, optimizer):
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.randn(4, 8, device=gpus.device())).square().mean().backward()
            optimizer.step()
        return model.state_dict()

    train(*(saved := new(0)))
    extra = {"best": torch.ones(2, device=gpus.device())}
    bf.save_checkpoint(tmp_path, *saved, **extra)
    expected = train(*saved)
    assert_same(bf.load_checkpoint(tmp_path, *(resumed := new(9))), extra)
    assert_same(train(*resumed), expected)
