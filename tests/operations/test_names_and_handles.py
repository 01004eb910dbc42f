"""Operations in flight: names, handles, threads and sessions."""

import inspect
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import bluefog.numpy as bf
from operands import (
    NUMPY,
    assert_the_next_calls_work,
    default_matrix,
    each_library,
    each_link,
    mixed,
    raises,
    samples,
    wait_by_polling,
)


def start(lib, number, name):
    """One of several operations and lengths, and the result that it should give."""
    x = samples((3, 5_000, 70_000)[number % 3], salt=number)
    operation, arguments, expected = [
        ("neighbor_allreduce", (), mixed(default_matrix(), x)),
        ("allreduce", (), x.mean(0)),
        ("broadcast", (number % bf.size(),), x[number % bf.size()]),
        ("allgather", (), x.ravel()),
        ("neighbor_allgather", (), x[bf.in_neighbor_ranks()].ravel()),
    ][number % 5]
    function = getattr(lib.bf, f"{operation}_nonblocking")
    return function(lib.tensor(x[bf.rank()]), *arguments, name=name), expected


@pytest.mark.ranks(1, 2, 3, 5)
@each_library
def test_names_match_in_any_order_and_can_be_used_again(lib):
    rng = np.random.default_rng(bf.rank())
    for offset in (0, 1):
        calls = [start(lib, offset + number, f"é {number}") for number in rng.permutation(15)]
        for index in rng.permutation(15):
            lib.check(bf.wait(calls[index][0]), calls[index][1])


@each_link
@pytest.mark.parametrize("name", [None, "", "same"])
def test_calls_under_one_name_match_in_order(name):
    calls = [start(NUMPY, number, name) for number in range(15)]
    for handle, expected in reversed(calls):
        NUMPY.check(wait_by_polling(handle), expected)


@each_link
def test_a_rank_may_run_a_thousand_calls_ahead():
    if bf.rank() > 0:
        bf.allreduce(np.ones(1), name="gate")
    handles = [bf.neighbor_allreduce_nonblocking(np.full(300, float(n))) for n in range(1000)]
    if bf.rank() == 0:
        bf.allreduce(np.ones(1), name="gate")
    for n, handle in enumerate(handles):
        assert abs(bf.wait(handle) - n).max() < 1e-12


@each_link
def test_poll_is_false_until_the_peers_have_called():
    x = samples(3)
    if bf.rank() == 0:
        handle = bf.allreduce_nonblocking(x[0], name="late")
        assert bf.poll(handle) is False
        bf.barrier()
    else:
        bf.barrier()
        handle = bf.allreduce_nonblocking(x[bf.rank()], name="late")
    NUMPY.check(wait_by_polling(handle), x.mean(0))


@each_link
def test_a_nonblocking_call_goes_on_while_its_rank_does_other_things(tmp_path):
    x = samples(300_000)
    handle = bf.allreduce_nonblocking(x[bf.rank()])
    while bf.rank() == 0 and not (tmp_path / "1").exists():
        time.sleep(0.001)
    NUMPY.check(bf.wait(handle), x.mean(0))
    (tmp_path / str(bf.rank())).touch()


@each_link
def test_a_dropped_handle_still_serves_its_peers():
    x = samples(100_000)
    if bf.rank() == 0:
        bf.allreduce_nonblocking(x[0].copy())
    else:
        NUMPY.check(bf.allreduce(x[bf.rank()]), x.mean(0))
    assert_the_next_calls_work()


@pytest.mark.ranks(1, 2)
@each_library
def test_a_handle_gives_its_result_once(lib):
    handle = lib.bf.allreduce_nonblocking(lib.tensor([1]))
    lib.check(lib.bf.synchronize(handle), [1])
    for function in (lib.bf.wait, lib.bf.synchronize, lib.bf.poll):
        with raises(ValueError, "handle has been waited for already"):
            function(handle)
        with raises(TypeError, "handle", "not int"):
            function(0)
    assert_the_next_calls_work()


@each_link
@each_library
def test_threads_may_call_at_once_under_their_own_names(lib):
    def work(thread):
        for turn in range(10):
            handle, expected = start(lib, thread + turn, f"thread {thread}")
            lib.check(bf.wait(handle), expected)
            result = lib.bf.allreduce(lib.tensor([thread, turn]), False, name=f"thread {thread}")
            lib.check(result, [thread * bf.size(), turn * bf.size()])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


