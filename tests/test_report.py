"""`bf.stats()`, and `bfrun report` on the timelines of real jobs."""

import json
import shutil
import signal
import subprocess
import threading
import time
from collections import Counter
from html.parser import HTMLParser
from pathlib import Path

import bfrun_harness
import numpy as np
import pytest
import torch

import bluefog.torch as bf
from bluefog.common.util import env
from elastic.open_jobs import OpenJob, training
from rank_programs import program

AWKWARD = '</td><script>alert("a")</script> &amp; \\ \n <img src=x onerror=b()> \u00e9'
STEPS, BYTES, DELAY = 10, 300_000, 0.05
#: Each rank sends to the next. Rank 2 is slow; rank 0 is killed once the others have its steps.
RING = f"""
    import json
    bf.init()
    edges = dict(self_weight=0.5, src_weights={{(rank - 1) % 4: 0.5}}, dst_weights=[(rank + 1) % 4])
    for step in range({STEPS}):
        with bf.timeline_context({AWKWARD!r}, {AWKWARD!r}):
            time.sleep({DELAY} * (rank == 2))
        bf.neighbor_allreduce(np.ones({BYTES // 8}), name={AWKWARD!r}, **edges)
    bf.barrier()
    Path(f"stats{{rank}}").write_text(json.dumps(bf.stats()))
    mark(f"done{{rank}}")
    if rank == 0:
        bf.timeline_start_activity("last", "words")
        wait_for("done1", "done2", "done3")
        while "words" not in Path("t0.json").read_text():
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGKILL)
    bf.barrier()
"""


class Page(HTMLParser):
    """Its tags, and for each section the rows of its tables."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.rows, self.text = set(), set(), {}, ""
        self.section = self.cell = None
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)
        if tag == "section":
            self.section = self.rows[dict(attributes)["id"]] = []
        elif tag == "tr":
            self.section.append([])
        elif tag == "td":
            self.cell = ""

    def handle_data(self, data):
        self.text += data
        if self.cell is not None:
            self.cell += data

    def handle_endtag(self, tag):
        if tag == "td":
            self.section[-1].append(self.cell)
            self.cell = None
        elif tag == "tr" and not self.section[-1]:
            self.section.pop()

    def edges(self, section):
        rows = (row for row in self.rows[section] if len(row) == 3)
        return {(int(a), int(b)): float(value) for a, b, value in rows}


def report(folder, *arguments):
    command = [bfrun_harness.BFRUN, "report", *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=60)


def outputs(folder):
    """The page, the merged trace's events, and the notices."""
    done = report(folder, "t")
    assert done.returncode == 0, done.stderr
    events = json.loads((folder / "t-report.json").read_text())["traceEvents"]
    return Page(folder / "t-report.html"), events, done.stderr.splitlines()


def marks(events):
    return [event for event in events if event["ph"] in "BEbe"]


def rewrite(path, change):
    events = json.loads(path.read_text())
    for event in events[1:]:
        change(event)
    path.write_text("[\n" + ",\n".join(map(json.dumps, events)) + "\n]\n")


