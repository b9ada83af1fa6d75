import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy.optimize import linprog, minimize

from vpi_agents.sparse import InfeasibleBoundError, SolverError, dantzig_selector, denoising_matrix, homotopy, odds

PROBLEM_KINDS = ["tall", "wide", "duplicate", "zero", "collinear", "ties", "denoiser", "weights", "scaled"]


def solve_with_linprog(matrix, target, costs, bound):
    split_matrix = np.c_[matrix, -matrix]
    options = {"primal_feasibility_tolerance": 1e-10, "dual_feasibility_tolerance": 1e-10}
    return linprog(
        np.r_[costs, costs], np.r_[split_matrix, -split_matrix], np.r_[bound + target, bound - target], options=options
    )


def make_problem(kind, seed):
    rng = np.random.default_rng(seed)
    n, m = (40, 15) if kind == "tall" else (int(rng.integers(8, 30)), int(rng.integers(20, 45)))
    X = rng.integers(-1, 2, (n, m)).astype(float) if kind == "ties" else rng.normal(size=(n, m))
    if kind == "duplicate":
        X[:, 5:10] = X[:, :5] * [1, 1, -1, -1, 1]
    if kind == "zero":
        X[:, ::4] = 0
    if kind == "collinear":
        X[:, 5:10] = X[:, :5] + 10.0 ** rng.integers(-9, -3) * rng.normal(size=(n, 5))
    if kind == "scaled":
        X *= 10.0 ** rng.uniform(-1.5, 1.5, m)
    y = X[:, :4].sum(axis=1) + (0 if kind == "ties" else 0.3 * rng.normal(size=n))
    Q = rng.normal(size=(n, int(rng.integers(5, 50)))) if kind == "denoiser" else X
    costs = rng.choice([0.0, 0.5, 1.0, 4.0], m, p=[0.1, 0.3, 0.3, 0.3]) if kind == "weights" else np.ones(m)
    return X, y, Q, costs


def make_sparse_signal(seed, n=100, m=300):
    rng = np.random.default_rng(seed)
    X, true_coef = rng.normal(size=(n, m)) / np.sqrt(n), np.zeros(m)
    true_coef[:5] = [2, -2, 1.5, -1.5, 1]
    return X, X @ true_coef + 0.05 * rng.normal(size=n), true_coef


@pytest.mark.parametrize("kind", PROBLEM_KINDS)
def test_matches_linprog(kind):
    for seed in range(12):
        X, y, Q, costs = make_problem(kind, seed)
        for fraction in (1.1, 0.5, 0.05, 1e-3, 0.0):
            bound = fraction * np.abs(y @ Q).max()
            expected = solve_with_linprog(Q.T @ X, y @ Q, costs, bound)
            if expected.status == 2 and kind == "denoiser":  # with Q = X, least squares meets every bound
                with pytest.raises(InfeasibleBoundError):
                    dantzig_selector(X, y, bound, Q, costs)
                continue
            try:
                coef = dantzig_selector(X, y, bound, Q, costs).coef
            except SolverError:
                assert expected.status != 0
                continue
            assert np.abs((X @ coef - y) @ Q).max() <= bound + 1e-7
            if expected.status == 0:
                assert costs @ np.abs(coef) == pytest.approx(expected.fun, rel=1e-6, abs=1e-9)


@pytest.mark.parametrize("kind", [kind for kind in PROBLEM_KINDS if kind not in ("collinear", "denoiser")])
def test_simplex_needs_no_highs_fallback_on_well_conditioned_systems(kind, monkeypatch):
    monkeypatch.setattr(homotopy, "_solve_with_highs", lambda *_: pytest.fail("fell back to HiGHS"))
    for seed in range(12):
        X, y, Q, costs = make_problem(kind, seed)
        assert dantzig_selector(X, y, 1e-3 * np.abs(y @ Q).max(), Q, costs).coef.any()


def test_an_infeasible_bound_names_the_smallest_feasible_one():
    X, y, Q = [[1.0], [1.0]], [1.0, 3.0], np.eye(2)
    with pytest.raises(InfeasibleBoundError, match=r"ends near 1\."):
        dantzig_selector(X, y, 0.5, Q)
    assert dantzig_selector(X, y, 1.0, Q).coef == pytest.approx([2.0])


