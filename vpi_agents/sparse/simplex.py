"""Compiled pivots of the parametric dual simplex method for: minimise costs . |b| subject to |c - M b| <= bound.

The variables are the m coefficients b, numbered from 0, and the p residuals c - M b, numbered from m. Of these, m are
nonbasic: a coefficient at zero, or a residual at the bound. The tableau (p, m) gives the p basic variables as linear
functions of the nonbasic ones. As the bound decreases, the basic variables move linearly until one reaches its limit
and leaves the basis. A dual ratio test then finds the nonbasic variable that enters.

A pivot is a rank-one update of the tableau. The next pivot needs only one row and one column, so the updates are
accumulated, and the caller applies a block of them as one matrix product.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numba
import numpy as np

from .basis import BasicVariables, NonbasicVariables, PendingUpdates

RUNNING, REACHED, INFEASIBLE = 0, 1, 2
PIVOT_TOLERANCE = 1e-11  # smaller rates of change count as zero
HARRIS_TOLERANCE = 1e-11  # a step may violate a limit by this much, in exchange for a larger pivot


def _compile_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return `function` compiled by Numba, and cached on disk if Numba finds a writable directory."""
    jit = partial(numba.njit, fastmath={"contract", "reassoc"}, error_model="numpy")
    try:
        return jit(cache=True)(function)
    except RuntimeError:
        return jit(cache=False)(function)


@_compile_kernel
def _add_pending_updates(out: np.ndarray, vectors: np.ndarray, factors: np.ndarray, count: int) -> None:
    """Compute out += factors[:count] @ vectors[:count], unrolled over four rows."""
    for step in range(0, count - 3, 4):
        vector0, vector1, vector2, vector3 = vectors[step], vectors[step + 1], vectors[step + 2], vectors[step + 3]
        factor0, factor1, factor2, factor3 = factors[step], factors[step + 1], factors[step + 2], factors[step + 3]
        for i in range(len(out)):
            out[i] += factor0 * vector0[i] + factor1 * vector1[i] + factor2 * vector2[i] + factor3 * vector3[i]
    for step in range(count - count % 4, count):
        vector0, factor0 = vectors[step], factors[step]
        for i in range(len(out)):
            out[i] += factor0 * vector0[i]


@_compile_kernel
def _run_ratio_test(slacks: np.ndarray, rates: np.ndarray) -> tuple[int, float]:
    """Return the index of the first of `slacks` to reach zero at `rates`, and the step length, or (-1, inf) if none.

    This is Harris's two-pass test: among near ties, it takes the largest rate.
    """
    max_length = 1e300
    for i in range(len(slacks)):
        if slacks[i] + HARRIS_TOLERANCE < max_length * rates[i] and rates[i] > PIVOT_TOLERANCE:
            max_length = (slacks[i] + HARRIS_TOLERANCE) / rates[i]
    best_index = -1
    best_rate = PIVOT_TOLERANCE
    for i in range(len(slacks)):
        if slacks[i] <= max_length * rates[i] and rates[i] > best_rate:
            best_index = i
            best_rate = rates[i]
    return best_index, np.inf if best_index < 0 else slacks[best_index] / best_rate


