"""One rank's *part* of a checkpoint: a safetensors file, whose JSON entry lists the others."""

import errno
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import reduce
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bluefog.torch._checkpoint._collective import CheckpointError
from bluefog.torch._checkpoint._tensors import from_bytes
from bluefog.torch._checkpoint._values import Decoder, Encoder, Node, child
from bluefog.torch._tensors.contents import checksum

#: The entry that holds the JSON. The names of all others begin with those of its sections.
_TREE = "tree"
_NO_LAYOUT = {"type": "dict", "value": []}
#: The sections that an older part may lack, with what stands in for each.
_OPTIONAL = {"local": [], "shares": [], "attackers": 0, "joined": [], "layout": _NO_LAYOUT}


class Checksum(NamedTuple):
    """What the manifest knows of a part. The tree in turn has the checksum of each other entry."""

    length: int
    crc32: int


def sync(path: Path) -> None:
    """Wait until a file, or the names in a folder, are on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network file systems have no such call for folders.
        if error.errno != errno.EINVAL or not path.is_dir():
            raise
    finally:
        os.close(descriptor)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """For a block that writes `path`: sync the file afterwards, and name it in any error."""
    try:
        yield
        sync(path)
        sync(path.parent)
    except Exception as error:
        raise CheckpointError(f"cannot write {path}: {error}") from error


@contextmanager
def damaged(path: Path) -> Iterator[None]:
    """For a block that parses `path`: report any error as a missing, unreadable or damaged file."""
    try:
        yield
    except (CheckpointError, MemoryError, torch.cuda.OutOfMemoryError):
        raise
    except FileNotFoundError:
        raise CheckpointError(f"{path} is missing") from None
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error}") from error
    except Exception as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise CheckpointError(f"{path} is damaged: {reason}") from error


def _require_safetensors() -> None:
    if find_spec("safetensors") is None:
        raise CheckpointError("checkpoints need safetensors; install it, or bluefog-rs[torch]")


class _Entries:
    """Collects the tensors to write to one file. Tied ones are stored once."""

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._references: dict[object, Node] = {}
        self._storages: set[int] = set()
        # Held so that no address in the keys above is used again.
        self._sources: list[Tensor] = []

    def add(self, tensor: Tensor, path: str) -> Node:
        place = tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
        if place not in self._references:
            self._sources.append(tensor)
            stored = tensor.cpu().contiguous()
            # safetensors refuses entries that share memory.
            if (storage := stored.untyped_storage().data_ptr()) in self._storages:
                stored = stored.clone()
            self._storages.add(storage)
            name = path if path not in self.tensors else f"{path}#{len(self.tensors)}"
            self.tensors[name] = stored
            self._references[place] = {"entry": name, "crc32": checksum(stored)}
        return self._references[place]


def write_part(path: Path, sections: Mapping[str, Any]) -> Checksum:
    """Nothing is written if a value is refused."""
    _require_safetensors()
    from safetensors.torch import save_file

    entries = _Entries()
    nodes = {
        name: Encoder(entries.add, is_exact=name in ("extra", "joined")).encode(value, name)
        for name, value in sections.items()
    }
    tree = from_bytes(json.dumps(nodes, allow_nan=False, separators=(",", ":")).encode())
    with writing(path):
        save_file(entries.tensors | {_TREE: tree}, path)
        # safetensors makes files private, whatever the umask.
        path.chmod(path.parent.stat().st_mode & 0o666)
    return Checksum(path.stat().st_size, checksum(tree))


class Part:
    """Reads the values that are asked for, and checks each."""

    def __init__(self, path: Path, expected: Checksum) -> None:
        self.path, self.checksum = path, expected

    @contextmanager
    def opened(self) -> Iterator["Reader"]:
        _require_safetensors()
        from safetensors import safe_open

        with damaged(self.path):
            if (length := self.path.stat().st_size) != self.checksum.length:
                raise ValueError(
                    f"it has {length} bytes, but was written with {self.checksum.length}"
                )
            file = safe_open(self.path, framework="pt")
        with file:
            yield Reader(self, file)


class Reader:
    """An open part."""

    def __init__(self, part: Part, file: Any) -> None:
        self._path, self._file = part.path, file
        with damaged(self._path):
            tree = self._entry({"entry": _TREE, "crc32": part.checksum.crc32})
            self._sections = _OPTIONAL | json.loads(tree.numpy().tobytes())

    def _entry(self, reference: Node) -> Tensor:
        # A copy, since what safetensors gives may be a mapping of the file.
        tensor: Tensor = self._file.get_tensor(reference["entry"]).clone()
        if checksum(tensor) != reference["crc32"]:
            raise ValueError(f"the checksum of {reference['entry']} is wrong")
        return tensor

    def _node(self, section: str, *keys: str | int) -> Node:
        return reduce(child, keys, self._sections[section])

    def has(self, section: str, *keys: str | int) -> bool:
        with damaged(self._path), suppress(KeyError):
            self._node(section, *keys)
            return True
        return False

    def read(self, section: str, *keys: str | int, gpu: torch.device | None = None) -> Any:
        """A section, or a value inside it. Tensors from a GPU go to `gpu`, if one is given."""
        with damaged(self._path):
            return Decoder(self._entry, gpu).decode(self._node(section, *keys))