@each_link
def test_a_waiting_thread_holds_up_no_other():
    with ThreadPoolExecutor(1) as pool:
        if bf.rank() == 0:
            waiting = pool.submit(bf.allreduce, np.ones(2), name="late")
        for _ in range(10):
            assert_the_next_calls_work()
        if bf.rank() > 0:
            waiting = pool.submit(bf.wait, bf.allreduce_nonblocking(np.ones(2), name="late"))
        NUMPY.check(waiting.result(), [1, 1])


@each_link
def test_init_works_again_after_shutdown_and_forgets_the_old_choices():
    place = bf.rank(), bf.size()
    for _ in range(3):
        bf.set_topology(bf.StarGraph(bf.size()), is_weighted=True)
        bf.set_machine_topology(bf.RingGraph(1))
        bf.set_skip_negotiate_stage(True)
        if bf.rank() == 0:
            with raises(TypeError):  # Puts this rank one call ahead of the others.
                bf.allreduce(None)
        bf.shutdown()
        bf.shutdown()
        with raises(ValueError, "init"):
            bf.rank()
        bf.init()
        assert (bf.rank(), bf.size()) == place
        assert (bf.is_topo_weighted(), bf.get_skip_negotiate_stage()) == (False, False)
        assert bf.load_machine_topology() is None
        assert_the_next_calls_work()


@each_link
def test_a_call_in_flight_survives_shutdown():
    x = samples(100_000)
    handle = bf.allreduce_nonblocking(x[bf.rank()])
    bf.shutdown()
    NUMPY.check(bf.wait(handle), x.mean(0))


@each_link
@pytest.mark.parametrize("operation", ["neighbor_allreduce", "allreduce", "allgather"])
def test_waiting_for_a_rank_that_has_shut_down_raises(operation):
    if bf.rank() != 1:
        with raises(bf.PeerLostError, operation, "rank 1 has shut down"):
            getattr(bf, operation)(np.ones(3))
    bf.shutdown()
    bf.init()
    assert_the_next_calls_work()


@pytest.mark.ranks(2)
def test_arguments_in_horovods_order_do_not_pass_for_flags():
    for arguments in ["loss"], [True, "loss"]:
        with raises(TypeError, "name='loss'"):
            bf.allreduce(np.ones(1), *arguments)
    with raises(TypeError, "True for the mean or False for the sum"):
        bf.allreduce(np.ones(1), None)
    assert_the_next_calls_work()


@pytest.mark.ranks(3)
def test_init_does_not_silently_keep_the_graph_of_a_window():
    bf.init(bf.StarGraph)
    bf.win_create(np.ones(1), "x")
    bf.init(bf.StarGraph)
    with raises(RuntimeError, "cannot change the topology", "['x']", "win_free"):
        bf.init(bf.RingGraph)
    bf.win_free()
    bf.init(bf.RingGraph)
    assert len(bf.in_neighbor_ranks()) == 2


@pytest.mark.ranks(2)
def test_the_remaining_process_calls_are_harmless():
    answers = bf.nccl_built(), bf.mpi_threads_supported(), bf.unified_mpi_window_model_supported()
    assert answers == (False, True, True)
    bf.suspend()
    assert_the_next_calls_work()
    bf.resume()
    assert_the_next_calls_work()


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("allreduce", "tensor average is_hierarchical_local name"),
        ("allreduce_nonblocking_", "tensor average is_hierarchical_local name"),
        ("allgather_nonblocking", "tensor name"),
        ("broadcast_", "tensor root_rank name"),
        ("neighbor_allgather", "tensor src_ranks dst_ranks enable_topo_check name"),
        ("pair_gossip_nonblocking", "tensor target_rank self_weight pair_weight name"),
    ],
)
def test_each_form_shows_its_own_name_and_signature(name, parameters):
    function = getattr(bf, name)
    assert (function.__name__, bool(function.__doc__)) == (name, True)
    assert list(inspect.signature(function).parameters) == [*parameters.split(), "group"]
