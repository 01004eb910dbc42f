"""The manual's links, quoted messages, names and reference agree with the repository."""

import ast
import re
import subprocess
import sys
from dataclasses import fields
from functools import cache
from urllib.parse import unquote, urlsplit

import pytest
from bfrun_harness import BFRUN

from bluefog._process import settings as _settings
from manual import pages
from manual.pages import ROOT
from marks import needs_jax, needs_tensorflow


@cache
def leads_somewhere(page, link):
    address = urlsplit(link)
    if address.scheme:
        return True
    target = (
        ((ROOT / page).parent / unquote(address.path)).resolve() if address.path else ROOT / page
    )
    if not (target.exists() and target.is_relative_to(ROOT)):
        return False
    return not address.fragment or unquote(address.fragment) in pages.anchors(target)


@pytest.mark.parametrize("page", pages.PAGES)
def test_links(page):
    links = [
        it.attrGet("href") or it.attrGet("src") for it in pages.inline(page, "link_open", "image")
    ]
    assert [link for link in links if not leads_somewhere(page, link)] == []


def test_a_broken_link_is_noticed():
    assert leads_somewhere("docs/training.md", "reliability.md#going-on---min-np")
    for link in ["nowhere.md", "#nowhere", "reliability.md#going-on", "../.."]:
        assert not leads_somewhere("docs/training.md", link)


@cache
def texts_in_the_source():
    """Python's strings, and Rust's lines with their continuations. Neither comments nor tests."""
    texts = []
    for path in ROOT.glob("python/bluefog/**/*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        for node in nodes:
            if isinstance(node, ast.JoinedStr):
                texts.append(
                    "".join(
                        it.value if isinstance(it, ast.Constant) else "{}" for it in node.values
                    )
                )
            elif isinstance(node, ast.Constant) and node not in docstrings:
                texts.append(str(node.value))
    for path in (*ROOT.glob("*/src/**/*.rs"), *ROOT.glob("*/*/src/**/*.rs")):
        if path.name != "tests.rs":
            code = re.split(r"#\[cfg\(test\)\]\n.*mod tests \{", path.read_text(encoding="utf-8"))[
                0
            ]
            lines = re.sub(r"\\\n\s*", "", code).splitlines()
            texts += [line for line in lines if '"' in line and not line.lstrip().startswith("//")]
    return texts


def is_in_the_source(message):
    pattern = re.compile(".*".join(map(re.escape, message.split("…"))), re.S)
    return any(map(pattern.search, texts_in_the_source()))


def test_the_messages_in_troubleshooting():
    """A row's first cell quotes them, with `…` for what varies."""
    tokens = pages.tokens("docs/troubleshooting.md")
    rows = [
        i
        for i, it in enumerate(tokens[:-1])
        if (it.type, tokens[i + 1].type) == ("tr_open", "td_open")
    ]
    cells = [
        [it.content for it in tokens[row + 2].children if it.type == "code_inline"] for row in rows
    ]
    assert cells
    assert all(cells)
    assert [message for cell in cells for message in cell if not is_in_the_source(message)] == []
    assert not is_in_the_source("rank … has shut down or eloped")


def mentioned(pattern, among=pages.PAGES):
    """The matches within these pages' inline code."""
    spans = (span.content for page in among for span in pages.inline(page, "code_inline"))
    return {found for span in spans for found in re.findall(pattern, span)}


def test_calls_in_prose_are_in_the_reference():
    reference = (ROOT / "docs/reference.md").read_text(encoding="utf-8")
    paths = re.findall(r"^#+ `(bluefog\S+)`$", reference, re.M)
    names = mentioned(r"\bbf\.(\w+)\b(?!…)")
    assert names
    assert names - {path.rpartition(".")[2] for path in paths} == set()


def test_the_settings_are_those_of_the_code():
    declared = {*(it.name.upper() for it in fields(_settings.Settings)), *_settings.IGNORED}
    assert mentioned(r"BLUEFOG_(\w+)", ["docs/settings.md"]) == declared
    assert mentioned(r"BLUEFOG_(\w+)") - declared == set(_settings.INTERNAL)


def test_every_option_of_bfrun_is_described():
    usage = subprocess.check_output([BFRUN, "--help"], text=True, timeout=60)
    flags = set(re.findall(r"--\w[\w-]*", usage))
    assert flags - mentioned(r"--\w[\w-]*", ["docs/launching.md"]) == {"--help"}


@needs_jax
@needs_tensorflow
@pytest.mark.thorough
def test_the_reference_is_up_to_date(tmp_path):
    fresh = tmp_path / "reference.md"
    subprocess.run([sys.executable, ROOT / "docs/reference.py", fresh], check=True, timeout=240)
    committed = (ROOT / "docs/reference.md").read_text(encoding="utf-8")
    assert committed.splitlines() == fresh.read_text(encoding="utf-8").splitlines(), (
        "run `make docs`"
    )
