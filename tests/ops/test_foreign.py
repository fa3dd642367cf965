"""Array types of other libraries take over as they do from NumPy's arrays (NEP 13 and 18)."""

import operator

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import tinygrad_lite as tl
from tests.ops.comparing import assert_same
from tinygrad_lite.ops.primitive import OVERRIDES

NAMES = "add sub mul truediv floordiv mod pow matmul and_ or_ xor lshift rshift lt le gt ge eq ne"
OPERATORS = [*operator.attrgetter(*NAMES.split())(operator), divmod]
UFUNCS = [each for each in OVERRIDES if isinstance(each, np.ufunc) and each.nin == 2]


class Convertible:
    def __array__(self, dtype=None, copy=None):
        return np.ones(2)


class UfuncsOnly(Convertible):
    def __array_ufunc__(self, ufunc, method, *operands, **options):
        return ufunc, operands


class Duck(UfuncsOnly):
    def __array_function__(self, function, types, arguments, options):
        return function, arguments


class OptsOut(Convertible):
    __array_ufunc__ = None

    def __radd__(self, other):
        return other

    __rmatmul__ = __rpow__ = __gt__ = __radd__


class Converts:
    def __array_ufunc__(self, ufunc, method, *operands, **options):
        return np.asarray(operands[0])


class Subclass(np.ndarray):
    def __array_ufunc__(self, *arguments, **options):
        return NotImplemented

    def __array_function__(self, *arguments):
        return NotImplemented


@pytest.fixture
def x():
    return tl.Tensor([1.0, 2.0], requires_grad=True)


@pytest.mark.parametrize("ufunc", UFUNCS, ids=lambda ufunc: ufunc.__name__)
def test_a_ufunc_defers(ufunc, x):
    called, operands = ufunc(x, duck := Duck())
    assert called is ufunc
    assert list(map(id, operands)) == [id(x), id(duck)]


def test_a_ufunc_defers_with_options_and_methods_that_tensors_lack(x):
    assert np.add(x, Duck(), dtype=float)[0] is np.add
    assert np.add(x, x, out=Duck())[0] is np.add
    assert np.add.outer(x, Duck())[0] is np.add


@pytest.mark.parametrize("function", OPERATORS, ids=lambda function: function.__name__)
def test_an_operator_defers_to_the_same_ufunc_as_for_an_array(function, x):
    assert function(x, Duck())[0] is function(np.ones(2), Duck())[0]
    assert function(Duck(), x)[0] is function(Duck(), np.ones(2))[0]


@pytest.mark.parametrize("function", [operator.add, operator.matmul, operator.pow, operator.lt])
def test_an_operand_that_opts_out_gets_its_reflected_operator(function, x):
    assert function(x, OptsOut()) is x


def test_an_operand_that_opts_out_is_not_converted(x):
    with pytest.raises(TypeError, match="unsupported operand"):
        x * OptsOut()
    with pytest.raises(TypeError, match="own rules"):
        x.detach().__iadd__(OptsOut())


def test_a_function_defers(x):
    assert np.concatenate([x, Duck()])[0] is np.concatenate
    assert np.union1d(x, Duck())[0] is np.union1d


def test_without_a_protocol_for_the_operation_an_operand_is_converted(x):
    assert np.where([True, False], x, UfuncsOnly()).tolist() == [1, 1]
    assert np.concatenate([x, UfuncsOnly()]).tolist() == [1, 2, 1, 1]
    assert (x + Convertible()).tolist() == [2, 3]
    assert tl.Tensor(Duck()).tolist() == [1, 1]


def test_a_foreign_type_cannot_drop_a_gradient(x):
    with pytest.raises(TypeError, match="would drop"):
        x + Converts()


@pytest.mark.parametrize(
    "data", [pd.Series([3.0, 4.0]), pd.DataFrame([[3.0, 4.0]]), np.array([3.0, 4.0]).view(Subclass)]
)
def test_tables_and_subclasses_of_arrays_are_data(data, x):
    (x * data + np.multiply(x, data)).sum().backward()
    assert x.grad.tolist() == [6, 8]


COLUMNS = {
    "polars": lambda values: pl.Series(values),
    "arrow": lambda values: pa.chunked_array([values]),
    "pandas": lambda values: pd.Series(values, index=[1, 0]),
    "nullable": lambda values: pd.Series(values, dtype="Float64"),
    "torch": lambda values: pytest.importorskip("torch").tensor(np.array(values)),
}


@pytest.mark.parametrize("mode", [lambda f: f, tl.jit], ids=["eager", "compiled"])
@pytest.mark.parametrize("kind", COLUMNS)
@pytest.mark.filterwarnings("ignore:tl.jit is tracing at every call")  # A column in a closure is opaque.
def test_a_column_of_another_library_acts_as_its_array(kind, mode, x):
    column = COLUMNS[kind]([3.0, 4.0])

    def results(x, c):
        reflected = np.asarray(c) if kind == "polars" else c
        return x * c, reflected - x, np.maximum(x, c), x > c, np.where(x > 1, x, c), np.append(x, c)

    expected = results(x, np.asarray(column).astype(float))
    assert_same(mode(lambda: results(x, column))(), expected, 0)
    mode(lambda: (x * column).sum().backward())()
    assert x.grad.tolist() == [3, 4]


def test_a_table_of_nullable_columns_is_data(x):
    assert (pd.DataFrame([[3, 4]], dtype="Int64") * x).tolist() == [[3, 8]]


def test_a_traced_array_defers_too():
    class Doubling(Convertible):
        def __array_ufunc__(self, ufunc, method, *operands, **options):
            return 2 * operands[0]

    assert tl.jit(lambda x: x + Doubling())(np.ones(2)).tolist() == [2, 2]
