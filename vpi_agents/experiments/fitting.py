"""`vpi fit`: fits a policy to an offline dataset, and writes a run directory."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..agents import AGENTS
from ..data.sources import is_table, open_minari, read_transitions
from .evaluating import load_agent
from .fit_page import write_fit_page
from .run_directories import (
    BUFFER_FILE,
    LAST_MODEL_FILE,
    SETTINGS_FILE,
    create_run_directory,
    find_model_path,
    write_json,
    write_text,
)
from .tasks import Task


def fit_dataset(
    source: str,
    table_options: Mapping[str, Any],
    task: Task | None,
    agent: tuple[str, str] | str,
    settings: Mapping[str, Any],
    log_directory: str | os.PathLike,
    allow_unproved: bool,
) -> None:
    """Fit a model, print its report, and save both in a new run directory under `log_directory`.

    source: a file, or the id of a local Minari dataset.
    table_options: keyword arguments of `read_transitions`.
    task: provides the spaces. If it is None, they are inferred from the data.
    agent: the algorithm and the policy of a new model, or the path of a saved model.
    settings: keyword arguments of the model.
    allow_unproved: passed to `fit`.
    """
    space_kwargs: dict[str, Any] = {}
    if task:
        with task.make() as env:
            space_kwargs = {"observation_space": env.observation_space, "action_space": env.action_space}
    read_options = dict(table_options)
    dataset = source if not re.search(r"-v\d+$", source) or Path(source).exists() else open_minari(source)
    action_names = read_options.get("action_names") if is_table(dataset) else read_options.pop("action_names", None)
    if isinstance(agent, str):
        model = load_agent(find_model_path(agent, use_best=False), **settings)
    else:
        model = AGENTS[agent[0]](agent[1], None, **{"action_names": action_names, **space_kwargs, **settings})
    transitions = read_transitions(dataset, known_inputs=model.feature_names, **read_options)
    read_report = f"{transitions.account}\n" if transitions.account else ""
    has_known_spaces = task or model.policy.q is not None or transitions.layout is not None
    if not has_known_spaces and len(transitions) and transitions.observations.dtype.kind != "f":
        raise ValueError(
            f"The observations in {source} have dtype {transitions.observations.dtype}, so they could be categorical "
            "or numeric: pass --env to declare their space, or save them as floats to have them read as numeric."
        )
    report = model.fit(transitions, allow_unproved=allow_unproved).fit_report
    assert report is not None

    dataset_name = re.sub(r"[*?[\]]", "", Path(source).stem) or "log"  # without glob characters
    run_directory = create_run_directory(log_directory, f"{dataset_name}_{model.learner_type.name}")
    model.save(run_directory / LAST_MODEL_FILE)
    model.save_replay_buffer(run_directory / BUFFER_FILE)
    write_json(
        run_directory / SETTINGS_FILE,
        {"data": source, "task": task.to_saved() if task else None, "episode_cap": None, "resolved": model.describe()},
    )
    write_text(run_directory / "report.txt", f"{read_report}{report}\n")
    buffered = model.replay_buffer.get_transitions(copy=False)
    fitted_transitions = buffered.take_range(start=-report.rows)  # none from before a change point
    write_fit_page(run_directory / "report.html", model.policy, fitted_transitions, read_report)
    print(f"{report}\nSaved in {run_directory}, with report.html")
