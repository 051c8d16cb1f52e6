"""Paddle's operators and tensor functions give the same when traced, over dtypes and scalars."""

import inspect
import operator
import re
import warnings

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest

import paddle_pp_passes as pp
from paddle_pp_passes.frontend.tracer.patches import patched_tracer
from paddle_pp_passes.paddle_internals.patching import Wrapper
from tests.support.traced import run_traced

DTYPES = ["bool", "uint8", "int32", "int64", "float32", "float64"]
ARITHMETIC = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow"]
OPERATORS = [*ARITHMETIC, "and_", "or_", "xor", "lshift", "rshift", "eq", "ne", "lt", "ge"]
SMALL = [True, 2, 0.5, 0.1, np.float64(0.3)]
LARGE = [-3, 2**24 + 1]
# Each is a Python number in dynamic mode, and a traced one here.
TRACED = {"size": lambda x: x.shape[0], "share": lambda x: x.shape[0] / 1.5}
NOT_FUNCTIONS_OF_VALUES = re.compile(
    "rand|normal|uniform|bernoulli|multinomial|poisson|dropout|empty|binomial|gamma|seed|set_|"
    "save|load|able|summary|flops|gumbel|rrelu|exponential|create_|init|fractional|top_p|dlpack"
)
TAKE_NUMBERS = {"y", "other", "min", "scale", "fill_value", "exponent", "alpha", "threshold"}


def array(dtype, other=False):
    numbers = np.array([[2, 3, 2], [4, 2, 1]] if other else [[3, 1, 2], [7, -5, 2]])
    if dtype == "bool":
        return numbers > 2 - 2 * other
    return (abs(numbers) if dtype == "uint8" else numbers * 1.1).astype(dtype)


