"""Every scenario, forward and backward, on each family of kernels and on the CPU."""

import pytest
from attention import reference
from attention.scenarios import SCENARIOS


@pytest.mark.parametrize("name", SCENARIOS)
def test_kernels_are_as_exact_as_pytorch(site, name):
    reference.check(SCENARIOS[name](site.device))


@pytest.mark.parametrize("name", SCENARIOS)
def test_the_cpu_path_is_as_exact_as_pytorch(name):
    reference.check(SCENARIOS[name]("cpu"), grad_lse=True)
