"""Whatever becomes of a save, the folder has a whole checkpoint."""

import itertools
import os
import resource
import shutil
import signal
import sys
from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest

import bluefog.torch as bf
from bluefog._default_group import default_group
from bluefog.torch._checkpoint import _folder
from checkpoints.runs import filled, refused

FILE_EVENTS = {"open", "os.chmod", "os.mkdir", "os.remove", "os.rename", "os.rmdir", "os.utime"}


def save(folder, value):
    bf.save_checkpoint(folder, filled(value, inputs=5000), None, value=value)


def saved_value(folder):
    model = filled(-1, inputs=5000)
    extra = bf.load_checkpoint(folder, model, None)
    assert extra is None or (model.weight == extra["value"]).all()
    return extra and extra["value"]


def listing(folder):
    return sorted(folder.rglob("*"))


@contextmanager
def alone():
    """In the block this rank is the whole job, so a forked child can stand in for it."""
    with (
        mock.patch.object(default_group(), "allgather_object", lambda report: [report]),
        mock.patch.object(default_group(), "job") as job,
    ):
        job.joined.return_value = []
        yield


def ending_of_a_save(folder, value, prepare):
    """The exit code of a child process that saves."""
    if not (pid := os.fork()):
        try:
            signal.alarm(30)
            prepare()
            save(folder, value)
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def die_before(step):
    steps = itertools.count()

    def hook(event, _):
        if event in FILE_EVENTS and next(steps) == step:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)


@contextmanager
def files_up_to(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("old", [None, 1])
def test_a_kill_before_each_use_of_the_disk(tmp_path, old):
    if bf.rank() != 0:
        return
    folder, outcomes = tmp_path / "saved", []
    with alone():
        save(folder, 0)
        for step in itertools.count():
            shutil.rmtree(folder)
            if old:
                save(folder, old)
            if not (code := ending_of_a_save(folder, 2, lambda step=step: die_before(step))):
                break
            assert code == -signal.SIGKILL
            outcomes.append(saved_value(folder))
            save(folder, 3)
            assert (saved_value(folder), len(listing(folder))) == (3, 3)
    assert [value for value, _ in itertools.groupby(outcomes)] == [old, 2]
    assert len(outcomes) > 15


@pytest.mark.ranks(3)
def test_kills_in_mid_write_leave_no_more_than_one_save_behind(tmp_path):
    def die_in_mid_write():
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    if bf.rank() != 0:
        return
    with alone():
        save(tmp_path, 1)
        for _ in range(3):
            assert ending_of_a_save(tmp_path, 2, die_in_mid_write) == -signal.SIGXFSZ
            assert (saved_value(tmp_path), len(listing(tmp_path))) == (1, 6)
        save(tmp_path, 3)
    assert len(listing(tmp_path)) == 3


@pytest.mark.ranks(3)
def test_all_is_on_the_disk_before_the_commit_and_that_before_any_removal(tmp_path):
    save(tmp_path, 1)
    events = []

    def noted(name, describe):
        real = getattr(os, name)

        def call(target, *rest, **options):
            events.append(describe(target))
            return real(target, *rest, **options)

        return mock.patch.object(os, name, call)

    with (
        noted("fsync", lambda file: os.path.basename(os.readlink(f"/proc/self/fd/{file}"))),
        noted("replace", lambda _: "commit"),
        noted("rmdir", lambda _: "removal"),
    ):
        save(tmp_path, 2)
    own = [f"rank{bf.rank()}.safetensors", generation := _folder.read_manifest(tmp_path).generation]
    rest = ["draft.json", generation, "commit", tmp_path.name, "removal", "removal"]
    expected = own + rest * (bf.rank() == 0)
    assert events[-len(expected) :] == expected


@pytest.mark.ranks(3)
def test_a_rank_that_runs_out_of_room_fails_the_save_on_all(tmp_path):
    save(tmp_path, 1)
    before = listing(tmp_path)
    with (
        files_up_to(20_000) if bf.rank() == 2 else nullcontext(),
        refused(r"failed on rank 2: cannot write .*rank2\.safetensors: .*too large"),
    ):
        save(tmp_path, 2)
    assert (listing(tmp_path), saved_value(tmp_path)) == (before, 1)


@pytest.mark.ranks(3)
def test_a_disk_that_is_full_at_the_commit(tmp_path):
    save(tmp_path, 1)
    before, commit = listing(tmp_path), _folder.commit

    def commit_on_a_full_disk(folder, manifest):
        draft = folder / manifest.generation / _folder.DRAFT
        draft.unlink()
        draft.symlink_to("/dev/full")
        commit(folder, manifest)

    with (
        mock.patch.object(_folder, "commit", commit_on_a_full_disk),
        refused(r"failed on rank 0: cannot write .*draft\.json: .*No space left"),
    ):
        save(tmp_path, 2)
    assert (listing(tmp_path), saved_value(tmp_path)) == (before, 1)


@pytest.mark.ranks(3)
def test_a_save_whose_parts_another_job_has_swept_does_not_commit(tmp_path):
    save(tmp_path, 1)
    commit = _folder.commit

    def commit_after_a_sweep(folder, manifest):
        _folder.part_path(folder, manifest.generation, 1).unlink()
        commit(folder, manifest)

    with (
        mock.patch.object(_folder, "commit", commit_after_a_sweep),
        refused("rank1.safetensors was removed during the save; only one job may save"),
    ):
        save(tmp_path, 2)
    assert saved_value(tmp_path) == 1


@pytest.mark.ranks(3)
def test_files_that_are_not_ours_stay(tmp_path):
    folder = tmp_path / "saved"
    save(folder, 1)
    names = ["notes.txt", "rank0.safetensors", "bluefog-best/rank0.safetensors", ".tmpabcdef"]
    names += [f"{_folder.read_manifest(folder).generation}/notes.txt", "../far/rank0.safetensors"]
    if bf.rank() == 0:
        for name in names:
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).touch()
        (folder / "bluefog-0123456789abcdef").symlink_to(tmp_path / "far")
    save(folder, 2)
    assert all((folder / name).exists() for name in names)
    part = _folder.part_path(folder, _folder.read_manifest(folder).generation, bf.rank())
    assert part.stat().st_mode == (folder / "notes.txt").stat().st_mode


