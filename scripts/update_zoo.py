"""Writes vpi_agents/experiments/zoo.json from the installed RL Baselines3 Zoo. Run it with .venv/bin/python."""

import ast
import json
import re
from importlib import metadata, resources
from pathlib import Path

import gymnasium as gym
import yaml

ALGORITHMS = ("dqn", "qrdqn", "ppo", "a2c", "sac", "td3", "tqc")
OUTPUT_PATH = Path(__file__).parents[1] / "vpi_agents" / "experiments" / "zoo.json"


def convert_to_json(node):
    """Convert an AST `node` of `policy_kwargs` to JSON values. A class, such as nn.ReLU, becomes its name."""
    if isinstance(node, ast.Call):
        return {keyword.arg: convert_to_json(keyword.value) for keyword in node.keywords}
    return node.attr if isinstance(node, ast.Attribute) else ast.literal_eval(node)


def iterate_entries(algorithm):
    """Yield the default entry and those of Gymnasium's and MiniGrid's non-image tasks, keyed by unversioned name."""
    registered_names = {spec.name for spec in gym.registry.values()}
    zoo_entries = yaml.safe_load((resources.files("rl_zoo3") / "hyperparams" / f"{algorithm}.yml").read_text())
    for env_id, hyperparameters in zoo_entries.items():
        name = re.sub(r"-v\d+$", "", env_id)
        entry = dict(hyperparameters)
        is_included = (
            name == "default"
            or name.startswith("MiniGrid")
            or (name in registered_names and "env_wrapper" not in entry)
        )
        if is_included and entry.pop("policy") == "MlpPolicy":
            entry.pop("env_wrapper", None)  # MiniGrid's flattening; every algorithm gets the same observations
            entry["n_timesteps"] = int(entry["n_timesteps"])
            if "policy_kwargs" in entry:
                entry["policy_kwargs"] = convert_to_json(ast.parse(entry["policy_kwargs"], mode="eval").body)
            yield f"{algorithm} {name}", entry


if __name__ == "__main__":
    source = f"RL Baselines3 Zoo {metadata.version('rl_zoo3')}, by Antonin Raffin and contributors, MIT licence"
    rows = [("source", source), *(row for algorithm in ALGORITHMS for row in iterate_entries(algorithm))]
    OUTPUT_PATH.write_text(
        "{\n" + ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in rows) + "\n}\n"
    )
