"""Importing, and jobs of one."""

import bfrun_harness
import pytest

from rank_programs import each_transport, program, run, run_plain


def test_importing_starts_nothing(tmp_path):
    code = """
        import sys, numpy, psutil
        process = psutil.Process()
        def state():
            return process.num_threads(), process.num_fds(), process.children()
        before = state()
        import bluefog.numpy, bluefog.common.topology_util, bluefog.common.util
        print(state() == before, {"torch", "mpi4py", "networkx"} & set(sys.modules))
        has_mpi = any("libmpi" in entry.path for entry in process.memory_maps())
        print(has_mpi, bluefog.__version__[0].isdigit())
    """
    assert run_plain(tmp_path, code) == (0, ["True set()", "False True"], "")


def test_plain_python_is_a_job_of_one_without_torch(tmp_path):
    code = """
        import sys, numpy as np, psutil, bluefog.numpy as bf
        for _ in range(2):
            bf.init()
            x = np.arange(2.0)
            print(bf.rank(), bf.size(), bf.local_size(), bf.machine_size(), bf.in_neighbor_ranks())
            print(bf.neighbor_allreduce(x), bf.wait(bf.allgather_nonblocking(x)), bf.barrier())
            bf.allreduce_parameters([x])
            bf.shutdown()
        process = psutil.Process()
        print("torch" in sys.modules, process.children(), process.net_connections("all"))
    """
    lines = ["0 1 1 1 []", "[0. 1.] [0. 1.] None"]
    assert run_plain(tmp_path, code) == (0, [*lines, *lines, "False [] []"], "")


def test_bluefog_torch_does_nothing_until_init(tmp_path):
    code = """
        import psutil, torch
        threads = psutil.Process().num_threads()
        import bluefog.torch as bf
        print(psutil.Process().num_threads() - threads)
        bf.init()
        print(bf.size(), bf.neighbor_allreduce(torch.ones(1)))
    """
    assert run_plain(tmp_path, code) == (0, ["0", "1 tensor([1.])"], "")


def test_every_call_before_init_says_so(tmp_path):
    code = """
        import numpy as np, bluefog.numpy as bf
        x = np.ones(1)
        calls = {
            "size rank local_size local_rank machine_size machine_rank is_homogeneous": (),
            "barrier set_topology load_topology in_neighbor_ranks out_neighbor_ranks": (),
            "load_machine_topology is_topo_weighted in_neighbor_machine_ranks": (),
            "allreduce allreduce_ allgather neighbor_allreduce_nonblocking": (x,),
            "neighbor_allgather hierarchical_neighbor_allreduce": (x,),
            "broadcast pair_gossip broadcast_object": (x, 0),
            "allgather_object allreduce_parameters InferSourceFromDestinationRanks": ([],),
            "broadcast_parameters": ([], 0),
        }
        for names, arguments in calls.items():
            for name in names.split():
                try:
                    print(name, "gave", getattr(bf, name)(*arguments))
                except ValueError as error:
                    print(error)
        bf.shutdown()
    """
    status, lines, errors = run_plain(tmp_path, code)
    assert (status, errors) == (0, "")
    assert set(lines) == {"bluefog has not been initialized; call bf.init() first"}


def test_ranks_that_never_call_init_end_quietly(tmp_path):
    assert run(tmp_path, 2, "print(rank)") == (0, ["0", "1"], "")


def test_a_rank_that_never_comes_is_named_at_the_deadline(tmp_path):
    code = "time.sleep(600) if rank % 2 else bf.init()"
    status, _, errors = run(tmp_path, 2, code, {"BLUEFOG_TIMEOUT": "0.5"})
    assert status == 1
    assert "TimeoutError: init on rank 0: rank 1 never came in 0.5 s; every rank of the 2" in errors


def test_init_can_be_interrupted_and_called_again(tmp_path):
    code = """
        if rank == 0:
            signal.signal(signal.SIGALRM, signal.default_int_handler)
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.3)
                bf.init()
            except KeyboardInterrupt:
                mark("interrupted")
        wait_for("interrupted")
        bf.init()
        print(bf.allreduce(np.full(1, float(rank))))
    """
    assert run(tmp_path, 2, code) == (0, ["[0.5]"] * 2, "")


def test_a_script_may_run_one_program_after_another(tmp_path):
    code = "bf.init(); print(bf.allreduce(np.full(1, float(rank))))"
    twice = ["sh", "-c", '"$@" && "$@"', "sh"]
    arguments = ["-np", "2", *twice, *program(2, code)[2:]]
    assert bfrun_harness.run(tmp_path, arguments) == (0, "[0.5]\n" * 4, "")


@each_transport
def test_ranks_of_one_host_open_no_port(tmp_path, env):
    code = """
        import psutil
        bf.init()
        total = bf.allreduce(np.ones(100_000), average=False)[-1]
        # Under MPI each rank has one connection, to the mpirun that its environment names.
        mpirun = {text.rpartition(":")[2] for name, text in os.environ.items() if "_URI" in name}
        ports = [
            connection
            for connection in psutil.Process().net_connections("inet")
            if not connection.raddr or str(connection.raddr.port) not in mpirun
        ]
        print(bf.rank() == rank, total, ports)
    """
    assert run(tmp_path, 3, code, env) == (0, ["True 3.0 []"] * 3, "")


@pytest.mark.parametrize("framework", ["torch", "tensorflow"])
def test_without_a_framework_numpy_works_and_the_import_says_what_to_install(tmp_path, framework):
    code = f"""
        import sys
        sys.modules["{framework}"] = None
        import bluefog.numpy as bf
        bf.init()
        print(bf.size())
        import bluefog.{framework}
    """
    status, output, errors = run_plain(tmp_path, code)
    assert (status, output) == (1, ["1"])
    assert f"pip install 'bluefog-rs[{framework}]'" in errors
