"""The checkpoints of one loop of `bf.steps`."""

from contextlib import suppress
from pathlib import Path

from bluefog._group import Group
from bluefog.torch._checkpoint._collective import CheckpointError, Collective
from bluefog.torch._checkpoint._stages import Folder, load, save
from bluefog.torch._checkpoint._values import Encoder
from bluefog.torch._elastic.sampler import Share
from bluefog.torch._elastic.state import LoopState

#: A file with the name of the open job that last used the folder.
_MARK = "bluefog-job.txt"


class Saving:
    def __init__(self, group: Group, folder: Folder, state: LoopState, total: int) -> None:
        self._group, self._folder, self._state = group, Path(folder).absolute(), state
        if "step" in state.objects:
            raise ValueError("the checkpoint keeps the loop's own `step`; use another keyword")
        if total <= (last := group.finished_loops.get(self._folder, -1)):
            raise ValueError(
                f"an earlier loop has left step {last} in {folder}, so this one "
                "would resume there and take no step; give it another folder, or a larger total"
            )

    def _mark(self) -> None:
        assert self._group.members
        self._folder.mkdir(parents=True, exist_ok=True)
        (self._folder / _MARK).write_text(self._group.members.job_name)

    def fact(self) -> str:
        """A newcomer that cannot see the job's folder would make its next save fail."""
        if members := self._group.may_grow and self._group.members:
            with suppress(OSError):
                if (self._folder / _MARK).read_text() == members.job_name:
                    return "the checkpoint's folder is one that all hosts share"
            return f"the checkpoint's folder, {self._folder}, is not shared with them"
        return "there is a checkpoint's folder"

    def resume(self) -> int:
        """Collective. Load the checkpoint, if there is one. Returns the next step."""
        together, objects = Collective(self._group, "bf.steps"), self._state.objects
        # Better now than when the machine is about to vanish.
        encoder = Encoder(lambda *_: None, is_exact=True)
        together.each(lambda: encoder.encode(self._state.of_objects(), "state"))
        if self._group.may_grow:
            together.lowest(self._mark)
        if (extra := load(self._group, self._folder, self._state.training)) is None:
            return 0
        if missing := [name for name in ("step", *objects) if name not in extra]:
            raise CheckpointError(
                f"the checkpoint in {self._folder} has no {missing[0]!r}; resume with the keywords "
                "that bf.steps had when it was saved, or give it another folder"
            )
        for name, owner in objects.items():
            owner.load_state_dict(extra[name])
        return int(extra["step"])

    def save(self, step: int) -> None:
        """Collective. `step` is the next one to take."""
        group, state = self._group, self._state
        extra = {"step": step, **state.of_objects()}
        if state.share and state.sampler_name:
            reports = group.gather_by_rank(state.share.report(group))
            extra[state.sampler_name] = Share.remainder(reports)
        save(group, self._folder, state.training, extra)

    def finish(self, step: int) -> None:
        self._group.finished_loops[self._folder] = step
