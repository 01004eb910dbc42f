"""Real ranks that raise, are killed or freeze, with and without --min-np."""

import signal
import textwrap

import gpus
import pytest
from bfrun_harness import Job, python, run

from faults import random_faults
from fork_server import forked
from rank_programs import IMPORTS

each_signal = pytest.mark.parametrize(
    "number", [signal.SIGKILL, signal.SIGSTOP], ids=["kill", "stop"]
)

#: Those on which a job can survive a loss.
each_link = pytest.mark.parametrize(
    "env", [{"BLUEFOG_TRANSPORT": name} for name in ("auto", "tcp")], ids=["auto", "tcp"]
)


def program(ranks, flags, code):
    return [*flags.split(), *python(ranks, IMPORTS + "bf.init()\n" + textwrap.dedent(code))]


@each_link
@each_signal
@pytest.mark.parametrize("survives", [False, True], ids=["ends", "survives"])
def test_a_signal_at_a_random_moment(tmp_path, env, number, survives):
    seed = len(env["BLUEFOG_TRANSPORT"]) + number
    variables = env | {"BLUEFOG_TIMEOUT": str(random_faults.TIMEOUT)}
    with Job(tmp_path, random_faults.arguments(seed, survives), env=variables) as job:
        (random_faults.check_survival if survives else random_faults.check_stop)(job, seed, number)


@pytest.mark.parametrize(
    ("ending", "status", "cause"),
    [
        ("1 / 0", 1, "rank 1 exited with code 1"),
        ("sys.exit(7)", 7, "rank 1 exited with code 7"),
        ("os._exit(0)", 1, "rank 1 exited with code 0, but without waiting for the others"),
    ],
)
def test_peers_hear_which_rank_has_ended_the_job_and_where_they_were(
    tmp_path, ending, status, cause
):
    code = f"""
        bf.barrier()
        if rank == 1:
            wait_for("waiting0", "waiting2")
            {ending}
        try:
            mark(f"waiting{{rank}}")
            bf.allreduce(np.ones(1), name="loss")
        except bf.PeerLostError as error:
            print(str(error).replace(str(sys._getframe().f_lineno - 2), "LINE"))
            raise
    """
    found, output, errors = run(tmp_path, program(3, "", code))
    assert found == status
    assert sorted(output.splitlines()) == [
        f'allreduce "loss" on rank {rank}: {cause} (at <string>:LINE)' for rank in (0, 2)
    ]
    assert [line for line in errors.splitlines() if line.startswith("error:")] == [
        f"error: {cause}"
    ]


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("flags", "call"), [("", "barrier"), ("", "join"), ("--min-np 1", "barrier")]
)
def test_a_rank_that_is_stuck_in_its_own_code_is_named_and_not_survived(tmp_path, flags, call):
    code = f"time.sleep(600) if rank == 1 else bf.{call}()"
    status, _, errors = run(tmp_path, program(2, flags, code), env={"BLUEFOG_TIMEOUT": "0.5"})
    assert status == 1
    assert "for rank 1, which is computing" in errors
    assert errors.splitlines()[-2] == "error: rank 1 kept rank 0 waiting for a call"


def test_a_job_goes_on_while_enough_ranks_live_and_no_longer(tmp_path):
    code = """
        for step in range(4):
            if rank == step:
                raise SystemExit(10 + rank)
            print(step, bf.allreduce(np.ones(1), average=False)[0], bf.rank() == rank, bf.size())
    """
    status, output, errors = run(tmp_path, program(4, "--min-np 2", code))
    assert status == 12
    assert sorted(output.splitlines()) == ["0 3.0 True 4"] * 3 + ["1 2.0 True 4"] * 2
    assert errors.splitlines() == [
        "notice: rank 0 exited with code 10; going on with 3 ranks",
        "notice: rank 1 exited with code 11; going on with 2 ranks",
        "notice: the job went on without 2 of 4 ranks: rank 0 exited with code 10; "
        "rank 1 exited with code 11",
        "error: rank 2 exited with code 12",
        "cause: that leaves 1 rank, but the job needs 2 (--min-np)",
    ]