@pytest.mark.ranks(3)
def test_ranks_that_do_not_share_the_folder_are_told_so(tmp_path):
    folder = tmp_path / ("far" if bf.rank() == 2 else "near")
    save(tmp_path / "near", 1)
    before = listing(tmp_path)
    with refused("on rank 2: .*far/bluefog-.* is not there: the ranks do not see the same folder"):
        save(folder, 2)
    with refused("but rank 2 finds none: the ranks do not see the same folder"):
        saved_value(folder)
    assert listing(tmp_path) == before


@pytest.mark.ranks(3)
def test_bad_calls_on_one_rank_raise_on_all(tmp_path):
    is_odd, model = bf.rank() == 1, filled(0)
    with refused("on rank 1: TypeError: model must be a torch.nn.Module"):
        bf.save_checkpoint(tmp_path, model.state_dict() if is_odd else model, None)
    with refused("on rank 1: TypeError: expected a torch.optim.Optimizer"):
        bf.load_checkpoint(tmp_path, model, 3 if is_odd else None)
    with refused("rank 0 called save_checkpoint, but rank 1 called load_checkpoint"):
        (bf.load_checkpoint if is_odd else bf.save_checkpoint)(tmp_path, model, None)
    (tmp_path / "file").touch()
    with refused("File exists"):
        save(tmp_path / "file", 1)
    with mock.patch.dict(sys.modules, safetensors=None), refused("need safetensors"):
        save(tmp_path, 1)
    assert listing(tmp_path) == [tmp_path / "file"]
