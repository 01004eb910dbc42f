"""The benchmark's two texts. Each has equal parts of four sources, from Debian 12's packages."""

import gzip
import subprocess
import tempfile
from pathlib import Path

FOLDER = Path(__file__).parents[2] / "out/texts"
#: The bytes that are taken of each source.
PART = 2_500_000
#: Each source's package, and its files there.
SOURCES = {
    "manuals": {
        "python3.11-doc": "**/_sources/**/*.txt",
        "dict-gcide": "**/*.dict.dz",
        "perl-doc": "**/*.pod",
        "libpython3.11-stdlib": "**/*.py",
    },
    "other": {
        "dict-wn": "**/*.dict.dz",
        "git-doc": "**/*.txt",
        "dict-foldoc": "**/*.dict.dz",
        "libstdc++-12-dev": "**/bits/*.h",
    },
}


def _download(package: str, pattern: str) -> bytes:
    with tempfile.TemporaryDirectory() as name:
        subprocess.run(["apt-get", "-qq", "download", package], cwd=name, check=True, timeout=600)
        subprocess.run(["dpkg-deb", "-x", *Path(name).glob("*.deb"), name], check=True, timeout=600)
        files = sorted(it for it in Path(name).glob(pattern) if not it.is_symlink())
        text = b"".join(
            gzip.decompress(it.read_bytes()) if it.suffix == ".dz" else it.read_bytes()
            for it in files
        )
    if len(text) < PART:
        raise SystemExit(f"error: {package} has {len(text):,} bytes of text, and not {PART:,}")
    return text[:PART]


def read(name: str) -> bytes:
    """The sources, one after another. The first call downloads them."""
    if not (path := FOLDER / f"{name}.txt").exists():
        text = b"".join(_download(*source) for source in SOURCES[name].items())
        FOLDER.mkdir(parents=True, exist_ok=True)
        path.with_suffix(".part").write_bytes(text)
        path.with_suffix(".part").rename(path)
    return path.read_bytes()