def test_an_unverified_solution_is_never_returned(monkeypatch):
    X, y, _, costs = make_problem("wide", 0)
    original_init = homotopy._Simplex.__init__

    def init_with_wrong_costs(self, *arguments):
        original_init(self, *arguments)
        self.nonbasic.costs[:] *= np.linspace(0.1, 10, len(costs))

    monkeypatch.setattr(homotopy._Simplex, "__init__", init_with_wrong_costs)
    expected = solve_with_linprog(X.T @ X, y @ X, costs, 0.5).fun
    assert np.abs(dantzig_selector(X, y, 0.5).coef).sum() == pytest.approx(expected, rel=1e-6)
    with pytest.raises(SolverError):
        dantzig_selector(X, y, 0.5, path=True)


def test_every_point_of_the_path_is_optimal():
    X, y, _, costs = make_problem("wide", 3)
    result = dantzig_selector(X, y, 0.01, path=True)
    assert result.path_bounds[0] == pytest.approx(np.abs(y @ X).max()) and (np.diff(result.path_bounds) < 0).all()
    np.testing.assert_array_equal(result.path[-1], result.coef)
    midpoints = zip(
        np.convolve(result.path_bounds, [0.5, 0.5], "valid"), (result.path[1:] + result.path[:-1]) / 2, strict=True
    )
    for bound, coef in midpoints:
        assert np.abs((X @ coef - y) @ X).max() <= bound + 1e-7
        assert np.abs(coef).sum() == pytest.approx(solve_with_linprog(X.T @ X, y @ X, costs, bound).fun, rel=1e-6)


@pytest.mark.parametrize("solver", [dantzig_selector, odds])
def test_the_automatic_bound_recovers_a_signal_in_any_units(solver):
    X, y, true_coef = make_sparse_signal(0)
    result = solver(X, y)
    assert np.linalg.norm(result.coef - true_coef) < 0.15 * np.linalg.norm(true_coef)
    np.testing.assert_allclose(solver(X, y, result.bound).coef, result.coef, atol=1e-8)
    np.testing.assert_allclose(solver(X * 1e-4, y * 1e3).coef, result.coef * 1e7, rtol=1e-5, atol=1)


def test_reweighting_lowers_the_error():
    errors = np.zeros(2)
    for X, y, true_coef in map(make_sparse_signal, range(5)):
        errors += [np.linalg.norm(dantzig_selector(X, y, 0.1, stages=stages).coef - true_coef) for stages in (1, 3)]
    assert errors[1] < 0.9 * errors[0]


@pytest.mark.parametrize(("shape", "radius"), [((12, 6), 1.0), ((6, 12), 0.4), ((12, 6), 50.0)])
def test_denoising_matrix_matches_a_general_optimiser(shape, radius):
    X = np.random.default_rng(0).normal(size=shape)
    normalized, Q = X / np.linalg.norm(X, axis=0), denoising_matrix(X, radius)
    assert np.linalg.norm(Q, axis=0).max() <= radius * (1 + 1e-8)
    for column, target in zip(Q.T, np.eye(shape[1]), strict=True):
        norm_constraint = {"type": "ineq", "fun": lambda q: radius**2 - q @ q}
        expected = minimize(
            lambda q, e: np.sum((q @ normalized - e) ** 2),
            np.zeros(shape[0]),
            (target,),
            constraints=norm_constraint,
            tol=1e-13,
        )
        np.testing.assert_allclose(column, expected.x, atol=1e-4)


def test_odds_is_the_generalised_selector_on_unit_columns():
    X, y, _, costs = make_problem("scaled", 1)
    norms, Q = np.linalg.norm(X, axis=0), denoising_matrix(X)
    expected = solve_with_linprog(Q.T @ X / norms, y @ Q, costs, 0.1).fun
    assert np.abs(odds(X, y, 0.1).coef) @ norms == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(
    "keywords", [{"bound": -1}, {"bound": np.nan}, {"weights": [-1, 1]}, {"stages": 0}, {"denoiser": np.eye(3)}]
)
def test_error_names_invalid_argument(keywords):
    with pytest.raises(ValueError, match=next(iter(keywords))):
        dantzig_selector(np.eye(2), [1, 2], **keywords)


def test_the_solver_runs_where_no_cache_can_be_written(tmp_path):
    """A file blocks the path where each cache directory would go, since permissions do not stop root."""
    shutil.copytree(Path(homotopy.__file__).parent, tmp_path / "sparse", ignore=shutil.ignore_patterns("__pycache__"))
    blocking_file = tmp_path / "sparse" / "__pycache__"
    blocking_file.touch()
    cache_variables = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), str(blocking_file))
    code = "import sparse; print(sparse.dantzig_selector([[1, 0], [0, 1]], [1, 2], 0.5).coef)"
    output = subprocess.check_output(
        [sys.executable, "-c", code], cwd=tmp_path, env=os.environ | cache_variables, text=True
    )
    assert output == "[0.5 1.5]\n"