@pytest.fixture(scope="module")
def ring(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ring")
    arguments = ["--min-np", "3", "--timeline-filename", "t", *program(4, RING)]
    status, _, errors = bfrun_harness.run(folder, arguments)
    assert status == 0, errors
    return folder


@pytest.fixture
def folder(ring, tmp_path):
    return shutil.copytree(ring, tmp_path / "copy")


def test_timelines_of_format_1_open_whole(tmp_path):
    """Version 0.4.0 wrote these files. Never change them."""
    folder = shutil.copytree(Path(__file__).parent / "timelines/format_1", tmp_path / "copy")
    page, events, notices = outputs(folder)
    assert notices == []
    assert "3 ranks, 3.07 s, 147 events, 35.6 KiB sent" in page.text
    assert "rank 0: the others waited 1.29 s for it in all, and it waited 616 ms" in page.text
    assert len(marks(events)) == 147
    assert [row[2] for row in page.rows["losses"]] == [
        "Lost: rank 0 was killed by SIGKILL",
        "It raised an exception, or exited with an error code.",
    ]
    assert page.rows["losses"][0][3].startswith("save model for ")
    assert all(text in page.text for text in ("2.449e0 at", "The last was not finite"))
    assert [row[1::3] for row in page.rows["clocks"]] == [["node1", "0 µs"]] * 3


def test_the_page_has_the_graph_the_slow_rank_and_the_loss(folder):
    page, _, notices = outputs(folder)
    assert notices == []
    stats = [json.loads((folder / f"stats{rank}").read_text()) for rank in range(4)]
    sent = {(rank, (rank + 1) % 4): STEPS * BYTES for rank in range(4)}
    assert page.edges("traffic") == sent == {(a, b): stats[a][f"bytes_to/{b}"] for a, b in sent}
    assert "The slowest is rank 2" in page.text
    for rank in (1, 3):
        waited = stats[rank]["seconds_waiting_for/2"]
        assert page.edges("waits")[rank, 2] >= waited - 1e-6 > STEPS * DELAY / 4
    assert [row[0] for row in page.rows["time"]] == list("0123")
    ((rank, _, cause, unfinished),) = page.rows["losses"]
    assert (rank, cause) == ("0", "Lost: rank 0 was killed by SIGKILL")
    assert unfinished.startswith("words last for ")


@pytest.mark.parametrize(
    ("waits", "missing", "verdict"),
    [
        # The hub of a star passes the delay on to two ranks.
        ({(0, 3): 10, (1, 0): 12, (2, 0): 12}, [], "rank 3: the others waited 10.0 s"),
        # Rank 2 meets each of the others in turn, and they then wait for one another.
        (
            {(a, b): 2 if a == 2 else 4 for a in range(4) for b in range(4) if a != b},
            [],
            "rank 2: the others waited 12.0 s",
        ),
        ({(2, 1): 10, (3, 2): 10}, [2], "may only have passed a delay on"),
    ],
)
def test_the_slowest_rank_is_where_a_delay_begins(folder, waits, missing, verdict):
    left = dict(waits)

    def set_waits(event):
        if event["name"] == "bluefog_counters":
            own = [edge for edge in left if edge[0] == event["pid"]]
            event["args"]["peers"] = [[edge[1], 0, 0, 1e6 * left.pop(edge)] for edge in own]

    for rank in range(4):
        rewrite(folder / f"t{rank}.json", set_waits)
    for rank in missing:
        (folder / f"t{rank}.json").unlink()
    assert verdict in outputs(folder)[0].text


@pytest.mark.parametrize("ending", ["sys.exit(3)", "bf.shutdown(); 1 / 0", "1 / 0"])
def test_a_rank_that_fails_is_not_taken_to_have_finished(tmp_path, ending):
    code = f"import sys; bf.init(); {ending}"
    status, _, _ = bfrun_harness.run(tmp_path, ["--timeline-filename", "t", *program(1, code)])
    assert status != 0
    ((rank, _, cause, _),) = outputs(tmp_path)[0].rows["losses"]
    assert (rank, cause) == ("0", "It raised an exception, or exited with an error code.")


def test_names_stay_text_and_the_trace_has_every_event(folder):
    rewrite(folder / "t1.json", lambda event: event["args"].update(host=AWKWARD))
    page, events, _ = outputs(folder)
    assert [f"{AWKWARD} {AWKWARD}", str(4 * STEPS)] in [row[:2] for row in page.rows["activities"]]
    assert page.rows["clocks"][1][1] == AWKWARD
    assert not page.tags & {"script", "img", "link", "iframe"}
    assert not page.attributes & {"src", "href", "onerror"}

    def count(events):
        return Counter((it["pid"], it["ph"], it["name"], it["args"]["tensor"]) for it in events)

    written = [it for path in folder.glob("t?.json") for it in json.loads(path.read_text())]
    assert count(marks(events)) == count(marks(written))
    assert [event["name"] for event in events if event["ph"] == "i"] == ["rank 0 is lost"]


def test_clocks_that_differ_are_aligned(folder):
    def move(event):
        event["ts"] += 1e6 * [0, 3600, -7, 0.5][event["pid"]]
        if event["name"] == "bluefog_job":
            event["args"]["host"] = f"host{event['pid']}"

    before = np.array([event["ts"] for event in marks(outputs(folder)[1])])
    for path in folder.glob("t?.json"):
        rewrite(path, move)
    page, events, _ = outputs(folder)
    moved = np.array([event["ts"] for event in marks(events)]) - before
    # The true offsets lie within the bounds that the page gives, however busy the machine was.
    bounds = [row[4].split() for row in page.rows["clocks"]]
    doubt = max(float(value) * {"µs": 1, "ms": 1e3}[unit] for value, unit in bounds)
    assert np.ptp(moved) <= 2.1 * doubt + 2 < 4e5


def test_files_that_are_cut_missing_or_of_another_job(folder):
    whole = outputs(folder)[0].edges("traffic")
    text = (folder / "t1.json").read_text()
    (folder / "t1.json").write_text(text[: text.index("MPI_BARRIER")] + "\0" * 99)
    rewrite(folder / "t3.json", lambda event: event["args"].update(job="old") or event.update(ts=1))
    shutil.copy(folder / "t0.json", folder / "t10.json")
    (folder / "t4.json").touch()
    (folder / "t5.json").symlink_to("nowhere")
    # What a reading finds if a running job has written more meanwhile.
    (folder / "t2.json").write_text((folder / "t2.json").read_text()[:-3] + ",\n{")
    page, _, notices = outputs(folder)
    assert notices == [
        "notice: t4.json is left out, since it does not begin as a timeline does",
        "notice: t5.json is left out, since it cannot be read: "
        "No such file or directory (os error 2)",
        "notice: t10.json is left out, since it is not the timeline of rank 10",
        "notice: t3.json is left out, since an earlier job wrote it",
        "notice: t1.json is read without 1 damaged line",
        "notice: there is no timeline of rank 3; each rank writes on its own host",
    ]
    assert all(notice.removeprefix("notice: ") in page.text for notice in notices)
    assert page.edges("traffic") == whole
    assert "timeline stops" in page.rows["losses"][1][2]
    assert "ENQUEUE_BARRIER" in page.rows["losses"][1][3]


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ([], "the following required arguments were not provided: <PREFIX>"),
        (["t0.json"], "found no timeline with the prefix t0.json"),
        (["none/t"], "cannot read none/"),
        (["t", "-o", "t1"], "the report would overwrite the timeline t1.json"),
        (["t", "-o", "t1.json/x"], "cannot write t1.json/x.json"),
        (["later"], "another version of bluefog wrote later0.json"),
    ],
)
def test_mistakes_are_named_and_change_nothing(folder, arguments, error):
    shutil.copy(folder / "t0.json", folder / "later0.json")
    rewrite(folder / "later0.json", lambda event: event["args"].update(format=2))
    before = {path: path.read_bytes() for path in folder.glob("*.*")}
    done = report(folder, *arguments)
    assert (done.returncode > 0, done.stderr.splitlines()[0]) == (True, f"error: {error}")
    assert {path: path.read_bytes() for path in folder.glob("*.*")} == before