@each_link
def test_min_np_changes_nothing_while_all_live(tmp_path, env):
    code = "print(bf.allreduce(np.ones(1), False)[0], bf.alive_ranks())"
    assert run(tmp_path, program(2, "--min-np 1", code), env=env) == (0, "2.0 [0, 1]\n" * 2, "")


def test_a_dead_ranks_mutex_is_released_and_its_window_bridged(tmp_path):
    code = """
        bf.set_topology(bf.RingGraph(3, connect_style=2))
        x = np.array([float(rank)])
        bf.win_create(x, "w")
        if rank == 1:
            with bf.win_mutex("w"):
                bf.barrier()
                os.kill(os.getpid(), signal.SIGKILL)
        bf.barrier()
        with bf.win_mutex("w", for_self=True):
            pass
        bf.barrier()
        # Nothing has come yet from the new neighbour, nor does the dead one's slot count.
        assert bf.in_neighbor_ranks() == [2 - rank]
        assert bf.win_update("w", clone=True) == rank
        bf.barrier()
        bf.win_put(x, "w")
        bf.barrier()
        print(bf.win_update("w")[0], bf.win_free())
    """
    status, output, errors = run(tmp_path, program(3, "--min-np 2", code))
    assert (status, output) == (0, "1.0 True\n" * 2), errors


def test_a_broadcast_whose_root_has_died_raises_on_all_and_changes_nothing(tmp_path):
    code = """
        x = np.full(100_000, rank)
        if rank == 0:
            os.abort()
        try:
            bf.broadcast_(x, 0)
        except bf.PeerLostError as error:
            print("needs rank 0" in str(error), (x == rank).all(), bf.join() > 0)
    """
    status, output, errors = run(tmp_path, program(3, "--min-np 2", code))
    assert (status, output) == (0, "True True True\n" * 2), errors


def test_a_rank_that_goes_on_alone_is_waited_for_and_named(tmp_path):
    status, _, errors = run(
        tmp_path, program(2, "", "time.sleep(2 * rank)"), env={"BLUEFOG_TIMEOUT": "1"}
    )
    assert status == 0
    assert "rank 0 has ended, and has waited 500ms for rank 1, which is computing" in errors


def test_a_loss_is_the_cause_if_a_call_then_needs_that_rank(tmp_path):
    code = "rank or sys.exit(9); bf.broadcast(np.ones(1), 0)"
    status, _, errors = run(tmp_path, program(2, "--min-np 1", code))
    assert (status, errors.splitlines()[-2:]) == (
        9,
        ["error: rank 0 exited with code 9", "cause: rank 1 made a call that cannot do without it"],
    )


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("flags", "ending", "status", "cause"),
    [
        ("", "sys.exit(0)", 1, "rank 0 left rank 1 waiting for a call"),
        ("", "time.sleep(600)", 1, "rank 0 kept rank 1 waiting for a call"),
        ("--min-np 1", "time.sleep(600)", 1, "rank 0 kept rank 1 waiting for a call"),
        ("--min-np 1", "sys.exit(9)", 9, "rank 0 exited with code 9"),
    ],
)
def test_a_follower_that_is_slow_to_exit_is_not_the_cause(tmp_path, flags, ending, status, cause):
    code = f"""
        import atexit
        rank or {ending}
        atexit.register(time.sleep, 600)
        bf.broadcast(np.ones(1), 0)
    """
    env = {"BLUEFOG_TIMEOUT": "2"} if "sleep" in ending else {}
    found, _, errors = run(tmp_path, program(2, f"{flags} --grace-period 1", code), env=env)
    named = [line for line in errors.splitlines() if line.startswith("error:")]
    assert (found, named) == (status, [f"error: {cause}"])


def test_a_rank_that_has_caught_a_loss_is_no_follower_when_it_fails_by_itself(tmp_path):
    code = """
        rank or sys.exit(9)
        try:
            bf.broadcast(np.ones(1), 0)
        except bf.PeerLostError:
            pass
        assert rank == 2
        print(bf.allgather_object(rank))
    """
    assert run(tmp_path, program(3, "--min-np 1", code))[:2] == (0, "[2]\n")


