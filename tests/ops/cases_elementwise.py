"""Operators, ufuncs and activations."""

import operator

import numpy as np
from scipy import special

import tinygrad_lite as tl
from tests.ops.table import FLAG, POSITIVE, Case, an_axis, each, one_of, some_axes
from tinygrad_lite.ops.lstm import lstm_step


def operator_cases(name, **settings):
    """An operator between two arrays, and with a number on either side."""
    apply = getattr(operator, name, divmod)
    return [
        Case(f"a {name} b", "* *", lambda xp, a, b: apply(a, b), **settings),
        Case(f"a {name} number", "*", lambda xp, a: (apply(a, 2), apply(1.5, a)), **settings),
    ]


def activation(name, reference, shapes="*", **options):
    def torch(torch, x, **options):
        renamed = {"dim" if key == "axis" else key: value for key, value in options.items()}
        return getattr(torch.nn.functional, name)(x, **renamed)

    function = getattr(tl, name)
    settings = {"reference": reference, "torch": torch, "integers": False}
    return Case(name, shapes, lambda xp, x, **options: function(x, **options), **settings, **options)


def gelu(x, approximate):
    if approximate == "tanh":
        return x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2
    return x * special.ndtr(x)


def with_gaps(xp, a):
    return xp.where(a > 2, xp.inf, xp.where(a < -2, -xp.inf, xp.where(abs(a) < 0.5, xp.nan, a)))


def bits(xp, a, b):
    a, b = (a * 8).astype(int), abs(b).astype(int)
    return a & b, a | b, a ^ b, ~a, a << b, a >> b, 5 & a, 5 | a, 5 ^ a, 5 << b, 500 >> b


def bit_functions(xp, a, b):
    a, b = (a * 8).astype(int), abs(b).astype(int)
    names = "bitwise_and bitwise_or bitwise_xor left_shift right_shift"
    return [xp.invert(a), *[getattr(xp, name)(a, b) for name in names.split()]]


def lstm_step_in_numpy(x, cell):
    write, forget, new, output = np.split(x, 4, -1)
    cell = special.expit(forget) * cell + special.expit(write) * np.tanh(new)
    return special.expit(output) * np.tanh(cell), cell


