"""Follows the solution path of the Dantzig LP as the bound decreases, and verifies each solution by LP duality."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.linalg.blas import dgemm
from scipy.linalg.lapack import dgetrf, dgetrs

from .basis import BasicVariables, NonbasicVariables, PendingUpdates

PIVOT_BLOCK_SIZE = 32
MAX_PIVOTS_PER_VARIABLE = 50
FEASIBILITY_TOLERANCE = 1e-9  # relative to the bound at which the solution becomes zero
OPTIMALITY_TOLERANCE = 1e-7  # relative to the objective
HIGHS_SOLVED, HIGHS_INFEASIBLE = 0, 2

# Maps the coefficients (steps, m) at some breakpoints to the largest acceptable bound (steps,) at each.
BoundRule = Callable[[np.ndarray], np.ndarray]


class SolverError(RuntimeError):
    """No solution could be verified."""


class InfeasibleBoundError(ValueError):
    """No coefficients satisfy the bound."""


@dataclass(frozen=True)
class DantzigResult:
    """`coef` (m,) solves the LP at `bound`.

    With `path=True`, row i of `path` (steps, m) solves it at `path_bounds[i]`. These decrease from the bound at which
    zero is the solution to `bound`, and the solution is linear between them. Otherwise both have no rows.
    """

    coef: np.ndarray
    bound: float
    path_bounds: np.ndarray
    path: np.ndarray


class _Breakpoints(NamedTuple):
    """Bounds (steps,), and the coefficients (steps, m) at them. `coefs` has no rows if they were not recorded."""

    bounds: np.ndarray
    coefs: np.ndarray


class _Simplex:
    """The state of the parametric simplex method, on a problem scaled so that `target` and each column peak at 1."""

    def __init__(self, matrix: np.ndarray, target: np.ndarray, costs: np.ndarray) -> None:
        p, m = matrix.shape
        self.matrix = matrix
        self.target = target
        self.costs = costs
        self.bound = 1.0
        self.tableau = np.negative(matrix, order="C")
        self.basic = BasicVariables(
            ids=np.arange(m, m + p), signs=np.zeros(p), values=target.astype(float), rates=np.zeros(p)
        )
        self.nonbasic = NonbasicVariables(
            ids=np.arange(m), signs=np.zeros(m), costs=costs.astype(float), reduced_costs=np.zeros(m)
        )
        self.updates = PendingUpdates(columns=np.empty((PIVOT_BLOCK_SIZE, p)), rows=np.empty((PIVOT_BLOCK_SIZE, m)))

    def run_pivot_block(self, min_bound: float, record_coefs: bool) -> tuple[bool, _Breakpoints]:
        """Run one block of pivots toward `min_bound`. Return whether the path continues, and the breakpoints.

        The breakpoints have coefficients only if `record_coefs` is True.
        """
        from . import simplex  # importing numba takes a third of a second, and VPI never needs it

        bounds = np.empty(PIVOT_BLOCK_SIZE)
        coefs = np.zeros((PIVOT_BLOCK_SIZE if record_coefs else 0, len(self.costs)))
        status, step_count = simplex.run_pivots(
            self.tableau, self.costs, self.basic, self.nonbasic, self.updates, self.bound, min_bound, bounds, coefs
        )
        self.bound = float(bounds[step_count - 1])
        return status == simplex.RUNNING, _Breakpoints(bounds[:step_count], coefs[:step_count])

    def solve_path(
        self, min_bound: float, rule: BoundRule | None, path: list[_Breakpoints] | None
    ) -> np.ndarray | None:
        """Pivot to `min_bound`, the end of the path or the first breakpoint that `rule` accepts.

        Return the coefficients (m,) there, or None if they fail verification. Breakpoints are appended to `path`.
        """
        for _ in range(MAX_PIVOTS_PER_VARIABLE * sum(self.matrix.shape) // PIVOT_BLOCK_SIZE + 1):
            snapshot = (
                BasicVariables(*map(np.copy, self.basic)),
                NonbasicVariables(*map(np.copy, self.nonbasic)),
                self.bound,
            )
            is_running, breakpoints = self.run_pivot_block(min_bound, record_coefs=rule is not None or path is not None)
            if rule and len(accepted_bounds := breakpoints.bounds[breakpoints.bounds <= rule(breakpoints.coefs)]):
                # Repeat the block, to stop at the accepted breakpoint with its basis.
                self.basic, self.nonbasic, self.bound = snapshot
                min_bound = float(accepted_bounds[0])
                rule = None
                is_running, breakpoints = self.run_pivot_block(min_bound, record_coefs=path is not None)
            if path is not None:
                path.append(breakpoints)
            if not is_running:
                return self.compute_verified_solution()
            dgemm(1.0, self.updates.rows.T, self.updates.columns.T, 1.0, self.tableau.T, trans_b=True, overwrite_c=True)
        return None

    def compute_verified_solution(self) -> np.ndarray | None:
        """Recompute the coefficients (m,) from the basis. Return None unless primal and dual feasible with no gap."""
        is_in_support = self.basic.signs != 0
        is_active = self.nonbasic.signs != 0
        columns = self.basic.ids[is_in_support]
        rows = self.nonbasic.ids[is_active] - len(self.costs)
        active_constraints = self.matrix[rows]
        coef = np.zeros(len(self.costs))
        duals = np.zeros(0)
        if len(rows):
            lu, pivots, is_singular = dgetrf(active_constraints.take(columns, axis=1))
            if is_singular:
                return None
            coef[columns], _ = dgetrs(lu, pivots, self.target[rows] - self.bound * self.nonbasic.signs[is_active])
            duals, _ = dgetrs(lu, pivots, self.costs[columns] * self.basic.signs[is_in_support], trans=1)
        objective = self.costs @ np.abs(coef)
        dual_objective = duals @ self.target[rows] - self.bound * np.abs(duals).sum()
        is_optimal = (
            np.abs(self.target - self.matrix @ coef).max() <= self.bound + FEASIBILITY_TOLERANCE
            and (np.abs(duals @ active_constraints) <= self.costs * (1 + OPTIMALITY_TOLERANCE) + 1e-10).all()
            and abs(objective - dual_objective) <= OPTIMALITY_TOLERANCE * objective + 1e-14
        )
        return coef if is_optimal else None


def solve_dantzig_lp(
    matrix: np.ndarray,
    target: np.ndarray,
    costs: np.ndarray,
    bound: float | BoundRule,
    return_path: bool = False,
) -> DantzigResult:
    """Minimise `costs` . |b| subject to |`target` - `matrix` b| <= `bound`, with shapes (m,), (p,) and (p, m).

    bound: a number, or a rule, which selects the first breakpoint that it accepts, or else the end of the path.
    return_path: whether the result includes every breakpoint.
    """
    m = len(costs)
    max_bound = float(np.abs(target).max())  # from this bound up, the solution is zero
    rule, min_bound = (bound, 0.0) if callable(bound) else (None, bound)
    if min_bound >= max_bound or (rule and rule(np.zeros((1, m)))[0] >= max_bound):
        selected_bound = max(min_bound, max_bound)
        step_count = 1 if return_path else 0
        return DantzigResult(
            np.zeros(m), selected_bound, np.full(step_count, selected_bound), np.zeros((step_count, m))
        )

    column_peaks = np.abs(matrix).max(axis=0)
    column_peaks[column_peaks == 0] = np.inf
    coef_scales = max_bound / column_peaks
    costs = np.where(np.isfinite(column_peaks), costs / column_peaks, 0.0)
    median_cost = np.median(costs[costs > 0]) if costs.any() else 1.0
    simplex = _Simplex(matrix / column_peaks, target / max_bound, costs / median_cost)
    path = [_Breakpoints(np.ones(1), np.zeros((1, m)))]
    scaled_rule = (lambda coefs: rule(coefs * coef_scales) / max_bound) if rule else None
    coef = simplex.solve_path(min_bound / max_bound, scaled_rule, path if return_path else None)
    scaled_bound = simplex.bound if rule else min_bound / max_bound
    if coef is None or simplex.bound > scaled_bound:
        coef = _solve_with_highs(simplex, scaled_bound, max_bound)  # raises if the bound is infeasible
        if return_path:
            raise SolverError(
                "path=True, but the path could not be verified: drop nearly collinear columns, or pass path=False."
            )
    selected_bound = scaled_bound * max_bound if rule else min_bound
    if not return_path:
        return DantzigResult(coef * coef_scales, selected_bound, np.zeros(0), np.zeros((0, m)))
    bounds, coefs = map(np.concatenate, zip(*path, strict=True))
    bounds[-1] = scaled_bound
    coefs[-1] = coef
    is_distinct = np.append(np.diff(bounds) < 0, True)
    return DantzigResult(
        coef * coef_scales, selected_bound, bounds[is_distinct] * max_bound, coefs[is_distinct] * coef_scales
    )


def _solve_with_highs(simplex: _Simplex, bound: float, bound_scale: float) -> np.ndarray:
    """Solve the scaled LP with HiGHS, for a path that ended early or failed verification.

    bound_scale: converts the scaled `bound` to the caller's units, for error messages.
    """
    from scipy.optimize import linprog

    split_matrix = np.c_[simplex.matrix, -simplex.matrix]  # acts on the positive and negative parts of b
    options = {
        "primal_feasibility_tolerance": FEASIBILITY_TOLERANCE,
        "dual_feasibility_tolerance": FEASIBILITY_TOLERANCE,
        "maxiter": 200 * len(split_matrix) + 1000,
    }
    for method, slack in (("highs-ds", 0.0), ("highs-ipm", 0.0), ("highs-ds", FEASIBILITY_TOLERANCE)):
        result = linprog(
            c=np.tile(simplex.costs, 2),
            A_ub=np.r_[split_matrix, -split_matrix],
            b_ub=bound + slack + np.r_[simplex.target, -simplex.target],
            method=method,
            options=options,
        )
        has_ended_early = simplex.bound > bound + 100 * FEASIBILITY_TOLERANCE  # by more than rounding
        if result.status == HIGHS_INFEASIBLE and has_ended_early:
            raise InfeasibleBoundError(
                f"bound={bound * bound_scale:.6g} is infeasible: the path ends near {simplex.bound * bound_scale:.6g}. "
                "Increase the bound, or omit it."
            )
        if result.status == HIGHS_SOLVED:
            positive_part, negative_part = np.split(result.x, 2)
            coef = positive_part - negative_part
            if np.abs(simplex.target - simplex.matrix @ coef).max() <= bound + 3 * FEASIBILITY_TOLERANCE:
                return coef
    raise SolverError(
        f"The system is too ill-conditioned to solve at bound={bound * bound_scale:.6g}: "
        "increase the bound, or drop nearly collinear columns."
    )
