"""The families of detectors, each behind the interface in `interface.py`."""
