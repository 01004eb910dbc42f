"""Newcomers: what they get, what they may not do, and who is refused."""

import re
import signal

import gpus
import pytest
from bfrun_harness import wait_until

from bluefog._group.admission import choose_donors
from elastic.open_jobs import FRESH, OpenJob, ending, training


def test_newcomers_enter_at_the_jobs_step_with_its_state(tmp_path):
    setup = """
        x = torch.tensor([bf.rank() + 1.0])
        if bf.is_newcomer():
            name = bf.broadcast_object(None, 0)
        else:
            name = bf.broadcast_object(f"run of {os.getpid()}", 0)
        model.register_buffer("cache", torch.zeros(1 + bf.rank()), persistent=False)
        sums = bf.allreduce(x, average=False).item(), bf.wait(bf.allreduce_nonblocking(x)).item()
        note("before", name=name, sums=sums, first=[bf.broadcast_(x, 0).item(), x.item()])
        bf.broadcast_parameters(model.state_dict(), 0)
        bf.broadcast_optimizer_state(optimizer, 0)
        bf.barrier()
    """
    body = "assert bf.allgather(torch.tensor([step])).tolist() == [step] * len(bf.alive_ranks())"
    with OpenJob(tmp_path, training(setup, body)) as job:
        first = job.open("-np 2 --min-np 1 --max-np 4")
        second = job.join(2)
        job.wait_for_members(0, 1, 2, 3)
        status = job.status()
        (code, errors), (other_code, _) = job.finish(first, second)
        assert (code, other_code) == (0, 0), errors
        first.assert_clean()
    job.assert_trained_together(0, 1, 2, 3)
    assert "bfrun --join " in errors
    assert re.search(r"rank [23] has joined at step \d+; going on with 4 ranks", errors)
    assert re.findall(r"^ +(\d) +\S+ +\S+ +(?:\d+|-)  member", status, re.M) == list("0123")
    assert sorted(it["size"] for it in job.notes("start", is_newcomer=True)) == [3, 4]
    assert {it["size"] for it in job.notes("end")} == {4}
    assert min(it["step"] for it in job.notes("step", rank=2)) > 0
    name = f"run of {job.pid_of(0)}"
    assert len(job.notes("before", name=name, sums=[3, 1.5], first=[1, 1])) == 4
    rarest, commonest = job.sample_counts()
    assert commonest - rarest <= 1


@pytest.mark.thorough
def test_one_that_differs_is_refused_and_the_job_goes_on(tmp_path):
    (tmp_path / "elsewhere").mkdir()
    wrap = "optimizer = bf.GossipOptimizer(torch.optim.Adam(model.parameters(), 0.1), model"
    differences = {
        "model.weight.data = torch.ones(1, 3)": "of shape [1, 2], but here",
        "total = 7": "there the loop has 300 steps, but here the loop has 7 steps",
        "options.pop('scheduler')": "but here the state is (sampler=",
        "options['sampler'] = bf.ElasticSampler(range(64), seed=1)": "seed=1",
        "bf.set_topology(bf.RingGraph(bf.size()))": "but here the graph of set_topology is Ring",
        "bf.broadcast_object(None)": "a newcomer cannot make the broadcast_object at <string>:",
    }
    code = training("options['checkpoint'] = 'saved'\nexec(os.environ.get('CHANGE', ''))")
    with OpenJob(tmp_path, code) as job:
        first = job.open("-np 2 --min-np 2 --max-np 3")
        attempts = [({"env": {"CHANGE": change}}, cause) for change, cause in differences.items()]
        attempts += [
            ({"code": code.replace(wrap, wrap + ", compression='int8'")}, "compression is None"),
            ({"folder": tmp_path / "elsewhere"}, "is not shared"),
            ({"env": {"BLUEFOG_FUSION_THRESHOLD": "1"}}, "BLUEFOG_FUSION_THRESHOLD is 1"),
            ({"env": {"BLUEFOG_SECRET": "another"}}, "the job has another secret"),
            ({"env": {"BLUEFOG_SECRET": ""}}, "BLUEFOG_SECRET is not set"),
            ({"ranks": 2}, "it has room for 1 more, since its --max-np is 3"),
        ]
        for options, cause in attempts:
            status, errors = ending(job.join(**options))
            assert status != 0
            assert cause in errors
            wait_until(lambda: "newcomer" not in job.status())
            job.wait_for_members(0, 1)
        assert job.finish(first)[0][0] == 0
    job.assert_trained_together(0, 1)


