"""`bfrun --max-restarts`, and the checkpoints from which a job then goes on."""

import os
import re
import signal
import textwrap

import pytest
from bfrun_harness import Job, python, run

from fork_server import forked
from rank_programs import program

TRAINING = """
    import torch
    import bluefog.torch as bf
    bf.init()
    torch.manual_seed(rank)
    model = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(50, 50))
    optimizer = bf.GossipOptimizer(torch.optim.Adam(model.parameters()), model)
    extra = bf.load_checkpoint("saved", model, optimizer) or {"step": 0}
    for step in range(extra["step"], 12):
        optimizer.zero_grad()
        model(torch.randn(50)).square().sum().backward()
        optimizer.step()
        FAULT
        bf.save_checkpoint("saved", model, optimizer, step=step + 1)
    print(rank, extra["step"], hash(tuple(model[1].weight.flatten().tolist())))
"""


def train(folder, flags, fault):
    folder.mkdir(exist_ok=True)
    code = textwrap.dedent(TRAINING).replace("FAULT", fault)
    variables = {"TORCHINDUCTOR_CACHE_DIR": str(folder / "torch")}
    status, output, errors = run(folder, [*flags.split(), *forked(python(3, code))], env=variables)
    assert status == 0, errors
    return [line.split() for line in sorted(output.splitlines())]


#: Rank 0 dies at its first flush to disk in the save after step 5.
IN_MID_SAVE = (
    "if (rank, step) == (0, 5) and os.environ['BLUEFOG_RESTARTS'] == '0': "
    "os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)"
)


@pytest.mark.thorough
def test_a_job_killed_in_mid_save_is_restarted_and_ends_as_if_it_had_not_been(tmp_path):
    plain = train(tmp_path / "plain", "", "pass")
    restarted = train(tmp_path / "restarted", "--max-restarts 1", IN_MID_SAVE)
    assert restarted == [[rank, "5", digest] for rank, _, digest in plain]


@pytest.mark.thorough
def test_survivors_complete_a_save_from_which_all_ranks_can_start(tmp_path):
    assert [row[:2] for row in train(tmp_path, "--min-np 2", IN_MID_SAVE)] == [
        ["1", "0"],
        ["2", "0"],
    ]
    rows = train(tmp_path, "", "pass")
    assert [row[1:] for row in rows] == [["12", rows[0][2]]] * 3


def test_restarts_are_counted_and_their_output_is_kept(tmp_path):
    command = ["sh", "-c", 'echo "try $BLUEFOG_RESTARTS"; exit 3']
    status, output, errors = run(
        tmp_path, ["-np", "1", "--max-restarts", "2", "--output-dir", "logs", *command]
    )
    assert (status, output) == (3, "try 0\ntry 1\ntry 2\n")
    assert (tmp_path / "logs/rank0.stdout").read_text() == output
    failure = "error: rank 0 exited with code 3\n"
    notices = (f"{failure}notice: starting the job again ({n} of 2)\n" for n in (1, 2))
    assert errors == "".join(notices) + failure


@pytest.mark.thorough
@pytest.mark.parametrize("by_flag", [True, False], ids=["flag", "variable"])
def test_each_attempt_keeps_its_timeline_and_gets_a_report(tmp_path, by_flag):
    code = """
        attempt = int(os.environ["BLUEFOG_RESTARTS"])
        attempt != 1 or sys.exit(3)
        bf.init()
        bf.allreduce(np.ones(1), name=f"attempt {attempt}")
        bf.barrier()
        sys.exit(attempt < int(os.environ["LAST"]))
    """
    flags = ["--max-restarts", "2", *["--timeline-filename", "out/t"] * by_flag]
    env = {} if by_flag else {"BLUEFOG_TIMELINE": "out/t"}

    def attempts_in(path):
        return set(re.findall(r"attempt (\d)", (tmp_path / path).read_text()))

    assert run(tmp_path, [*flags, *program(2, code)], env=env | {"LAST": "2"})[0] == 0
    status, output, errors = run(tmp_path, ["report", "out/t"])
    assert (status, errors) == (0, "")
    assert "\nrestart 2:\n" in output
    for name in ("t0.json", "t1.json", "t-report.json"):
        assert (attempts_in(f"out/{name}"), attempts_in(f"out/restart2/{name}")) == ({"0"}, {"2"})

    assert run(tmp_path, [*flags, *program(2, code)], env=env | {"LAST": "0"})[0] == 0
    status, _, errors = run(tmp_path, ["report", "out/t", "-o", "new/r"])
    assert errors == "notice: out/restart2/t is left out, since an earlier job wrote it\n"
    assert (status, sorted(os.listdir(tmp_path / "new"))) == (0, ["r.html", "r.json"])


def test_neither_ctrl_c_nor_a_missing_command_is_tried_again(tmp_path):
    assert run(tmp_path, ["-np", "1", "--max-restarts", "5", "./missing"])[2].count("error:") == 1
    code = "int(os.environ['BLUEFOG_RESTARTS']) or sys.exit(1); mark('second'); time.sleep(600)"
    with Job(tmp_path, ["--max-restarts", "5", *python(1, code)]) as job:
        job.wait_for("second")
        job.process.send_signal(signal.SIGINT)
        status, _, errors = job.finish()
    assert (status, errors.count("starting the job again")) == (130, 1)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["int", "term"])
def test_a_job_that_is_stopped_while_it_fails_is_not_tried_again(tmp_path, number):
    code = f"""
        wait_for("go")
        if rank == 0:
            wait_for("ready")
            sys.exit(3)
        def stop_bfrun(*_):
            os.kill(int(Path("bfrun").read_text()), {number:d})
            sys.exit()
        signal.signal(signal.SIGTERM, stop_bfrun)
        mark("ready")
        time.sleep(600)
    """
    with Job(tmp_path, ["--max-restarts", "1", *python(2, code)]) as job:
        (tmp_path / "bfrun").write_text(str(job.process.pid))
        job.mark("go")
        assert job.finish() == (3, "", "error: rank 0 exited with code 3\n")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--min-np 3", "--min-np is 3, but the job has only 2 ranks"),
        ("--min-np 0", "expected a whole number from 1"),
        ("--grace-period -1", "invalid value '-1' for '--grace-period <SECONDS>'"),
        ("--max-restarts -1", "invalid value '-1' for '--max-restarts <N>'"),
    ],
)
def test_bad_counts_are_refused(tmp_path, flags, message):
    status, _, errors = run(tmp_path, ["-np", "2", *flags.split(), "true"])
    assert status == 2
    assert message in errors
