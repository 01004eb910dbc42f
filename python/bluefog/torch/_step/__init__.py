"""`Step`, the interface through which an algorithm acts, and its parts. Start at `step.py`."""
