"""`Step`, which is all that an algorithm sees, and the parts behind it. Start at `step.py`."""
