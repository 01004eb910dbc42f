"""Importing bluefog, and training with it, leave other libraries as they were."""

from pathlib import Path

import pytest

from rank_programs import run_plain


@pytest.mark.thorough
def test_no_class_or_function_of_torch_is_changed(tmp_path):
    code = f"""
        import os, sys
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = {str(tmp_path / "cache")!r}
        sys.path.append({str(Path(__file__).parents[1])!r})
        import torch, library_snapshot
        model = torch.nn.Linear(2, 1)
        inner = torch.optim.SGD(model.parameters(), lr=0.1)
        snapshot = library_snapshot.Snapshot("torch")
        import bluefog.torch as bf
        bf.init()
        optimizer = bf.DistributedWinPutOptimizer(inner, model)
        model(torch.ones(2)).backward()
        optimizer.step()
        print(snapshot.changes())
    """
    assert run_plain(tmp_path, code) == (0, ["[]"], "")


def test_the_numpy_interface_imports_no_framework(tmp_path):
    code = """
        import sys, bluefog.numpy
        print(sys.modules.keys() & {"torch", "tensorflow", "keras", "ipyparallel"})
    """
    assert run_plain(tmp_path, code) == (0, ["set()"], "")
