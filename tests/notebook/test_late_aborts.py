"""An engine resumes only past the failures that it has looked at."""

from rank_programs import run_plain


def test_a_failure_that_comes_while_an_engine_resumes_is_not_skipped(tmp_path):
    code = """
        import json
        import bluefog.numpy as bf
        from bluefog._default_group import default_group
        from bluefog.notebook._cells import Cell, CellTracker
        bf.init()
        job = default_group().job
        first, second, third = (Cell("client", number, number, 0) for number in range(3))
        late = [second]
        class Overtaken:
            def aborts(self):
                notes = job.aborts()
                if late:
                    job.abort("late", json.dumps(late.pop()))
                return notes
            job, resume = property(lambda self: self), default_group().resume
        job.abort("early", json.dumps(first))
        cells = CellTracker(Overtaken())
        cells.begin(second)
        print(len(job.aborts()), default_group().generation)
        cells.begin(third)
        print(len(job.aborts()), default_group().generation)
    """
    assert run_plain(tmp_path, code) == (0, ["2 0", "0 1"], "")