@pytest.mark.ranks(2, transports=("auto", "mpi"))
def test_stats_count_bytes_and_share_out_all_the_time(tmp_path):
    def release_rank_1():
        bfrun_harness.wait_until(
            lambda: bf.stats()["seconds/waiting"] > before["seconds/waiting"] + 0.1
        )
        (tmp_path / "waited").touch()

    peer = 1 - bf.rank()
    bf.barrier()
    outer, before, inner = time.monotonic(), bf.stats(), time.monotonic()
    # Rank 1 makes no call until rank 0 has counted a wait for it.
    if bf.rank() == 0:
        threading.Thread(target=release_rank_1).start()
    else:
        bfrun_harness.wait_until((tmp_path / "waited").exists)
    before_calls = time.monotonic() - inner
    for length in (1, 1 << 20):
        bf.wait(bf.neighbor_allreduce_nonblocking(torch.ones(length)))
        bf.neighbor_allreduce(torch.ones(length))
    inner, after, outer = time.monotonic() - inner, bf.stats(), time.monotonic() - outer
    gain = {name: value - before.get(name, 0) for name, value in after.items()}
    assert {type(value) for value in after.values()} == {int, float}
    assert (gain["calls"], after["ranks_lost"]) == (4, 0)
    assert gain["bytes/sent"] == gain[f"bytes_to/{peer}"] == 8 + (8 << 20)
    # What the peer sends early may come before the first reading.
    assert gain["bytes/received"] == gain[f"bytes_from/{peer}"] == pytest.approx(8 << 20, abs=8)
    seconds = [gain[f"seconds/{name}"] for name in ("computing", "transferring", "waiting")]
    assert inner <= sum(seconds) <= outer
    assert seconds[1] > 0
    assert seconds[0] >= before_calls
    assert bf.rank() == 1 or seconds[2] > 0.1
    assert gain[f"seconds_waiting_for/{peer}"] == pytest.approx(seconds[2], abs=1e-6)