def test_a_process_that_is_started_by_hand_is_refused_with_the_cause(tmp_path):
    with OpenJob(tmp_path, training()) as job:
        first = job.open("-np 1 --min-np 1 --max-np 1")
        for secret, cause in [
            (job.env["BLUEFOG_SECRET"], "the job has 1 ranks already, which is its --max-np"),
            ("another", "the job has another secret"),
            ("", "without its secret; set BLUEFOG_SECRET"),
        ]:
            env = {"BLUEFOG_JOIN": job.address, "BLUEFOG_SECRET": secret}
            status, errors = ending(job.start([], env=env))
            assert (status, cause in errors) == (1, True), errors
        assert job.finish(first)[0][0] == 0


EVERY_ALGORITHM = """
from bluefog.topology import ring
def wrap(model, name):
    kind = "algorithm" if name in bf.algorithms.ALGORITHMS else "compression"
    options = {kind: name}
    if name.endswith("loco"):
        options[kind] = bf.algorithms.ALGORITHMS[name](inner_steps=7, outer_momentum=0.3)
    elif name in ("push_sum", "exact_diffusion"):
        options["topology"] = ring(bf.size())
    elif name == "quasi_global_momentum":
        options[kind] = bf.algorithms.QuasiGlobalMomentum(beta=0.5)
    inner = torch.optim.SGD(model.parameters(), RATE)
    return bf.GossipOptimizer(inner, model, broadcast=name == "gradient_allreduce", **options)

names = [*bf.algorithms.ALGORITHMS, *bf.compression.COMPRESSIONS]
# Beside a robust algorithm, all means are trimmed ones.
RATE or names.remove("clipped_gossip")
models = [new_model() for _ in names]
optimizers = list(map(wrap, models, names))
for step in bf.steps(150, models, optimizers):
    for model, optimizer in zip(models, optimizers):
        optimizer.zero_grad()
        (model.weight - 2).square().sum().backward()
        optimizer.step()
    worst = max(model.weight.abs().max().item() for model in models)
    note("step", step=step, worst=worst, alive=bf.alive_ranks())
    pace()
note("end", weights={name: model.weight[0, 0].item() for name, model in zip(names, models)})
"""


@pytest.mark.thorough
@pytest.mark.parametrize("rate", [0, 0.05])
def test_every_algorithm_follows_the_view(tmp_path, rate):
    """With no gradient, the mean must be kept through an arrival and a departure."""
    with OpenJob(tmp_path, EVERY_ALGORITHM.replace("RATE", str(rate))) as job:
        first = job.open("-np 3 --min-np 2 --max-np 5")
        second = job.join(2)
        job.wait_for_members(0, 1, 2, 3, 4)
        job.signal(signal.SIGTERM, 0)
        job.wait_for_members(1, 2, 3, 4)
        results = job.finish(first, second)
    assert [status for status, _ in results] == [0, 0], results
    ends = [it["weights"] for it in job.notes("end")]
    assert ends == [ends[0]] * 4
    assert max(it["worst"] for it in job.notes("step")) < FRESH / 1e5
    # These do not keep the mean in any job, but stay within the range of the ranks' values.
    inexact = {"win_put": 1, "pull_get": 1, "gradient_allreduce": 1}
    for name, weight in ends[0].items():
        expected, error = (2, 0.02) if rate else (1, inexact.get(name, 1e-9))
        assert abs(weight - expected) <= error, name


def test_a_leaving_rank_hands_over_its_push_sum_mass(tmp_path):
    code = """
        import bluefog.topology
        models = [new_model() for _ in range(3)]
        names = "push_sum", "stochastic_gradient_push", "overlap_gradient_push"
        graph = bf.StarGraph(bf.size())
        graph.remove_edge(0, 1)
        graph.add_edge(2, 1, weight=0.5)
        topology = bluefog.topology.Schedule.from_graph(graph, weighted=False)
        optimizers = [
            bf.GossipOptimizer(
                torch.optim.SGD(it.parameters(), 0), it, algorithm=name, topology=topology,
                broadcast=False,
            )
            for it, name in zip(models, names)
        ]
        for step in bf.steps(40, models, optimizers):
            if (bf.rank(), step) == (3, 1):
                signal.raise_signal(signal.SIGTERM)
            for optimizer in optimizers:
                optimizer.step()
            note("step", step=step)
        note("end", weights=[model.weight[0, 0].item() for model in models])
    """
    with OpenJob(tmp_path, code) as job:
        status, errors = ending(job.bfrun("-np 4 --min-np 2"))
    assert status == 0, errors
    assert "rank 3 left after SIGTERM; going on with 3 ranks" in errors
    assert [it["weights"] for it in job.notes("end")] == [pytest.approx([1.5] * 3, abs=1e-12)] * 3


