"""The notebooks run from top to bottom, and draw their pictures."""

import re
import sys
from pathlib import Path

import nbformat
import pytest
from bfrun_harness import Job

from notebook.ibfrun_harness import private

NOTEBOOKS = sorted((Path(__file__).parents[2] / "notebooks").glob("*.ipynb"))
#: What each must print.
RESULTS = {
    "1-first-steps": r"mean 1\.5.*rank 2 has failed.*again: 1\.5",
    "2-topologies": r"agrees with the simulation: True",
    "3-optimization": r"gradient tracking: \d\.\de-1\d",
    "4-training": r"averaged model: (9[5-9]|100)\.\d%",
    "5-simulation": r"base_k +(9\d|100)\.\d%.*drift_corrected +(9\d|100)\.\d%.*died: \[3, 7\]",
}
EXECUTE = "import sys, nbclient.cli; sys.exit(nbclient.cli.main())"


@pytest.mark.thorough
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook(tmp_path, path):
    (tmp_path / path.name).write_bytes(path.read_bytes())
    arguments = ["-c", EXECUTE, "--inplace", path.name]
    with Job(tmp_path, arguments, launcher=[sys.executable], env=private(tmp_path)) as job:
        _, errors = job.process.communicate(timeout=240)
        assert job.process.returncode == 0, errors.decode()
        job.wait_until_clean()
    for notebook in (path, tmp_path / path.name):
        cells = nbformat.read(notebook, 4).cells
        outputs = [output for cell in cells for output in cell.get("outputs", ())]
        assert any("image/png" in output.get("data", ()) for output in outputs)
        texts = [it.get("text") or it.get("data", {}).get("text/plain", "") for it in outputs]
        assert re.search(RESULTS[path.stem], "".join(texts), re.S)
