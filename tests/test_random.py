"""tl.random draws from the right distributions, the same in both modes."""

import math
import multiprocessing
import sys

import numpy as np
import pytest
from scipy import stats

import tinygrad_lite as tl
from tinygrad_lite import nn, random
from tinygrad_lite.random import stream
from tinygrad_lite.sklearn import MLPRegressor
from tinygrad_lite.testing import gradcheck

COUNT = 20_000
CONTINUOUS = {
    "random": (random.random, stats.uniform()),
    "uniform": (lambda size: random.uniform(-1, 3, size), stats.uniform(-1, 4)),
    "standard_normal": (random.standard_normal, stats.norm()),
    "normal": (lambda size: random.normal(2, 3, size), stats.norm(2, 3)),
    "lognormal": (lambda size: random.lognormal(0, 0.5, size), stats.lognorm(0.5)),
    "standard_exponential": (random.standard_exponential, stats.expon()),
    "exponential": (lambda size: random.exponential(2, size), stats.expon(0, 2)),
    "laplace": (lambda size: random.laplace(1, 2, size), stats.laplace(1, 2)),
    "gumbel": (lambda size: random.gumbel(1, 2, size), stats.gumbel_r(1, 2)),
    "logistic": (lambda size: random.logistic(1, 2, size), stats.logistic(1, 2)),
    "rayleigh": (lambda size: random.rayleigh(2, size), stats.rayleigh(0, 2)),
    "standard_gamma": (lambda size: random.standard_gamma(0.5, size), stats.gamma(0.5)),
    "gamma": (lambda size: random.gamma(3, 2, size), stats.gamma(3, 0, 2)),
    "beta": (lambda size: random.beta(2, 5, size), stats.beta(2, 5)),
    "chisquare": (lambda size: random.chisquare(3, size), stats.chi2(3)),
    "dirichlet": (lambda size: random.dirichlet([1, 2, 3], size)[..., 1], stats.beta(2, 4)),
    "f": (lambda size: random.f(3, 7, size), stats.f(3, 7)),
    "noncentral_chisquare": (lambda size: random.noncentral_chisquare(3, 2, size), stats.ncx2(3, 2)),
    "noncentral_f": (lambda size: random.noncentral_f(3, 7, 2, size), stats.ncf(3, 7, 2)),
    "pareto": (lambda size: random.pareto(3, size), stats.lomax(3)),
    "power": (lambda size: random.power(3, size), stats.powerlaw(3)),
    "standard_cauchy": (random.standard_cauchy, stats.cauchy()),
    "standard_t": (lambda size: random.standard_t(4, size), stats.t(4)),
    "triangular": (lambda size: random.triangular(1, 2, 5, size), stats.triang(0.25, 1, 4)),
    "vonmises": (lambda size: random.vonmises(0, 2, size), stats.vonmises(2)),
    "wald": (lambda size: random.wald(2, 4, size), stats.invgauss(0.5, 0, 4)),
    "weibull": (lambda size: random.weibull(2, size), stats.weibull_min(2)),
}
DISCRETE = {
    "integers": (lambda size: random.integers(3, size=size), [1 / 3] * 3),
    "integers with endpoint": (lambda size: random.integers(-2, 1, size, endpoint=True) + 2, [1 / 4] * 4),
    "binomial": (lambda size: random.binomial(2, 0.3, size), [0.49, 0.42, 0.09]),
    "many trials": (lambda size: random.binomial(10**9, 1e-9, size).clip(0, 1), [1 / math.e, 1 - 1 / math.e]),
    "poisson": (lambda size: random.poisson(1, size).clip(0, 2), [1 / math.e, 1 / math.e, 1 - 2 / math.e]),
    "geometric": (lambda size: random.geometric(0.25, size).clip(1, 2) - 1, [0.25, 0.75]),
    "hypergeometric": (lambda size: random.hypergeometric(1, 3, 1, size), [0.75, 0.25]),
    "colours": (lambda size: random.multivariate_hypergeometric([1, 3], 1, size)[:, 0], [0.75, 0.25]),
    "logseries": (lambda size: random.logseries(0.5, size).clip(1, 2) - 1, [0.72135, 0.27865]),
    "multinomial": (lambda size: random.multinomial(2, [0.3, 0.7], size)[:, 0], [0.49, 0.42, 0.09]),
    "negative_binomial": (lambda size: random.negative_binomial(2, 0.5, size).clip(0, 1), [0.25, 0.75]),
    "zipf": (lambda size: random.zipf(2, size).clip(1, 2) - 1, [6 / math.pi**2, 1 - 6 / math.pi**2]),
    "choice": (lambda size: random.choice(4, size), [1 / 4] * 4),
    "weighted choice": (lambda size: random.choice([9, 0, 1], size, p=[0, 0.2, 0.8]), [0.2, 0.8]),
    "categorical": (lambda size: random.categorical([0, math.log(4), -np.inf], size), [0.2, 0.8]),
    "categorical of rows": (lambda size: random.categorical(np.full((size, 3), 1e30, np.float32)), [1 / 3] * 3),
    "categorical of softmax": (
        lambda size: random.categorical(tl.Tensor([0, math.log(9)]).softmax(), size),
        [0.1, 0.9],
    ),
    "permuted": (lambda size: random.permuted(np.tile(np.arange(3), (size, 1)), axis=1)[:, 0], [1 / 3] * 3),
}
DRAWS = {
    **{name: draw for name, (draw, _) in (CONTINUOUS | DISCRETE).items()},
    "permutation": random.permutation,
    "choice without replacement": lambda size: random.choice(50, size, replace=False, p=np.full(50, 0.02)),
    "multivariate_normal": lambda size: random.multivariate_normal([0, 1], [[2, 1], [1, 2]], size),
}


