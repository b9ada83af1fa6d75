import numpy as np
import pytest
from sklearn.linear_model import orthogonal_mp

from vpi_agents.sparse import omp
from vpi_agents.sparse.pursuit import run_omp

RULES = ["omp", "order-recursive"]


def make_problem(seed, n=60, m=40):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, m)) + 0.5 * rng.normal(size=(n, 1))
    X /= np.linalg.norm(X, axis=0)
    return X, X[:, :5] @ rng.normal(size=5) + 0.1 * rng.normal(size=n)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("m", [40, 400])
def test_path_matches_scikit_learn(seed, m):
    X, y = make_problem(seed, m=m)
    expected = orthogonal_mp(X, y, n_nonzero_coefs=12, return_path=True).T
    result = omp(X, y, max_atoms=12)
    np.testing.assert_allclose(result.path, expected, atol=1e-9)
    np.testing.assert_allclose(result.coef, expected[-1], atol=1e-9)


@pytest.mark.parametrize("seed", range(3))
def test_order_recursive_rule_is_brute_force_forward_selection(seed):
    X, y = make_problem(seed)
    selected = []
    for _ in range(8):
        errors = {j: np.linalg.lstsq(X[:, [*selected, j]], y)[1][0] for j in range(40) if j not in selected}
        selected.append(min(errors, key=errors.get))
    assert omp(X, y, 8, rule="order-recursive").order.tolist() == selected


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("max_atoms", [6, None])
def test_zero_duplicate_and_badly_scaled_columns_do_not_change_the_fit(rule, max_atoms):
    X, y = make_problem(0, m=12)
    degenerate = np.c_[np.zeros(60), X * np.logspace(-9, 9, 12), X[:, :6], X[:, :3] * -1e5]
    expected, result = omp(X, y, max_atoms, rule), omp(degenerate, y, max_atoms, rule)
    np.testing.assert_allclose(degenerate @ result.coef, X @ expected.coef, atol=1e-8)
    assert len(result.order) == len(expected.order)


@pytest.mark.parametrize("rule", RULES)
def test_stops_at_an_exact_fit(rule):
    X, _ = make_problem(1)
    assert sorted(omp(X, X[:, 3] - 2 * X[:, 7], rule=rule).order) == [3, 7]
    empty_result = omp(X, np.zeros(60), rule=rule)
    assert not empty_result.coef.any() and empty_result.path.shape == (0, 40)


def test_reads_only_the_selected_gram_columns():
    X, y = make_problem(2, m=10_000)
    requested_columns = []
    result = run_omp(lambda j: requested_columns.append(j) or X[:, j] @ X, np.ones(10_000), y @ X, 7)
    assert requested_columns == result.order.tolist() and len(requested_columns) == 7


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([[1.0, np.nan]], [1.0]), r"X\[0, 1\] is nan"),
        (([[1.0]], [1.0, 2.0]), "one value for each of the 1 rows"),
        (([1.0], [1.0]), "pass a matrix"),
        (([[1.0]], [1.0], -1), "max_atoms"),
        (([[1.0]], [1.0], 1, "best"), "order-recursive"),
    ],
)
def test_error_names_invalid_argument(arguments, message):
    with pytest.raises(ValueError, match=message):
        omp(*arguments)
