"""A checkpoint's folder. Each save writes a *generation*, a subfolder with a file for each rank.

The *manifest* names the current generation. A generation starts with an empty draft manifest, and
is committed by moving the filled draft up. So one with parts but no draft has been committed.
"""

import fcntl
import json
import os
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from bluefog.torch._checkpoint._collective import CheckpointError
from bluefog.torch._checkpoint._part import Checksum, Part, damaged, sync, writing

VERSION = 2
MANIFEST = "bluefog-checkpoint.json"
DRAFT = "draft.json"
_GENERATION = re.compile(r"bluefog-[0-9a-f]{16}")
#: The second form is what safetensors calls a file until it is complete.
_PART = re.compile(r"rank\d+\.safetensors|\.tmp[0-9A-Za-z]{6}")


class Manifest(NamedTuple):
    generation: str
    #: By rank, ascending.
    checksums: dict[int, Checksum]

    def parts(self, folder: Path) -> dict[int, Part]:
        checksums = self.checksums.items()
        return {
            rank: Part(part_path(folder, self.generation, rank), checksum)
            for rank, checksum in checksums
        }


def part_path(folder: Path, generation: str, rank: int) -> Path:
    return folder / generation / f"rank{rank}.safetensors"


def _generations(folder: Path) -> Iterator[Path]:
    for path in folder.glob("bluefog-*"):
        if _GENERATION.fullmatch(path.name) and path.is_dir() and not path.is_symlink():
            yield path


def _parts(generation: Path) -> list[Path]:
    return [path for path in generation.iterdir() if _PART.fullmatch(path.name)]


def _count(value: object) -> int:
    if type(value) is not int or value < 0:
        raise ValueError(f"{value!r} is not a whole number")
    return value


def _parsed(path: Path, text: bytes) -> Manifest:
    fields = json.loads(text)
    if (version := _count(fields["version"])) > VERSION:
        raise CheckpointError(
            f"{path} has format version {version}, but this bluefog reads only up to {VERSION}; "
            "upgrade bluefog-rs"
        )
    if version < 1:
        raise ValueError(f"there is no version {version}")
    # Paths are built from this name and from numbers alone, so none can leave the folder.
    if not _GENERATION.fullmatch(generation := fields["generation"]):
        raise ValueError(f"{generation!r} is not the name of a generation")
    parts = fields["parts"]
    checksums = {_count(p["rank"]): Checksum(_count(p["bytes"]), _count(p["crc32"])) for p in parts}
    if not checksums or len(checksums) != len(parts):
        raise ValueError("it must list one part or more, each once")
    return Manifest(generation, dict(sorted(checksums.items())))


def read_manifest(folder: Path) -> Manifest | None:
    """None if no checkpoint has been committed."""
    path = folder / MANIFEST
    try:
        text = path.read_bytes()
    except FileNotFoundError:
        for generation in _generations(folder):
            if _parts(generation) and not (generation / DRAFT).exists():
                raise CheckpointError(
                    f"{path} is missing; to start afresh, remove {generation} too"
                ) from None
        return None
    with damaged(path):
        return _parsed(path, text)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Lock the folder if the file system can, so that another job cannot sweep during a commit."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        # A process forked meanwhile would hold the lock beyond `close`.
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def begin(folder: Path) -> str:
    """Make a generation for the ranks to write in, and give its name."""
    generation = folder / f"bluefog-{secrets.token_hex(8)}"
    new = [path for path in (generation, *generation.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    # What killed saves have left may be what fills the disk.
    sweep(folder)
    generation.mkdir()
    (generation / DRAFT).touch()
    for path in [generation, *(path.parent for path in new)]:
        sync(path)
    return generation.name


def commit(folder: Path, manifest: Manifest) -> None:
    """Make a fully written generation the current checkpoint, and remove the other generations."""
    parts = [
        {"rank": rank, "bytes": checksum.length, "crc32": checksum.crc32}
        for rank, checksum in manifest.checksums.items()
    ]
    fields = {"version": VERSION, "generation": manifest.generation, "parts": parts}
    draft = folder / manifest.generation / DRAFT
    with _locked(folder):
        for part in manifest.parts(folder).values():
            if not part.path.exists():
                raise CheckpointError(
                    f"{part.path} was removed during the save; only one job may save to a folder"
                )
        with writing(draft):
            draft.write_text(json.dumps(fields, indent=2) + "\n")
        os.replace(draft, folder / MANIFEST)
    sweep(folder)


def sweep(folder: Path) -> None:
    """Remove our files that the manifest does not name. What cannot go waits for the next save."""
    with _locked(folder):
        _sweep(folder)


def _sweep(folder: Path) -> None:
    # Sync first, so that a power cut cannot bring back a manifest whose files we have removed.
    sync(folder)
    try:
        manifest = read_manifest(folder)
    except CheckpointError:
        return
    named = manifest and {part_path(folder, manifest.generation, r) for r in manifest.checksums}
    for generation in list(_generations(folder)):
        with suppress(OSError):
            for path in [*_parts(generation), generation / DRAFT]:
                if path not in (named or ()):
                    path.unlink(missing_ok=True)
            # This fails, as it should, while parts or someone else's files are in it.
            generation.rmdir()
