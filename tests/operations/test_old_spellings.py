"""The spellings of Bluefog 0.2.2, and Bluefog's import paths."""

import importlib
import os
import warnings
from contextlib import contextmanager

import numpy as np
import pytest

import bluefog.numpy as bf
from bluefog.common.util import env
from bluefog.compat import spellings
from operands import (
    TWO_PER_MACHINE,
    assert_the_next_calls_work,
    each_library,
    each_size,
    raises,
    samples,
    wait_by_polling,
)


@contextmanager
def warns_once_of(*new_spellings):
    spellings._warned.clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    assert len(caught) == len(new_spellings)
    for warning, new in zip(caught, new_spellings, strict=True):
        assert (warning.category, warning.filename) == (FutureWarning, ring.__code__.co_filename)
        assert new in str(warning.message)


def ring(own, count):
    return {(own - 1) % count: 0.75}, [(own + 1) % count]


@each_size
@each_library
def test_old_keywords_work_and_warn_once(lib):
    x, (sources, targets) = samples(3), ring(bf.rank(), bf.size())
    own, expected = lib.tensor(x[bf.rank()]), 0.25 * x[bf.rank()] + 0.75 * x[bf.rank() - 1]
    old = {"self_weight": 0.25, "neighbor_weights": sources, "send_neighbors": targets}
    with warns_once_of("src_weights", "dst_weights"):
        lib.check(lib.bf.neighbor_allreduce(own, **old), expected)
        lib.check(bf.wait(lib.bf.neighbor_allreduce_nonblocking(own, **old)), expected)
        lib.check(
            lib.bf.neighbor_allreduce(own, self_weight=2, neighbor_weights={}), 2 * x[bf.rank()]
        )


@each_size
@each_library
def test_weights_by_position_work_and_warn_once(lib):
    x, (sources, targets) = samples(3), ring(bf.rank(), bf.size())
    own, expected = lib.tensor(x[bf.rank()]), 0.25 * x[bf.rank()] + 0.75 * x[bf.rank() - 1]
    with warns_once_of("self_weight, src_weights, dst_weights"):
        lib.check(lib.bf.neighbor_allreduce(own, 0.25, sources, targets), expected)
        lib.check(lib.bf.neighbor_allreduce(own, 0.25, sources, dst_weights=targets), expected)
        if bf.rank() == 0:
            result = lib.bf.neighbor_allreduce(own, 0.25, sources, targets, False, "w")
        else:
            result = lib.bf.neighbor_allreduce(own, 0.25, sources, targets, name="w")
        lib.check(result, expected)


@pytest.mark.ranks(3, 5, env=TWO_PER_MACHINE)
@each_library
def test_old_keywords_for_machines(lib):
    machine, count = bf.machine_rank(), bf.machine_size()
    sources, targets = ring(machine, count)
    own, expected = lib.tensor([machine]), [0.25 * machine + 0.75 * ((machine - 1) % count)]
    with warns_once_of("src_machine_weights", "dst_machine_weights", "keywords"):
        result = lib.bf.hierarchical_neighbor_allreduce(
            own, self_weight=0.25, neighbor_machine_weights=sources, send_neighbor_machines=targets
        )
        lib.check(result, expected)
        lib.check(lib.bf.hierarchical_neighbor_allreduce(own, 0.25, sources, targets), expected)


@pytest.mark.ranks(2)
def test_spellings_that_clash_or_do_not_exist_are_refused():
    x = np.ones(2)
    for arguments, keywords, phrase in [
        ((), {"src_weights": {}, "neighbor_weights": {}}, "src_weights was given twice"),
        ((1,), {"self_weight": 1}, "self_weight was given twice"),
        ((), {"src_weight": {}}, "'src_weight'"),
        ((1, {}, [], True, None, 0), {}, "too many positional arguments"),
    ]:
        with warnings.catch_warnings(record=True), raises(TypeError, phrase):
            bf.neighbor_allreduce(x, *arguments, **keywords)
    assert_the_next_calls_work()


@pytest.mark.ranks(2)
def test_a_refused_call_counts_under_a_name_given_by_position():
    x, peer = np.ones(2), 1 - bf.rank()
    with warns_once_of("keywords"):
        if bf.rank() == 0:
            with raises(ValueError, "rank 9 is out of range"):
                bf.neighbor_allreduce(x, 0.5, {9: 0.5}, [peer], True, "w")
        else:
            handle = bf.neighbor_allreduce_nonblocking(x, 0.5, {peer: 0.5}, [peer], True, "w")
            with raises(bf.MismatchError, "rank 9 is out of range"):
                wait_by_polling(handle)
    assert_the_next_calls_work()


@pytest.mark.ranks(2)
def test_a_refused_call_with_send_neighbors_counts_as_dynamic():
    bf.set_skip_negotiate_stage(True)
    if bf.rank() == 0:
        with warns_once_of("dst_weights"), raises(ValueError, "rank 9 is out of range"):
            bf.neighbor_allreduce(np.ones(2), self_weight=1, src_weights={}, send_neighbors=[9])
    assert_the_next_calls_work()


@pytest.mark.parametrize(
    ("module", "names"),
    [
        ("bluefog.torch.mpi_ops", "init size neighbor_allreduce allreduce_nonblocking_ poll"),
        ("bluefog.torch.utility", "broadcast_parameters allreduce_parameters"),
        ("bluefog.torch.utility", "broadcast_optimizer_state"),
        ("bluefog.torch.optimizers", "CommunicationType DistributedAdaptThenCombineOptimizer"),
        ("bluefog.common.topology_util", "RingGraph GetRecvWeights GetDynamicSendRecvRanks"),
    ],
)
def test_old_import_paths_lead_to_the_same_objects(module, names):
    old, new = importlib.import_module(module), importlib.import_module("bluefog.torch")
    for name in names.split():
        assert getattr(old, name) is getattr(new, name)


def test_env_sets_variables_inside_its_block_only(monkeypatch):
    monkeypatch.setenv("TEST_OLD", "old")
    monkeypatch.delenv("TEST_NEW", raising=False)
    with raises(KeyError), env(TEST_OLD=1, TEST_NEW="new"):
        assert (os.environ["TEST_OLD"], os.environ["TEST_NEW"]) == ("1", "new")
        raise KeyError
    assert (os.environ["TEST_OLD"], os.environ.get("TEST_NEW")) == ("old", None)