def test_a_newcomer_gets_dilocos_anchor_and_its_place_in_the_round(tmp_path):
    """With equal gradients all ranks must stay equal, and equal to a rank that runs alone."""
    code = """
        model = new_model()
        algorithm = bf.algorithms.DiLoCo(inner_steps=9)
        inner = torch.optim.SGD(model.parameters(), 0.01, momentum=0.5)
        optimizer = bf.GossipOptimizer(inner, model, algorithm=algorithm)
        for step in bf.steps(200, model, optimizer):
            optimizer.zero_grad()
            (model.weight - 2).square().sum().backward()
            optimizer.step()
            note("step", step=step, weight=model.weight[0, 0].item(), alive=bf.alive_ranks())
            pace()
    """
    (tmp_path / "alone").mkdir()
    with OpenJob(tmp_path, code) as job, OpenJob(tmp_path / "alone", code) as alone:
        launchers = job.open("-np 1 --min-np 1 --max-np 2"), job.join()
        job.wait_for_members(0, 1)
        results = job.finish(*launchers) + alone.finish(alone.bfrun("-np 1"))
    assert [status for status, _ in results] == [0, 0, 0], results
    expected = [it["weight"] for it in alone.notes("step")]
    for note in job.notes("step"):
        assert note["weight"] == pytest.approx(expected[note["step"]], abs=1e-12)


def test_graphs_and_windows_grow_with_the_job(tmp_path):
    setup = """
        bf.set_topology(bf.RingGraph(bf.size()))
        x = torch.tensor([float(bf.rank())])
        bf.win_create(x, "w")
        bf.on_rank_lost(lambda alive: note("change", alive=alive))
        total = 150
    """
    body = """
        bf.win_put(x, "w")
        bf.barrier()
        mixes = bf.neighbor_allreduce(x).item(), bf.win_update("w", clone=True).item()
        note("mix", size=bf.size(), mixes=mixes, nodes=len(bf.load_topology()))
    """
    with OpenJob(tmp_path, training(setup, body)) as job:
        launchers = job.open("-np 2 --min-np 1 --max-np 4"), job.join(2)
        job.wait_for_members(0, 1, 2, 3)
        results = job.finish(*launchers)
    assert [status for status, _ in results] == [0, 0], results
    for rank, mean in enumerate([4 / 3, 1, 2, 5 / 3]):
        last = job.notes("mix", rank=rank)[-1]
        assert (last["size"], last["nodes"], last["mixes"]) == (4, 4, pytest.approx([mean] * 2))
    assert len(job.notes("change", alive=[0, 1, 2, 3])) == 4


def test_a_graph_that_cannot_grow_admits_only_replacements(tmp_path):
    setup = "import networkx; bf.set_topology(networkx.cycle_graph(bf.size()))"
    with OpenJob(tmp_path, training(setup)) as job:
        first = job.open("-np 3 --min-np 1 --max-np 4")
        status, errors = ending(job.join())
        assert (status, "one that cannot grow, of 3 nodes" in errors) == (1, True), errors
        job.signal(signal.SIGKILL, 1)
        job.wait_for_members(0, 2)
        second = job.join()
        job.wait_for_members(0, 1, 2)
        assert [status for status, _ in job.finish(first, second)] == [0, 0]
    job.assert_trained_together(0, 1, 2)


def test_a_newcomer_skips_the_loops_that_are_over(tmp_path):
    code = """
        model = new_model()
        optimizer = bf.GossipOptimizer(torch.optim.SGD(model.parameters(), 0.1), model)
        for epoch, total in enumerate([3, 3, 200]):
            for step in bf.steps(total, model, optimizer):
                optimizer.step()
                epoch < 2 or note("step", step=step, alive=bf.alive_ranks())
                pace()
            first = bf.alive_ranks()[0]
            note("epoch", epoch=epoch, ranks=bf.allgather_object(bf.rank()), first=first)
        note("end", weight=model.weight[0, 0].item())
    """
    with OpenJob(tmp_path, code) as job:
        launchers = job.open("-np 1 --min-np 1 --max-np 2"), job.join()
        job.wait_for_members(0, 1)
        results = job.finish(*launchers)
    assert [status for status, _ in results] == [0, 0], results
    assert [it["ranks"] for it in job.notes("epoch", rank=1, first=0)] == [[0], [0], [0, 1]]
    assert [it["weight"] for it in job.notes("end")] == [0, 0]


def test_a_newcomer_that_would_keep_an_untrained_model_is_refused(tmp_path):
    setup = """
        teacher = new_model()
        list(bf.steps(1, teacher, None))
    """
    with OpenJob(tmp_path, training(setup)) as job:
        first = job.open("-np 1 --min-np 1 --max-np 2")
        status, errors = ending(job.join())
        assert (status, "it has missed a loop that trained" in errors) == (1, True), errors
        assert job.finish(first)[0][0] == 0


