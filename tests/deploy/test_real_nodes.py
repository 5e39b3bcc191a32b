from pathlib import Path

import loopback
import pytest


@pytest.mark.slow
def test_on_real_nodes(shared_data):
    loopback.run_tests_inside(Path(__file__).with_name("on_real_nodes.py"))
