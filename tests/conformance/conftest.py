import re
from pathlib import Path

import numpy as np


def pytest_configure(config):
    """NumPy's test module has marks of its own, which differ from one release to the next."""
    source = (Path(np.__file__).parent / "_core/tests/test_multiarray.py").read_text()
    for mark in set(re.findall(r"pytest\.mark\.(\w+)", source)):
        config.addinivalue_line("markers", f"{mark}: in NumPy's tests")
