"""The parts of `speed.py` and `chart.py`."""