def test_a_rank_that_raises_and_cannot_exit_is_removed(tmp_path):
    code = """
        import threading
        if rank == 1:
            threading.Thread(target=time.sleep, args=[600]).start()
            raise ValueError
        print(bf.allgather_object(rank))
    """
    status, output, errors = run(tmp_path, program(2, "--min-np 1 --grace-period 1", code))
    assert (status, output) == (0, "[0]\n")
    assert errors.endswith("1 of 2 ranks: rank 1 raised an exception and did not exit\n")


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("pass", "pass"),
        ("pass", "bf.barrier(); bf.shutdown()"),
        ("pass", "bf.allreduce(x); bf.allgather_object(0)"),
        ("[bf.allreduce(x) for _ in range(rank)]; bf.join()", "pass"),
    ],
    ids=["last", "barrier", "results", "uneven"],
)
def test_a_final_save_that_raises_fails_the_job(tmp_path, before, after):
    code = f"""
        x = bf.neighbor_allreduce(np.ones(3))
        {before}
        if rank == 0:
            np.save("missing/model.npy", x)
        {after}
    """
    status, _, errors = run(tmp_path, program(3, "--min-np 2", code))
    assert (status, errors.splitlines()[-2]) == (1, "error: rank 0 exited with code 1"), errors
    assert errors.endswith("such as a final save, may be missing\n")


@pytest.mark.thorough
@pytest.mark.parametrize(("last_step", "expected"), [(1, 0), (2, 1)])
def test_only_further_steps_outlive_an_error_under_allreduce(tmp_path, last_step, expected):
    code = f"""
        import torch, bluefog.torch
        model = torch.nn.Linear(1, 1)
        inner = torch.optim.SGD(model.parameters(), 0.1)
        optimizer = bluefog.torch.GossipOptimizer(inner, model, algorithm="gradient_allreduce")
        for step in range(3):
            model.bias.sum().backward()
            optimizer.step()
            assert (rank, step) != (0, {last_step})
        bf.allreduce(np.ones(1))
    """
    env = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}  # Or it would count as left behind.
    assert run(tmp_path, forked(program(2, "--min-np 1", code)), env=env)[0] == expected


def test_a_rank_that_lags_does_not_hide_a_failed_final_save(tmp_path):
    code = """
        while rank == 2 and 0 in bf.alive_ranks():
            time.sleep(0.01)
        bf.pair_gossip(np.ones(1), 1 - rank) if rank < 2 else bf.neighbor_allreduce(
            np.ones(1), self_weight=1.0, src_weights={}, dst_weights=[]
        )
        sys.exit(0 if rank else 4)
    """
    status, _, errors = run(tmp_path, program(3, "--min-np 2", code))
    assert (status, errors.splitlines()[-2]) == (4, "error: rank 0 exited with code 4"), errors


def test_a_death_before_init_is_not_survived(tmp_path):
    code = IMPORTS + "rank or sys.exit(3); bf.init()"
    assert run(tmp_path, ["--min-np", "1", *python(2, code)])[0] == 3


