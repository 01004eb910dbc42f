"""How whole jobs with CUDA tensors end."""

import gpus
import pytest

import rank_programs


def run(folder, code, fork=False, **variables):
    variables["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "torch")
    return rank_programs.run(folder, 2, code, gpus.environment() | variables, fork)


@pytest.mark.thorough
@pytest.mark.cuda
def test_a_rank_that_ends_at_once_still_delivers_its_last_step(tmp_path):
    code = """
        from training_script import *
        train(5)
        if rank == 0:
            gpus.delay()
        train(1)
        if rank == 1:
            print(model.bias.isfinite().item())
            optimizer.synchronize()
    """
    status, lines, errors = run(tmp_path, code, fork=True)
    assert (status, lines) == (0, ["True"]), errors


@pytest.mark.stand_ins
def test_a_call_that_nobody_waits_for_ends_before_cuda_does(tmp_path):
    code = """
        import atexit, threading, stand_in
        atexit.register(lambda: print(handle._pending.poll()))
        from arrays import *
        bf.init()
        connect()
        stream().hold()
        handle = bf.neighbor_allreduce_nonblocking(on_gpu([1.0]))
        late = threading.Timer(0.5, stream().release)
        late.daemon = True
        late.start()
    """
    assert run(tmp_path, code) == (0, ["True"] * 2, "")


@pytest.mark.stand_ins
@pytest.mark.parametrize("is_late", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_nccl_is_finalized_unless_a_rank_works_on(tmp_path, is_late):
    code = f"""
        import atexit, stand_in
        calls = "ncclCommFinalize", "ncclCommDestroy", "ncclCommAbort"
        atexit.register(lambda: print(*map(stand_in.counts().get, calls), *stand_in.violations()))
        atexit.register(lambda: open("has_left", "w").close())
        from arrays import *
        bf.init()
        connect()
        while {is_late} and rank == 0 and not os.path.exists("has_left"):
            time.sleep(0.01)
    """
    said = "None None None" if is_late else "1 1 None"
    assert run(tmp_path, code) == (0, [said] * 2, "")


@pytest.mark.stand_ins
def test_a_rank_that_exits_with_an_error_does_not_wait_for_a_call_that_nobody_answers(tmp_path):
    code = """
        from arrays import *
        from bluefog._process import exit as _exit
        _exit.GPU_DRAIN_SECONDS = 600
        bf.init()
        connect()
        if rank == 0:
            bf.neighbor_allreduce_nonblocking(on_gpu([1.0]))
            sys.exit(3)
        time.sleep(600)
    """
    assert run(tmp_path, code)[0] == 3


@pytest.mark.thorough
@pytest.mark.cuda
def test_a_job_whose_rank_is_killed_in_mid_training_ends_and_names_it(tmp_path):
    code = """
        from training_script import *
        train(5)
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        train(10**9)
    """
    status, _, errors = run(tmp_path, code, fork=True)
    assert status == 137, errors
    assert "rank 1" in errors.splitlines()[-1]


@pytest.mark.stand_ins
def test_the_real_nccl_fails_with_an_exception_where_it_finds_no_gpu(tmp_path):
    """torch's own NCCL gets our calls, and then cannot use the stand-in driver."""
    code = """
        import torch
        from arrays import *
        bf.init()
        for _ in range(2):
            try:
                bf.allreduce(on_gpu([1.0]))
            except bf.DeviceError as error:
                print("libnccl.so.2" in str(error), "Likely cause" in str(error))
            bf.barrier()
    """
    status, lines, errors = run(tmp_path, code, fork=True, BLUEFOG_NCCL_LIBRARY="")
    assert (status, lines) == (0, ["True True"] * 4), errors