@pytest.mark.parametrize("name", CONTINUOUS)
def test_continuous_distribution(name):
    draw, distribution = CONTINUOUS[name]
    sample = draw(COUNT).numpy()
    assert sample.dtype == np.float32
    assert stats.kstest(sample, distribution.cdf).pvalue > 1e-3
    assert (draw(None).shape, draw((2, 0)).shape, draw((2, 3)).shape) == ((), (2, 0), (2, 3))


@pytest.mark.parametrize("name", DISCRETE)
def test_discrete_distribution(name):
    draw, probabilities = DISCRETE[name]
    assert stats.chisquare(np.bincount(draw(COUNT).numpy()), np.multiply(probabilities, COUNT)).pvalue > 1e-3


@pytest.mark.parametrize("name", DRAWS)
def test_compiled_code_draws_the_same_stream(name):
    def three_draws(draw):
        tl.seed(5)
        return [draw(40).numpy() for _ in range(3)]

    eager = three_draws(DRAWS[name])
    np.testing.assert_allclose(three_draws(tl.jit(DRAWS[name])), eager, rtol=1e-5, atol=1e-6)
    assert not np.array_equal(eager[0], eager[1])


def test_multivariate_normal_has_its_mean_and_covariance():
    sample = DRAWS["multivariate_normal"](COUNT).numpy()
    np.testing.assert_allclose(sample.mean(0), [0, 1], atol=0.05)
    np.testing.assert_allclose(np.cov(sample.T), [[2, 1], [1, 2]], atol=0.1)


def test_permutation_keeps_rows_whole():
    rows = np.arange(40).reshape(20, 2)
    shuffled = random.permutation(rows).tolist()
    assert shuffled != rows.tolist() == sorted(shuffled)


def test_choice_without_replacement_repeats_nothing_and_follows_p():
    assert sorted(random.choice(50, 50, replace=False).tolist()) == list(range(50))
    pairs = np.array([random.choice(3, 2, replace=False, p=[0.9, 0, 0.1]).tolist() for _ in range(500)])
    assert (np.sort(pairs) == [0, 2]).all()
    assert stats.binomtest(int((pairs[:, 0] == 0).sum()), 500, 0.9).pvalue > 1e-3


def test_a_policy_draws_one_action_in_native_code():
    policy = tl.nn.Dense(4, 3)
    act = tl.jit(lambda state: random.categorical(policy(state)))
    assert {act(np.zeros(4)).item() for _ in range(100)} == {0, 1, 2}
    assert "NumPy" not in act.plan(np.zeros(4))


def test_integers_cover_wide_ranges_and_other_dtypes():
    wide = random.integers(-(2**63), 2**63 - 1, 1000, endpoint=True).numpy()
    assert wide.min() < -(2**62) < 2**62 < wide.max()
    small = random.integers(0, 256, 5000, np.uint8).numpy()
    assert (small.dtype, small.min(), small.max()) == (np.uint8, 0, 255)
    assert random.integers([0, 10], [1, 11]).tolist() == [0, 10]


def test_gradients_reach_location_and_scale():
    loc, scale = tl.Tensor([0.0, 1.0], requires_grad=True), tl.Tensor(2.0, requires_grad=True)
    sample = random.normal(loc, scale, (3, 2))
    sample.sum().backward()
    assert loc.grad.tolist() == [3, 3]
    assert scale.grad.item() == pytest.approx(((sample - loc) / scale).sum().item(), rel=1e-5)
    gradcheck(random.permutation, np.arange(4.0))


