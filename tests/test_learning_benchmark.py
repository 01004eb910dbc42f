"""The learning benchmark resumes from its results' file."""

import json
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_it_keeps_finished_runs_and_drops_a_line_that_was_cut_short(tmp_path, monkeypatch):
    for folder in ("examples", "benchmarks/learning"):
        monkeypatch.syspath_prepend(ROOT / folder)
    import plan

    run, result, path = plan.Run("diloco", 0.03), plan.Result([2.5], 0.1), tmp_path / "runs.jsonl"
    line = json.dumps([run, result]) + "\n"
    path.write_text(line + line[:20])
    plan.complete([run], path, workers=1)
    assert path.read_text() == line
    assert plan.read(path) == {run: result}