@pytest.mark.thorough
@pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.cuda)])
def test_every_optimizer_trains_on_while_ranks_die(tmp_path, device, monkeypatch):
    monkeypatch.setattr("bfrun_harness.TIMEOUT", 240)
    code = f"""
        import contextlib, gpus, torch
        import bluefog.torch as bft
        gpu = gpus.in_use(seed=rank) if {device == "gpu"} else contextlib.nullcontext()
        gpu.__enter__()
        place = gpus.device() if {device == "gpu"} else "cpu"
        bf.set_machine_topology(bf.RingGraph(3))
        names = [*bft.algorithms.ALGORITHMS, *bft.compression.COMPRESSIONS, "adapt_then_combine"]
        if {device == "gpu"}:
            # One for each way in which tensors leave the GPU.
            names = ["drift_corrected", "gradient_allreduce", "push_sum", "int8"]
            names += ["one_bit_gossip", "adapt_then_combine"]
        models = [torch.nn.Linear(3, 1).to(place) for _ in names]

        def wrap(model, name):
            kind = "algorithm" if name in bft.algorithms.ALGORITHMS else "compression"
            if name.endswith("loco"):
                name = bft.algorithms.ALGORITHMS[name](inner_steps=2, outer_momentum=0.5)
            elif name == "quasi_global_momentum":
                name = bft.algorithms.QuasiGlobalMomentum(beta=0.5)
            inner = torch.optim.SGD(model.parameters(), 0.05)
            return bft.GossipOptimizer(inner, model, broadcast=False, **{{kind: name}})

        optimizers = list(map(wrap, models, names))
        optimizers[-1].communication_type = bft.CommunicationType.hierarchical_neighbor_allreduce
        for optimizer in optimizers:
            optimizer.force_barrier = True
        for model in models:
            bft.broadcast_parameters(model.state_dict(), 0)
        # Each rank sees two of the three inputs, so none could learn alone.
        inputs = torch.eye(3, device=place)[[rank % 2, 2]]
        last = optimizers[rank * 3 % len(names)]  # The one in whose step this rank may die.
        for step in range(240):
            for model, optimizer in zip(models, optimizers):
                optimizer.zero_grad()
                (model(inputs) - model.bias - 1).square().sum().backward()
                if (rank, step) in [(0, 3), (2, 8), (3, 8)] and optimizer is last:
                    os.kill(os.getpid(), signal.SIGKILL)
                optimizer.step()
        bf.join()
        errors = {{name: (model.weight - 1).abs().max() for name, model in zip(names, models)}}
        # Ranks agree only within the precision of the wire.
        limits = dict.fromkeys(names, 1e-3) | {{"bfloat16": torch.finfo(torch.bfloat16).eps}}
        limits["one_bit_gossip"] = 0.03
        print([name for name in names if not errors[name] <= limits[name]])
        gpu.__exit__(None, None, None)
    """
    variables = {
        "BLUEFOG_NODES_PER_MACHINE": "2",
        "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "torch"),
    }
    status, output, errors = run(
        tmp_path, forked(program(5, "--min-np 2", code)), env=gpus.environment() | variables
    )
    assert (status, output) == (0, "[]\n" * 2), errors


@pytest.mark.thorough
def test_exact_algorithms_find_the_optimum_of_the_survivors(tmp_path, pytestconfig):
    code = f"""
        sys.path.insert(0, {str(pytestconfig.rootpath / "tests")!r})
        from training.fixture import Problem
        problems = [Problem(name, None) for name in ("exact_diffusion", "gradient_tracking")]
        for step in range(500):
            for problem in problems:
                if (rank, step) == (0, 21):
                    os.kill(os.getpid(), signal.SIGKILL)
                problem.advance()
        print(*(f"{{problem.x.item():.6f}}" for problem in problems))
    """
    variables = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "torch")}
    status, output, errors = run(tmp_path, forked(program(4, "--min-np 3", code)), env=variables)
    optimum = (1 * 9 + 2 * 10 + 3 * 11) / (9 + 10 + 11)
    assert (status, output) == (0, f"{optimum:.6f} {optimum:.6f}\n" * 3), errors


@pytest.mark.stand_ins
@pytest.mark.parametrize("nccl_notices", [False, True])
def test_survivors_abort_nccl_and_build_it_again(tmp_path, nccl_notices):
    code = f"""
        import stand_in
        from arrays import *
        from bfrun_harness import wait_until
        connect()
        x = on_gpu(np.full(30_000, float(rank)))
        bf.neighbor_allreduce(x)
        bf.barrier()
        stand_in.go_silent(rank == 0)
        if {nccl_notices} and rank == 1:
            stand_in.inject("async", 6)
        groups = stand_in.counts()["ncclGroupEnd"]
        handles = bf.neighbor_allreduce_nonblocking(x), bf.allreduce_nonblocking(x)
        if rank == 0:
            wait_until(lambda: stand_in.counts()["ncclGroupEnd"] > groups)
            time.sleep(0.2)
            os.kill(os.getpid(), signal.SIGKILL)
        assert_close(bf.wait(handles[0]), np.full(30_000, rank))
        assert_close(bf.wait(handles[1]), np.full(30_000, 1.5))
        bf.barrier()
        with counting() as counts:
            assert_close(bf.neighbor_allreduce(x), np.full(30_000, 1.5))
        total = stand_in.counts()
        print(total["ncclCommAbort"], counts["nccl_bytes_sent"], counts["bytes_down"])
        assert stand_in.violations() == []
    """
    status, output, errors = run(tmp_path, program(3, "--min-np 2", code), env=gpus.environment())
    assert (status, output) == (0, "1 240000 0\n" * 2), errors