def test_a_gradient_reaches_the_scale_of_gamma_and_is_never_dropped_for_its_shape():
    scale = tl.Tensor(2.0, requires_grad=True)
    sample = random.gamma([2.0, 3.0], scale)
    sample.sum().backward()
    assert scale.grad.item() == pytest.approx(sample.sum().item() / 2)
    with pytest.raises(TypeError, match="beta has no derivative"):
        random.beta(scale, 1)
    with pytest.raises(TypeError, match="beta has no derivative"):
        tl.jit(lambda: random.beta(scale, 1))()
    assert random.poisson(scale).dtype == np.int64


def test_a_draw_by_numpy_follows_its_parameters_in_a_compiled_loop():
    def walk(rate):
        return tl.scan(lambda count, _: (count + random.poisson(rate * count), count), tl.Tensor(1), length=6)[1]

    compiled, results = tl.jit(walk), []
    for function in (walk, compiled):
        tl.seed(0)
        results.append([function(rate).tolist() for rate in (0.5, 0.0, 3.0)])
    assert results[0] == results[1]
    assert results[1][1] == [1] * 6


@pytest.mark.parametrize("container", [list, np.array, tl.Tensor])
def test_shuffle_works_in_place_and_follows_the_seed(container):
    first, second = container(range(50)), container(range(50))
    for items in (first, second):
        tl.seed(0)
        random.shuffle(items)
    assert list(map(int, first)) == list(map(int, second)) != list(range(50)) == sorted(map(int, first))


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda: random.normal(0, -1), "negative"),
        (lambda: random.normal(np.zeros((2, 3)), 1, 3), "size=3"),
        (lambda: random.random(-1), "size cannot be negative"),
        (lambda: random.integers(3, 3), "empty"),
        (lambda: random.integers(0, 300, dtype=np.uint8), "uint8"),
        (lambda: random.binomial(1, 1.5), "1.5"),
        (lambda: random.binomial(-1, 0.5), "binomial.*n < 0"),
        (lambda: random.beta(0, 1), "beta.*a <= 0"),
        (lambda: random.gamma(1, -1), "negative"),
        (lambda: random.poisson([1, 2], 3), "poisson.*shape"),
        (lambda: tl.jit(random.poisson)(-1.0), "poisson.*lam < 0"),
        (lambda: random.choice(3, 4, replace=False), "4 of 3"),
        (lambda: random.choice(2, p=[0.5, 0.6]), "add up to 1"),
        (lambda: random.choice(2, 2, replace=False, p=[1, 0]), "at least 2"),
        (lambda: random.choice(2, p=np.full((3, 2), 0.5)), "use categorical"),
        (lambda: random.categorical(1.0), "last axis"),
        (lambda: random.categorical(np.zeros((2, 3)), 5), "size=5"),
        (lambda: random.categorical([[0, 1], [-np.inf, -np.inf]]), "-inf"),
        (lambda: tl.jit(random.categorical)(np.array([0, np.nan])), "nan"),
    ],
)
def test_bad_arguments_are_refused(draw, message):
    with pytest.raises(ValueError, match=message):
        draw()


def in_a_fork(function):
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=lambda: sender.send(function()))
    child.start()
    child.join()
    assert child.exitcode == 0
    return receiver.recv()


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no fork.")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
class TestForks:
    @pytest.mark.parametrize("wrapper", [lambda function: function, tl.jit], ids=["eager", "compiled"])
    def test_each_child_has_its_own_stream_which_a_seed_repeats(self, wrapper):
        draw = wrapper(lambda: random.random(20, np.float64))

        def numbers():
            return [*draw().numpy(), *nn.Dense(2, 2).weight.numpy().ravel()]

        def family(seed):
            tl.seed(seed)
            first = numbers()
            children = [in_a_fork(numbers) for _ in range(3)]
            return np.array([first, *children, in_a_fork(lambda: in_a_fork(numbers)), numbers(), in_a_fork(numbers)])

        drawn = family(1)
        assert len(np.unique(drawn)) == drawn.size
        np.testing.assert_array_equal(family(1), drawn)
        assert not np.isin(family(2), drawn).any()

    @pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
    def test_an_estimator_between_two_forks_does_not_make_them_alike(self):
        first = in_a_fork(lambda: random.random().item())
        MLPRegressor(hidden_layer_sizes=2, dropout=0.5, max_iter=1, random_state=0).fit([[0], [1]], [0, 1])
        assert in_a_fork(lambda: random.random().item()) != first

    def test_a_fork_leaves_the_parent_alone_and_a_child_may_seed_itself(self):
        def seeded():
            tl.seed(0)
            return random.random().item()

        assert in_a_fork(seeded) == random.random().item()


def test_numpy_generators_are_seeded_with_the_next_bits_of_the_stream():
    tl.seed(3)
    expected = [np.random.default_rng(bits).random() for bits in stream.next_bits((4,)).tolist()]
    tl.seed(3)
    generators = [stream.numpy_generator(), *stream.numpy_generators(2), stream.numpy_generator()]
    assert [each.random() for each in generators] == expected
