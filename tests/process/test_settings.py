"""The BLUEFOG_ environment variables."""

import inspect
from dataclasses import fields

import pytest

import bluefog.numpy as bf
from bluefog._process.settings import Settings, read_settings
from bluefog.common.util import env
from operands import assert_the_next_calls_work, raises

pytestmark = pytest.mark.filterwarnings("error")
OPERATIONS = ["ALLREDUCE", "ALLGATHER", "BROADCAST", "NEIGHBOR_ALLREDUCE", "NEIGHBOR_ALLGATHER"]
FLAGS = ["OPS_ON_CPU", "LOG_HIDE_TIME", *(f"{operation}_BY_MPI" for operation in OPERATIONS)]


def read(name, text):
    return getattr(read_settings({f"BLUEFOG_{name}": text}), name.lower())


@pytest.mark.parametrize("name", FLAGS)
def test_flags_take_the_usual_spellings(name):
    for text in ("1", "true", "True", "YES", "on", " y\n"):
        assert read(name, text) is True
    for text in ("0", "false", "FALSE", "No", "off", "", " "):
        assert read(name, text) is False


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("TRANSPORT", "MPI", "mpi"),
        ("NODES_PER_MACHINE", " 4 ", 4),
        ("FUSION_THRESHOLD", "0", 0),
        ("FUSION_THRESHOLD", "67108864", 1 << 26),
        ("TIMELINE", "Some folder/Trace", "Some folder/Trace"),
        *(("LOG_LEVEL", level, level) for level in ("trace", "debug", "info", "warn", "error")),
        ("LOG_LEVEL", "WARNING", "warn"),
        ("LOG_LEVEL", "fatal", "off"),
    ],
)
def test_values(name, text, value):
    assert read(name, text) == value


def test_empty_means_unset():
    empty = {f"BLUEFOG_{entry.name.upper()}": "" for entry in fields(Settings)}
    assert read_settings(empty) == read_settings({}) == Settings()


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("OPS_ON_CPU", "maybe", "one of 1, true"),
        ("LOG_HIDE_TIME", "2", "one of 1, true"),
        ("TRANSPORT", "udp", "one of auto, mpi, tcp"),
        ("LOG_LEVEL", "loud", "one of trace, debug"),
        ("NODES_PER_MACHINE", "0", "at least 1"),
        ("NODES_PER_MACHINE", "1.5", "whole number"),
        ("NODES_PER_MACHINE", "²", "whole number"),
        ("FUSION_THRESHOLD", "-1", "at least 0"),
        ("FUSION_THRESHOLD", "8MB", "whole number"),
    ],
)
def test_a_bad_value_is_refused_by_name(name, text, expected):
    with raises(ValueError, f"BLUEFOG_{name} is {text!r}", expected):
        read(name, text)


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("LOG_LEVLE", "; did you mean BLUEFOG_LOG_LEVEL?"),
        ("timeline", "; did you mean BLUEFOG_TIMELINE?"),
        ("CYCLE_TIM", "; did you mean BLUEFOG_CYCLE_TIME?"),
        ("XYZZY", ""),
    ],
)
def test_a_misspelt_name_draws_a_warning(name, hint):
    with pytest.warns(UserWarning, match="not a setting") as caught:
        assert read_settings({f"BLUEFOG_{name}": "1"}) == Settings()
    messages = [str(warning.message) for warning in caught]
    assert messages == [f"BLUEFOG_{name} is not a setting of bluefog{hint}"]


def test_bluefogs_tuning_knobs_and_other_programs_variables_are_passed_over():
    knobs = "CYCLE_TIME MPI_THREAD_LEVEL WIN_ON_GPU MAX_WIN_SENT_LENGTH NUM_FINALIZER_THREADS"
    variables = {f"BLUEFOG_{name}": "anything" for name in knobs.split()}
    assert read_settings(variables | {"LOG_LEVEL": "loud", "BLUEFOGGY": "1"}) == Settings()


@pytest.mark.ranks(2)
def test_variables_are_read_at_init():
    bf.shutdown()
    with env(BLUEFOG_NODES_PER_MACHINE="many"), raises(ValueError, "BLUEFOG_NODES_PER_MACHINE"):
        bf.init()
    warns = pytest.warns(UserWarning, match="BLUEFOG_TYPO")
    with env(BLUEFOG_NODES_PER_MACHINE=1, BLUEFOG_TYPO=1), warns as caught:
        bf.init()
    # It points at the caller, and what bfrun itself sets draws none.
    assert [warning.filename for warning in caught] == [inspect.currentframe().f_code.co_filename]
    assert bf.machine_size() == 2
    assert_the_next_calls_work()
