"""Compiled code equals eager code on random programs. `python -m tests.compiler.fuzz` makes a longer search."""

import pytest

from tests.compiler import varying
from tests.compiler.fuzz import check_program


@pytest.mark.parametrize("seed", range(60))
def test_compiled_equals_eager(seed):
    check_program(seed)


@pytest.mark.parametrize("seed", range(60, 68))
def test_compiled_equals_eager_on_each_processor(processor, seed):
    check_program(seed)


@pytest.mark.parametrize("seed", range(16))
def test_polymorphic_programs_equal_eager_code(seed):
    varying.check_program(seed)


@pytest.mark.parametrize("seed", range(16, 18))
def test_polymorphic_programs_equal_eager_code_on_each_processor(processor, seed):
    varying.check_program(seed)