CASES = [
    *[case for name in ("add", "sub", "mul", "lt", "le", "gt", "ge", "eq", "ne") for case in operator_cases(name)],
    *[case for name in ("truediv", "pow") for case in operator_cases(name, domain=(1, 3))],
    *[case for name in ("floordiv", "mod", "divmod") for case in operator_cases(name, domain=(1, 3), torch=False)],
    Case("unary operators", "*", lambda xp, a: (-a, +a, abs(a), a**3, a**1, a**0)),
    Case("bit operators", "* *", bits),
    Case("bit functions", "* *", bit_functions),
    *each("negative positive square absolute fabs sign floor ceil trunc fix rint copy real imag conjugate"),
    *each("exp exp2 expm1 sin cos arctan sinh cosh tanh arcsinh sinc deg2rad radians rad2deg degrees"),
    *each("sqrt log log2 log10 log1p", domain=(1, 4)),
    Case("reciprocal", domain=POSITIVE, integers=False),
    Case("cbrt", domain=(-3, -1), torch=lambda torch, x: -((-x) ** (1 / 3))),
    *each("tan arcsin arccos arctanh", domain=(-0.75, 0.75)),
    Case("arccosh", domain=(1.25, 4)),
    Case("modf", torch=lambda torch, x: (x.frac(), x.trunc())),
    *each("round around", decimals=one_of(0, 1, -1), torch=lambda torch, x, decimals: x.round(decimals=decimals)),
    *each("add subtract multiply maximum minimum logaddexp logaddexp2 copysign", "* *"),
    Case("heaviside", "* *", torch=False),
    *each("hypot arctan2", "* *", ties=False),
    *each("divide power remainder", "* *", domain=(1, 3)),
    Case("float_power", "* *", lambda xp, a, b: xp.float_power(a, b).astype(a.dtype), domain=POSITIVE),
    *each("floor_divide divmod", "* *", domain=(1, 3), torch=False),
    Case("fmod", "* *", prepare=lambda a, b: (3 * a, abs(b) + 1)),
    *each("equal not_equal less less_equal greater greater_equal logical_and logical_or logical_xor", "* *"),
    *each("logical_not signbit shape ndim size iscomplexobj isrealobj zeros_like ones_like"),
    Case("empty_like", "*", lambda xp, a: xp.empty_like(a).shape),
    Case("full_like", "* ", torch=False),
    Case("result_type", "*", lambda xp, a: xp.result_type(a, 1) == a.dtype, torch=False),
    Case("astype", "*", lambda xp, a: (xp.astype(a, int), a.astype(float).astype(a.dtype)), torch=False),
    *each("isclose allclose", "* *", atol=one_of(0.3, 0), rtol=one_of(0, 0.3)),
    Case("array_equal", "* *", equal_nan=FLAG, torch=False),
    *[
        Case(name, "*", lambda xp, a, name=name: getattr(xp, name)(with_gaps(xp, a)))
        for name in ("isnan", "isinf", "isfinite", "isposinf", "isneginf")
    ],
    Case(
        "nan_to_num",
        "*",
        lambda xp, a: xp.nan_to_num(with_gaps(xp, a), nan=1.5, posinf=7, neginf=-7),
        torch=lambda torch, a: torch.where((abs(a) > 2) | (abs(a) < 0.5), 0, a),
    ),
    Case("fmax", "* *", lambda xp, a, b: (xp.fmax(a, b), xp.fmax(xp.where(a > 0, xp.nan, a), b))),
    Case("fmin", "* *", lambda xp, a, b: (xp.fmin(a, b), xp.fmin(a, xp.where(b > 0, xp.nan, b)))),
    Case("clip", "* * *", prepare=lambda a, low, high: (a, -abs(low), abs(high))),
    Case("clip to numbers", "*", lambda xp, a: (a.clip(-1, 1), a.clip(max=1), xp.clip(a, 0, None))),
    Case("where", "* * *", lambda xp, c, a, b: (xp.where(c > 0, a, b), xp.where(c > 0, 1, b))),
    Case("select", "* * *", lambda xp, a, b, c: xp.select([a > 1, a > -1], [a * b, b], c), torch=False),
    Case("choose", "* *", lambda xp, a, b: xp.choose(a.astype(int), [a, b, 2], mode="wrap"), torch=False),
    Case("methods", "*", lambda xp, a: (a.copy(), a.conj(), a.real, a.round(1)), torch=False),
    Case("erf", "*", lambda xp, x: tl.erf(x), reference=special.erf, torch=lambda torch, x: torch.erf(x)),
    Case(
        "a step of an LSTM",
        "n8 n2",
        lambda xp, x, cell: lstm_step(x, cell),
        reference=lstm_step_in_numpy,
        torch=False,
        integers=False,
    ),
    activation("relu", lambda x: np.maximum(x, 0)),
    activation("sigmoid", special.expit),
    activation("softplus", lambda x: np.logaddexp(x, 0)),
    activation("silu", lambda x: x * special.expit(x)),
    activation("gelu", gelu, approximate=one_of("none", "tanh")),
    activation("elu", lambda x, alpha: np.where(x > 0, x, alpha * np.expm1(x)), alpha=one_of(1.0, 0.5)),
    activation("leaky_relu", lambda x, negative_slope: np.maximum(x, x * 0.2), negative_slope=0.2),
    activation("softmax", special.softmax, "#N", axis=an_axis),
    activation("log_softmax", special.log_softmax, "#N", axis=an_axis),
    Case(
        "logsumexp",
        "#N",
        lambda xp, x, **options: tl.logsumexp(x, **options),
        reference=special.logsumexp,
        torch=lambda torch, x, axis, keepdims: x.logsumexp(tuple(range(x.ndim)) if axis is None else axis, keepdims),
        integers=False,
        axis=some_axes,
        keepdims=FLAG,
    ),
]