@pytest.mark.parametrize("victim", ["donor", "newcomer"])
def test_a_death_while_the_state_is_handed_over(tmp_path, victim):
    setup = f"""
        class Fatal:
            def state_dict(self):
                if {victim == "donor"} and bf.rank() == 1:
                    os.kill(os.getpid(), signal.SIGKILL)
            def load_state_dict(self, _):
                if {victim == "newcomer"}:
                    raise ValueError("this state does not fit")
        options["fatal"] = Fatal()
    """
    ranks = {"donor": (0, 2), "newcomer": (0, 1)}[victim]
    with OpenJob(tmp_path, training(setup)) as job:
        first, second = job.open("-np 2 --min-np 1 --max-np 3"), job.join()
        if victim == "newcomer":
            assert ending(second)[0] == 1
        job.wait_for_members(*ranks)
        [(status, errors)] = job.finish(first)
        assert status == 0, errors
        job.wait_for("end", 2)
    job.assert_trained_together(*ranks)


def test_a_newcomer_to_a_job_without_the_loop_never_trains(tmp_path):
    code = """
        note("step")
        while not os.path.exists("hurry"):
            time.sleep(0.01)
    """
    with OpenJob(tmp_path, code) as job:
        first, second = job.open("-np 1 --min-np 1 --max-np 2"), job.join()
        wait_until(lambda: "newcomer" in job.status())
        (status, _), (other_status, errors) = job.finish(first, second)
    assert (status, other_status, len(job.notes("step"))) == (0, 0, 1)
    assert "the job has ended" in errors


def test_donors_are_spread_and_near():
    assert choose_donors([4, 5, 6, 7], [0, 1, 2, 3], [0] * 8) == [3, 2, 1, 0]
    assert choose_donors([4, 5], [0, 1, 2, 3], [0, 1, 2, 3, 1, 0]) == [1, 0]
    assert sorted(choose_donors([2, 3, 4, 5], [0, 1], [0, 1, 0, 0, 0, 0])) == [0, 0, 1, 1]


@pytest.mark.stand_ins
def test_gpu_ranks_turn_hierarchical_when_a_second_machine_is_whole(tmp_path):
    setup = """
        import gpus
        gpu = gpus.in_use(seed=bf.rank())
        gpu.__enter__()
        model = new_model()
        optimizer = bf.GossipOptimizer(torch.optim.Adam(model.parameters(), 0.1), model)
        options["scheduler"] = scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.99)
    """
    body = """
        routing = optimizer._stepper.gossip.routing
        note("routing", size=bf.size(), is_hierarchical=routing.is_hierarchical)
    """
    env = gpus.environment() | {"BLUEFOG_NODES_PER_MACHINE": "2"}
    with OpenJob(tmp_path, training(setup, body), env) as job:
        launchers = job.open("-np 3 --min-np 1 --max-np 4"), job.join()
        job.wait_for_members(0, 1, 2, 3)
        job.signal(signal.SIGKILL, 1)
        job.wait_for_members(0, 2, 3)
        results = job.finish(*launchers)
    assert [status for status, _ in results] == [0, 0], results
    assert {(it["size"], it["is_hierarchical"]) for it in job.notes("routing")} == {
        (3, False),
        (4, True),
    }
    job.assert_trained_together(0, 2, 3)


@pytest.mark.thorough
def test_nccl_is_built_again_with_the_newcomer(tmp_path):
    setup = """
        import gpus, stand_in
        gpu = gpus.in_use(seed=bf.rank())
        gpu.__enter__()
        total = 100
    """
    body = """
        before = stand_in.counts()["nccl_bytes_sent"]
        assert (bf.neighbor_allreduce(torch.ones(30_000)) - 1).abs().max() < 1e-6
        sent = stand_in.counts()["nccl_bytes_sent"] - before
        note("sent", sent=sent, violations=stand_in.violations())
    """
    with OpenJob(tmp_path, training(setup, body), gpus.environment()) as job:
        launchers = job.open("-np 2 --min-np 1 --max-np 3"), job.join()
        job.wait_for_members(0, 1, 2)
        job.signal(signal.SIGTERM, 0)
        job.wait_for_members(1, 2)
        results = job.finish(*launchers)
    assert [status for status, _ in results] == [0, 0], results
    for rank in 1, 2:
        last = job.notes("sent", rank=rank)[-1]
        assert (last["sent"] >= 120_000, last["violations"]) == (True, [])
    assert max(abs(it["weight"]) for it in job.notes("step")) < 10