@_compile_kernel
def run_pivots(
    tableau: np.ndarray,
    costs: np.ndarray,
    basic: BasicVariables,
    nonbasic: NonbasicVariables,
    updates: PendingUpdates,
    bound: float,
    min_bound: float,
    bounds: np.ndarray,
    coefs: np.ndarray,
) -> tuple[int, int]:
    """Decrease `bound` toward `min_bound`, and return the status and the number of breakpoints written.

    tableau: (p, m), which is not modified. Its changes are written to `updates`.
    costs: (m,) the objective's weight on each coefficient.
    basic, nonbasic: the variables, which are modified.
    bounds, coefs: (steps,) and (steps or 0, m), which receive the breakpoints.
    """
    basic_ids, basic_signs, values, rates = basic
    nonbasic_ids, nonbasic_signs, nonbasic_costs, reduced_costs = nonbasic
    columns, rows = updates
    p, m = tableau.shape
    primal_slacks, primal_rates = np.empty(2 * p), np.empty(2 * p)
    dual_slacks, dual_rates = np.empty(m), np.empty(m)

    for step in range(len(bounds)):
        # Primal ratio test: the next residual to reach either bound, or coefficient to reach zero.
        for i in range(p):
            is_residual = 1.0 - basic_signs[i] * basic_signs[i]
            side = is_residual - basic_signs[i]
            primal_slacks[i] = max(is_residual * bound - side * values[i], 0.0)
            primal_rates[i] = is_residual + side * rates[i]
            primal_slacks[p + i] = max(bound + values[i], 0.0)
            primal_rates[p + i] = is_residual * (1.0 - rates[i])
        blocking_index, step_length = _run_ratio_test(primal_slacks, primal_rates)
        has_reached = step_length >= bound - min_bound - HARRIS_TOLERANCE
        step_length = bound - min_bound if has_reached else step_length
        bound = min_bound if has_reached else bound - step_length
        bounds[step] = bound
        for i in range(p):
            values[i] += step_length * rates[i]
        leaving = blocking_index % p
        if len(coefs):
            for i in range(p):
                if basic_signs[i] and (has_reached or i != leaving):
                    coefs[step, basic_ids[i]] = values[i]
        if has_reached:
            return REACHED, step + 1

        # Dual ratio test: the next coefficient whose dual constraint becomes active, or residual whose dual reaches 0.
        leaving_sign = basic_signs[leaving]
        row, column = rows[step], columns[step]
        residual_side = 1.0 if blocking_index < p else -1.0
        direction = -leaving_sign if leaving_sign else residual_side
        for j in range(m):
            row[j] = tableau[leaving, j]
        _add_pending_updates(row, rows, columns[:, leaving], step)
        for j in range(m):
            change = direction * row[j]
            coefficient_side = 1.0 if change > 0 else -1.0
            side = nonbasic_signs[j] if nonbasic_signs[j] else coefficient_side
            dual_slacks[j] = max(nonbasic_costs[j] - side * reduced_costs[j], 0.0)
            dual_rates[j] = side * change
        entering, step_length = _run_ratio_test(dual_slacks, dual_rates)
        leaving_cost = costs[basic_ids[leaving]] if leaving_sign else 0.0
        is_sign_flip = leaving_sign != 0 and step_length >= 2 * leaving_cost  # the coefficient crosses zero
        if entering < 0 and not is_sign_flip:
            return INFEASIBLE, step + 1
        step_length = 2 * leaving_cost if is_sign_flip else step_length
        for j in range(m):
            reduced_costs[j] += step_length * direction * row[j]
        if is_sign_flip:
            basic_signs[leaving] = -leaving_sign
            column[:] = 0.0
            continue

        # Pivot: exchange the leaving and the entering variable.
        for i in range(p):
            column[i] = tableau[i, entering]
        _add_pending_updates(column, columns, rows[:, entering], step)
        pivot_element = row[entering]
        new_sign = 0.0 if leaving_sign else direction
        entering_rate = (-new_sign - rates[leaving]) / pivot_element
        for i in range(p):
            rates[i] += entering_rate * column[i]
        values[leaving] = nonbasic_signs[entering] * bound
        rates[leaving] = entering_rate - nonbasic_signs[entering]
        basic_signs[leaving] = 0.0 if nonbasic_signs[entering] else -np.sign(direction * pivot_element)
        nonbasic_signs[entering] = new_sign
        nonbasic_costs[entering] = leaving_cost
        reduced_costs[entering] = -step_length * direction - leaving_sign * leaving_cost
        basic_ids[leaving], nonbasic_ids[entering] = nonbasic_ids[entering], basic_ids[leaving]
        column[leaving] += 1.0
        row[entering] -= 1.0
        for j in range(m):
            row[j] *= -1.0 / pivot_element
    return RUNNING, len(bounds)
