"""Every registered method keeps the contract, as soon as it is registered."""

import pytest

from fedley.methods import METHODS
from fedley.testing import check_contract


@pytest.mark.parametrize("method", [*METHODS, "fedeas+replay+fedprox+fedlbw+scaffold"])
def test_method_keeps_the_contract(method):
    check_contract(method)
