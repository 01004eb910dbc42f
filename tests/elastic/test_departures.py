"""Ranks and launchers that are killed, frozen or given notice."""

import os
import re
import signal

import pytest
from bfrun_harness import wait_until

from bluefog._process import newcomer
from elastic.open_jobs import OpenJob, ending, free_port, training

QUICK_EVICTION = {"BLUEFOG_EVICTION_TIMEOUT": "3"}


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_killed_ranks_are_started_again_without_a_timeout(tmp_path, transport):
    """Two of the three voters die at once. No eviction can help within the test's time."""
    env = {"BLUEFOG_TRANSPORT": transport, "BLUEFOG_EVICTION_TIMEOUT": "3600"}
    with OpenJob(tmp_path, training(), env) as job:
        launcher = job.open("-np 3 --min-np 1 --respawn 3")
        job.wait_for_members(0, 1, 2)
        for count, victims in [(2, (0, 1)), (3, (2,))]:
            job.signal(signal.SIGKILL, *victims)
            for start in job.wait_for("start", count, is_newcomer=True):
                job.wait_for("step", pid=start["pid"])
        [(status, errors)] = job.finish(launcher)
        launcher.assert_clean()
    assert status == 0, errors
    job.assert_trained_together(0, 1, 2)
    assert errors.endswith("the job went on after 3 ranks had gone, and 3 had come\n")


def test_the_job_outlives_the_bfrun_that_opened_it(tmp_path):
    with OpenJob(
        tmp_path, training(body="step < 299 or print('last step', file=sys.stderr)")
    ) as job:
        first, second = job.open("-np 2 --min-np 1 --max-np 4"), job.join()
        job.wait_for_members(0, 1, 2)
        first.process.kill()
        job.wait_for_members(2)
        third = job.join()
        job.wait_for_members(0, 2)
        results = job.finish(second, third)
    assert [(status, "last step" in errors) for status, errors in results] == [(0, True)] * 2
    job.assert_trained_together(0, 2)


def test_every_bfrun_fails_once_too_few_ranks_are_left(tmp_path):
    with OpenJob(tmp_path, training()) as job:
        first, second = job.open("-np 2 --min-np 2 --max-np 3"), job.join()
        job.wait_for_members(0, 1, 2)
        job.signal(signal.SIGKILL, 0, 1)
        for status, errors in map(ending, (first, second)):
            assert (status != 0, "needs 2" in errors) == (True, True), errors


@pytest.mark.thorough
def test_a_pod_that_is_started_again_comes_back_by_itself(tmp_path):
    with OpenJob(tmp_path, training()) as job:
        job.env |= {"WORLD_SIZE": "3", "MASTER_ADDR": "localhost", "MASTER_PORT": str(free_port())}
        job.env |= {"BLUEFOG_MIN_NP": "1", "BLUEFOG_PORT": str(job.port)}
        pods = [job.start([], env={"JOB_COMPLETION_INDEX": str(index)}) for index in range(3)]
        for index in 0, 2:
            job.wait_for_members(0, 1, 2)
            job.signal(signal.SIGKILL, index)
            ending(pods[index])
            pods[index] = job.start([], env={"JOB_COMPLETION_INDEX": str(index)})
            job.wait_for("start", rank=index, is_newcomer=True)
        job.wait_for_members(0, 1, 2)
        results = job.finish(*pods)
    assert [status for status, _ in results] == [0, 0, 0], results
    job.assert_trained_together(0, 1, 2)


@pytest.mark.thorough
@pytest.mark.parametrize("victim", [0, 2])
def test_a_frozen_rank_is_evicted_and_comes_back_as_a_newcomer(tmp_path, victim):
    with OpenJob(tmp_path, training(), QUICK_EVICTION, forked=False) as job:
        launcher = job.open("-np 3 --min-np 1 --max-np 3")
        job.wait_for_members(0, 1, 2)
        pid = job.pid_of(victim)
        os.kill(pid, signal.SIGSTOP)
        job.wait_for_members(*{0, 1, 2} - {victim})
        steps = len(job.notes("step", pid=pid))
        os.kill(pid, signal.SIGCONT)
        job.wait_for("start", is_newcomer=True, pid=pid)
        # It may have been frozen between its step and the note of that.
        lines = next(tmp_path.glob(f"notes-{pid}-*")).read_text().split('"is_newcomer": true')[0]
        assert lines.count('"kind": "step"') <= steps + 1
        job.wait_for_members(0, 1, 2)
        [(status, errors)] = job.finish(launcher)
    assert status == 0, errors
    assert f"rank {victim} froze or was cut off" in errors
    job.assert_trained_together(0, 1, 2)


