"""Spares pytest's own process the import of the frameworks, which takes many seconds."""

import importlib


def with_modules(runs):
    """Calls `test(runs, common, folder)` with these two modules, inside a process group."""

    def decorate(test):
        def body(tmp_path):
            common = importlib.import_module("integrations.common")
            with common.process_group(tmp_path):
                test(importlib.import_module(f"integrations.{runs}"), common, tmp_path)

        body.__name__, body.__module__ = test.__name__, test.__module__
        return body

    return decorate
