"""Heatmaps of a policy's value and greedy action over one or two features."""

from typing import Any, NamedTuple

import numpy as np

from .labels import LabelFormatter

MAX_PLOTTED_COMPONENTS = 3


class Panel(NamedTuple):
    """One heatmap: a value for each grid point, keywords for `pcolormesh`, and the colour bar's labels by value."""

    title: str
    values: np.ndarray
    style: dict[str, Any]
    tick_labels: dict[int, str] | None = None


def plot_policy(states: np.ndarray, feature_indices: np.ndarray, show_states: bool, formatter: LabelFormatter) -> Any:
    """Return a Matplotlib figure of the policy of `formatter`.

    states: (n, d), whose medians fix the features that are not plotted.
    feature_indices: the features on the x axis and, if there are two, on the y axis.
    show_states: whether to add a scatter plot of `states`.
    """
    from matplotlib import rc_context
    from matplotlib.colors import ListedColormap
    from matplotlib.figure import Figure

    policy = formatter.policy
    grids = [formatter.build_feature_grid(index) for index in feature_indices]
    mesh = np.meshgrid(*grids)
    grid_states = np.tile(np.quantile(states, 0.5, axis=0, method="lower").astype(float), (mesh[0].size, 1))
    grid_states[:, feature_indices] = np.stack([coordinates.ravel() for coordinates in mesh], axis=1)
    y_grid = grids[1] if len(feature_indices) > 1 else np.zeros(1)

    action_mask = policy.get_action_mask(grid_states)
    panels = [
        Panel("Value", policy.actions.compute_max_values(policy.compute_head_values(grid_states), action_mask), {})
    ]
    greedy_actions = policy.select_actions(grid_states, action_mask)
    for component, values in enumerate(greedy_actions.reshape(len(grid_states), -1).T[:MAX_PLOTTED_COMPONENTS]):
        panels.append(_build_action_panel(component, values, formatter))
    behaviour = policy.get_fitted_q().behaviour
    if behaviour and behaviour.margin < np.inf:
        is_departure = ~policy.actions.are_close(
            greedy_actions, behaviour.predict_mode(grid_states, policy.actions, action_mask)
        )
        style = {"cmap": ListedColormap(["#dddddd", "#D55E00"]), "vmin": -0.5, "vmax": 1.5}
        panels.append(Panel("Against the log", is_departure, style, {0: "as logged", 1: "departs"}))
    with rc_context({"text.parse_math": False}):  # a feature name may contain a dollar sign
        figure = Figure(figsize=(5 * len(panels), 4), layout="constrained")
        for axes, panel in zip(figure.subplots(1, len(panels)), panels, strict=True):
            heatmap = axes.pcolormesh(
                _compute_cell_edges(grids[0]),
                _compute_cell_edges(y_grid),
                panel.values.reshape(len(y_grid), -1),
                **panel.style,
            )
            colour_bar = figure.colorbar(heatmap)
            if panel.tick_labels:
                colour_bar.set_ticks(list(panel.tick_labels), labels=list(panel.tick_labels.values()))
            for axis, index in zip((axes.xaxis, axes.yaxis), feature_indices, strict=False):
                if labels := formatter.get_category_labels(index):
                    axis.set_ticks(range(len(labels)), list(map(str, labels)))
            axes.set(title=panel.title, xlabel=formatter.names[feature_indices[0]])
            if len(feature_indices) == 1:
                axes.set_yticks([])
            else:
                axes.set(ylabel=formatter.names[feature_indices[1]], xlim=axes.get_xlim(), ylim=axes.get_ylim())
                if show_states:
                    axes.plot(*states[:, feature_indices].T, ".", color="black", alpha=0.25, markersize=2)
    return figure


def _build_action_panel(component: int, encoded_values: np.ndarray, formatter: LabelFormatter) -> Panel:
    from matplotlib import colormaps

    action_set = formatter.policy.actions
    title = f"Best action[{component}]" if action_set.n_components > 1 else "Best action"
    if action_set.is_continuous:
        return Panel(title, encoded_values, {"cmap": "coolwarm"})
    head_count = action_set.head_counts[component]
    colour_map = colormaps["Set2" if head_count <= 8 else "turbo"].resampled(max(head_count, 2))
    tick_labels = {
        code: formatter.format_head(action_set.head_offsets[component] + code)
        for code in range(0, head_count, head_count // 12 + 1)
    }
    return Panel(title, encoded_values, {"cmap": colour_map, "vmin": -0.5, "vmax": head_count - 0.5}, tick_labels)


def _compute_cell_edges(centres: np.ndarray) -> np.ndarray:
    half_widths = np.diff(centres) / 2 if len(centres) > 1 else np.array([0.5])
    return np.r_[centres[0] - half_widths[0], centres[:-1] + half_widths, centres[-1] + half_widths[-1]]