@pytest.mark.ranks(2)
def test_the_consensus_distance_is_recorded(tmp_path):
    bf.shutdown()
    with env(BLUEFOG_TIMELINE=tmp_path / "t"):
        bf.init()
    assert "consensus_distance" not in bf.stats()
    model = torch.nn.Linear(1, 1, bias=False)
    for apart in (8, torch.nan, 0, 0.5):
        torch.nn.init.constant_(model.weight, apart * bf.rank())
        bf.consensus_distance(model)
    assert bf.stats()["consensus_distance"] == 0.25
    bf.barrier()
    if bf.rank() == 0:
        page, events, _ = outputs(tmp_path)
        ours = [it["args"] for it in events if (it["name"], it["pid"]) == ("consensus", 0)]
        assert ours == [{"distance": distance} for distance in (4, 0, 0.25)]
        assert all(text in page.text for text in ("4.000e0 at", "not finite", "was 2.500e-1"))


def test_arrivals_and_losses_are_shown_and_no_timeline_is_overwritten(tmp_path):
    with OpenJob(tmp_path, training()) as job:
        launcher = job.open("-np 2 --min-np 1 --max-np 3 --respawn 2 --timeline-filename t")
        for count in 1, 2:
            job.wait_for_members(0, 1)
            job.signal(signal.SIGKILL, 1)
            known = {it["pid"] for it in job.notes("step")}
            for start in job.wait_for("start", count, is_newcomer=True):
                job.wait_for("step", 1 if start["pid"] in known else 3, pid=start["pid"])
        other = job.join(env={"BLUEFOG_TIMELINE": "t"})
        job.wait_for_members(0, 1, 2)
        assert [status for status, _ in job.finish(launcher, other)] == [0, 0]
    page, events, notices = outputs(tmp_path)
    lost = ["1", "Lost: rank 1 was killed by SIGKILL"]
    changes = [lost, ["1", "Joined"]] * 2 + [["2", "Joined"]]
    assert ([row[1:] for row in page.rows["members"]], notices) == (changes, [])
    assert [[row[0], row[2]] for row in page.rows["losses"]] == [lost] * 2
    assert [row[0] for row in page.rows["time"]] == list("01112")
    assert all("unknown" not in row[-1] for row in page.rows["clocks"])
    assert "3 came and 2 went" in page.text
    assert len({event["pid"] for event in marks(events)}) == 5