@pytest.mark.thorough
@pytest.mark.parametrize("has_joiner", [False, True])
def test_frozen_ranks_that_have_most_votes_are_killed_and_replaced(tmp_path, has_joiner):
    with OpenJob(tmp_path, training(), QUICK_EVICTION) as job:
        launchers, ranks = [job.open("-np 2 --min-np 1 --max-np 4")], [0, 1]
        if has_joiner:
            launchers.append(job.join(2))
            ranks += [2, 3]
            job.wait_for_members(*ranks)
            wait_until(lambda: job.status().count("votes") == 3)
        starts = len(job.notes("start"))
        job.signal(signal.SIGSTOP, *ranks[::2])
        for start in job.wait_for("start", starts + len(ranks) // 2):
            job.wait_for("step", pid=start["pid"])
        results = job.finish(*launchers)
    assert [status for status, _ in results] == [0] * len(launchers), results
    job.assert_trained_together(*ranks)


def test_a_replacement_gives_up_once_nothing_listens(monkeypatch):
    monkeypatch.setattr(newcomer, "_REFUSED", 0.1)
    job = newcomer.RunningJob([("127.0.0.1", free_port())], b"a secret")
    with pytest.raises(RuntimeError, match=r"cannot join the job at .* refused"):
        job.reserve(3600, is_returning=True)


def test_a_call_that_needs_a_rank_that_has_left_says_so(tmp_path):
    body = """
        (bf.rank(), step) != (0, 1) or signal.raise_signal(signal.SIGTERM)
        bf.broadcast(torch.ones(1), 0)
    """
    with OpenJob(tmp_path, training(body=body)) as job:
        status, errors = ending(job.bfrun("-np 3 --min-np 1"))
    assert status != 0
    assert re.search(r"error: rank 0 left after SIGTERM\ncause: .* cannot do without it", errors)


@pytest.mark.thorough
def test_a_rank_that_holds_the_gil_for_long_is_not_evicted(tmp_path):
    body = "(bf.rank(), step) != (0, 2) or __import__('ctypes').PyDLL(None).sleep(8)"
    with OpenJob(tmp_path, training(body=body), QUICK_EVICTION) as job:
        [(status, errors)] = job.finish(job.bfrun("-np 3 --min-np 1"))
    assert (status, "notice" in errors) == (0, False), errors
    job.assert_trained_together(0, 1, 2)


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.thorough)])
def test_no_sample_is_skipped_because_its_rank_has_gone(tmp_path, workers):
    setup = f"""
        sampler = options["sampler"] = bf.ElasticSampler(range(2000), shuffle=False)
        loader = torch.utils.data.DataLoader(range(2000), 2, sampler=sampler, num_workers={workers})
        total = 80
    """
    body = """
        if step == 1:  # It must not take this for the usual number of batches in a step.
            note("step", step=step, batch=torch.cat([next(batches), next(batches)]).tolist())
        if (bf.rank(), step) in [(0, 10), (3, 20), (1, 21)]:
            os.kill(os.getpid(), signal.SIGTERM if bf.rank() == 0 else signal.SIGKILL)
    """
    with OpenJob(tmp_path, training(setup, body)) as job:
        [(status, errors)] = job.finish(job.bfrun("-np 4 --min-np 1"))
    assert status == 0, errors
    samples = [sample for it in job.notes("step") for sample in it["batch"]]
    assert set(samples) >= set(range(200))
    # Only the killed ranks' samples may come twice.
    repeated = {sample for sample in samples if samples.count(sample) > 1}
    of_killed = {s for rank in (1, 3) for it in job.notes("step", rank=rank) for s in it["batch"]}
    assert repeated <= of_killed


@pytest.mark.parametrize("flags", ["", "--min-np 1", "--min-np 2 --max-np 4"])
def test_a_job_that_gets_sigterm_saves_and_resumes_as_if_unbroken(tmp_path, flags):
    code = training("options |= dict(checkpoint='saved', every=1000); total = 60")
    (tmp_path / "unbroken").mkdir()
    with OpenJob(tmp_path, code) as job, OpenJob(tmp_path / "unbroken", code) as unbroken:
        launcher = job.bfrun(f"-np 3 {flags}")
        job.wait_for("step", 3, step=2)
        # While they are stopped, so that none can leave before the others have their signal.
        for number in signal.SIGSTOP, signal.SIGTERM, signal.SIGCONT:
            job.signal(number, 0, 1, 2)
        status, errors = ending(launcher)
        assert (status, "Traceback" in errors, job.notes("end")) == (143, False, []), errors
        results = [it.finish(it.bfrun(f"-np 3 {flags}"))[0] for it in (job, unbroken)]
    assert [status for status, _ in results] == [0, 0], results
    for kind in "step", "end":
        ours, theirs = (
            sorted(repr(note | {"pid": 0, "time": 0}) for note in it.notes(kind))
            for it in (job, unbroken)
        )
        assert ours == theirs


def test_sigterm_to_a_bfrun_takes_only_its_ranks_out(tmp_path):
    code = training("options['checkpoint'] = 'saved'")
    with OpenJob(tmp_path, code, forked=False) as job:
        first, second = job.open("-np 1 --min-np 1 --max-np 2"), job.join()
        job.wait_for_members(0, 1)
        first.process.terminate()
        assert ending(first)[0] == 143
        job.wait_for_members(1)
        assert not list(tmp_path.glob("saved/*.json"))
        second.process.terminate()
        status, errors = ending(second)
    assert status == 143
    assert "rank 0 left after SIGTERM" in errors
    assert list(tmp_path.glob("saved/*.json"))
    rarest, commonest = job.sample_counts()
    assert commonest - rarest <= 1