def differences(cases, dtypes):
    """Of those that dynamic mode runs: what is wrong with each, or that it is refused."""
    arrays, wanted = [array(dtypes[0]), array(dtypes[1], other=True)], {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name, case in cases.items():
            try:
                wanted[name] = np.asarray(case(*map(paddle.to_tensor, arrays)))
            except Exception:
                continue
        assert len(wanted) > len(cases) / 5
        return dict(_compare([(name, cases[name], want) for name, want in wanted.items()], arrays))


def _compare(cases, arrays):
    """All in one program, which is halved around a refusal."""

    def run_all(x, y):
        return [case(x, y) for _, case, _ in cases]

    try:
        found = run_traced(run_all, arrays, free=True)
    except (pp.Error, ValueError, RuntimeError):  # The executor may lack a kernel.
        if len(cases) == 1:
            yield cases[0][0], "refused"
        else:
            for part in (cases[: len(cases) // 2], cases[len(cases) // 2 :]):
                yield from _compare(part, arrays)
        return
    for (name, _, want), got in zip(cases, map(np.asarray, found), strict=True):
        tolerance = {"float64": 1e-12, "float32": 1e-6}.get(want.dtype.name, 0)
        if "pow" in name and tolerance:  # Dynamic mode's kernel rounds an exponent to float32.
            tolerance = 1e-6
        if (got.dtype, got.shape) != (want.dtype, want.shape):
            yield name, f"{got.dtype}{got.shape}, not {want.dtype}{want.shape}"
        elif not (np.allclose(got, want, tolerance, 0, True) if tolerance else (got == want).all()):
            yield name, f"{got.ravel()[:2]}, not {want.ravel()[:2]}"


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_operators_with_numbers(dtype):
    cases = {f.__name__: lambda x, _, f=f: f(x) for f in (operator.neg, abs, operator.invert)}
    for name in OPERATORS:
        f, is_steep = getattr(operator, name), name in ("pow", "lshift", "rshift")
        numbers = SMALL if is_steep or dtype == "uint8" else SMALL + LARGE
        for label, make in ({repr(n): lambda _, n=n: n for n in numbers} | TRACED).items():
            cases[name, label] = lambda x, _, f=f, make=make: f(x, make(x))
            cases[label, name] = lambda _, y, f=f, make=make: f(make(y), y)
    found = differences(cases, [dtype] * 2)
    # Paddle has few kernels for uint8, and only dynamic mode has some of those.
    assert {k: v for k, v in found.items() if (dtype, v) != ("uint8", "refused")} == {}


@pytest.mark.parametrize("first", ["bool", "int32", "float32"])
@pytest.mark.parametrize("second", ["int32", "int64", "float64"])
def test_operators_with_tensors(first, second):
    cases = {}
    for name in OPERATORS:
        f = getattr(operator, name)
        cases[name], cases[name, "no axes"] = f, lambda x, y, f=f: f(x, y[0, 1])
        cases[name, "array"] = lambda x, _, f=f: f(x, array(first, other=True))
    found = differences(cases, [first, second])
    assert {k: v for k, v in found.items() if (first, v) != ("bool", "refused")} == {}


def test_free_sizes_compute_as_ints():
    cases = {}
    for name in [*OPERATORS, "le", "gt"]:
        f = getattr(operator, name)
        for n in (True, 3, -3, 0.75, 2**40 + 1)[: 4 if name in ("pow", "lshift", "rshift") else 5]:
            cases[name, n] = lambda x, _, f=f, n=n: f(x.shape[0] * 5, n)
            cases[n, name] = lambda x, _, f=f, n=n: f(n, x.shape[0])
            cases["negative", name, n] = lambda x, _, f=f, n=n: f(-x.shape[0] * 5, n)
    cases = {k: case for k, case in cases.items() if k != ("negative", "pow", 0.75)}  # Complex.
    assert differences(cases, ["float32"] * 2) == {}


def calls_of(function):
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:
        return
    required = sum(each.default is each.empty and each.kind.value < 2 for each in parameters)
    if parameters and parameters[0].name in ("x", "input"):
        second = parameters[1].name if len(parameters) > 1 else None
        if required == 1:
            yield "x", lambda f, x, y: f(x)
        if required == 2 and second in ("y", "other", "label"):
            yield "x, y", lambda f, x, y: f(x, y)
        for label, make in {"2": lambda _: 2, "1.7": lambda _: 1.7, **TRACED}.items():
            if required <= 2 and second in TAKE_NUMBERS:
                yield f"x, {label}", lambda f, x, y, make=make: f(x, make(x))


def first_tensor(result):
    result = result[0] if isinstance(result, (list, tuple)) else result
    assert isinstance(result, paddle.Tensor)
    return result


@pytest.mark.parametrize("dtype", ["int64", "float64"])
def test_functions(dtype):
    cases = {
        (name, form): lambda x, y, m=m, name=name, call=call: first_tensor(
            call(getattr(m, name), x, y)
        )
        for m in (paddle, F)
        for name in m.__all__
        if inspect.isroutine(getattr(m, name)) and not name.endswith("_")
        if not NOT_FUNCTIONS_OF_VALUES.search(name)
        for form, call in calls_of(getattr(m, name))
    }
    found = differences(cases, [dtype] * 2)
    refused = [name for name, outcome in found.items() if outcome == "refused"]
    assert {name: outcome for name, outcome in found.items() if outcome != "refused"} == {}
    assert len(refused) < len(cases) / 10, refused


def test_constants():
    cases = {
        (repr(data), dtype): lambda x, _, data=data, dtype=dtype: paddle.to_tensor(data, dtype)
        for data in (0.1, [0.1, 2], 2**40 + 1, True, *map(array, DTYPES))
        for dtype in (None, "float64", "int64")
    }
    assert differences(cases, ["float32"] * 2) == {}


def test_a_wrapper_is_equal_to_what_it_wraps():
    before = dict(vars(paddle))
    with patched_tracer():
        pairs = [(before[name], now) for name, now in vars(paddle).items() if type(now) is Wrapper]
    assert len(pairs) > 50
    for function, wrapper in pairs:
        assert wrapper == function == wrapper and {function: 1}[wrapper]
        assert wrapper.__name__ == function.__name__


def test_wrappers_add_up():
    def into(x, y):
        paddle.remainder(x, x.shape[0], out=y)
        return y

    assert differences({"remainder": into}, ["float32"] * 2) == {}
