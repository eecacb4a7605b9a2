"""The studies that fidelity.py runs, one for each kind of data."""
