"""Every block of Python in the manual runs.

A page's blocks run in order on all ranks of a job, and share their names. One that imports bluefog
and calls `init` is a whole program, and starts from nothing. A page that begins with a fragment has
the names in surroundings.py. A `text output` block holds what the block before it prints, sorted,
with `...` for anything. Blocks that drive a notebook's cluster run by themselves, outside any job.
"""

import doctest
import io
import os
import re
import subprocess
import sys
from contextlib import ExitStack, redirect_stdout

import pytest

import bluefog.numpy as bf
from manual import pages
from marks import needs_jax, needs_tensorflow

ON_A_CLIENT = re.compile(r"^(import|from) (ipyparallel|bluefog\.notebook)", re.M)
IMPORTS_BLUEFOG = re.compile(r"^(>>> )?(import|from) bluefog", re.M)


def for_ranks(page):
    blocks = pages.blocks("python", "text output", pages=[page])
    return [block for block in blocks if not ON_A_CLIENT.search(block.text)]


def job_for(blocks):
    # TensorFlow can crash a process that has loaded torch's compiler, and is slow to import.
    has_tensorflow = any("tensorflow" in block.text for block in blocks)
    # JAX starts threads, and warns in every later test that forks.
    has_jax = any("bluefog.jax" in block.text for block in blocks)
    is_apart = has_tensorflow or has_jax
    marks = [pytest.mark.ranks(fork=not is_apart)]
    marks += [needs_tensorflow] * has_tensorflow + [needs_jax] * has_jax
    marks += [pytest.mark.thorough] * is_apart
    return pytest.param(blocks, (2 if is_apart else 4, "auto"), marks=marks, id=blocks[0].page)


def execute(block, names):
    """Returns what it printed."""
    path, printed = str(pages.ROOT / block.page), io.StringIO()
    if block.text.startswith(">>>"):
        session = doctest.DocTestParser().get_doctest(block.text, names, path, path, block.line)
        results = doctest.DocTestRunner().run(session, out=printed.write, clear_globs=False)
        assert not results.failed, printed.getvalue()
        names.update(session.globs)
    else:
        with redirect_stdout(printed):
            # Padded, so that a traceback gives the line of the page.
            exec(compile("\n" * block.line + block.text, path, "exec"), names)
    return printed.getvalue()


def play(blocks, folder):
    """Returns what the last block of Python printed on this rank."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        names, printed = {}, ""
        if not IMPORTS_BLUEFOG.search(blocks[0].text):
            from manual import surroundings

            names = surroundings.names(patch)
        for block in blocks:
            if block.language == "text output":
                lines = "".join(bf.allgather_object(printed)).splitlines(keepends=True)
                ours = "".join(sorted(lines))
                matches = doctest.OutputChecker().check_output(block.text, ours, doctest.ELLIPSIS)
                assert matches, f"{block} should read:\n{ours}"
                continue
            if IMPORTS_BLUEFOG.search(block.text) and ".init(" in block.text:
                bf.shutdown()
                names = {"__name__": "__main__"}
            printed = execute(block, names)
    return printed


@pytest.mark.parametrize(
    ("blocks", "job_shape"),
    [job_for(blocks) for blocks in map(for_ranks, pages.PAGES) if blocks],
    indirect=["job_shape"],
)
def test_a_page_on_ranks(blocks, tmp_path):
    printed = play(blocks, tmp_path)
    if blocks[0].page == "README.md":
        assert float(printed.split("loss ")[1]) < 0.01


@pytest.mark.thorough
@pytest.mark.parametrize(
    "block", [it for it in pages.blocks("python") if ON_A_CLIENT.search(it.text)], ids=str
)
def test_a_block_on_a_client(block, tmp_path):
    from notebook.ibfrun_harness import private, started

    with ExitStack() as stack:
        if "Cluster(" not in block.text:
            stack.enter_context(started(tmp_path, 1))
        command, env = [sys.executable, "-c", block.text], os.environ | private(tmp_path)
        subprocess.run(command, cwd=tmp_path, env=env, check=True, timeout=120)


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    ("texts", "complaint"),
    [
        (["import bluefog.numpy as bf\nbf.init()\nmodel"], "'model' is not defined"),
        (["bf.no_such_call()"], "no_such_call"),
        ([">>> 1 + 1\n3\n"], "Got:"),
        (["print(bf.rank())", "0\n1\n2\n"], "should read"),
    ],
)
def test_a_wrong_page_fails(texts, complaint, tmp_path):
    languages = zip(["python", "text output"], texts, strict=False)
    with pytest.raises(Exception, match=complaint):
        play([pages.Block("wrong.md", 1, *block) for block in languages], tmp_path)
