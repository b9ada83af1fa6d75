"""The returns of the rules from `explain`, compared with the policy that they approximate."""

import gymnasium as gym
import numpy as np
from _shared import print_header, print_row
from threadpoolctl import threadpool_limits

from vpi_agents import VPI
from vpi_agents.evaluation import Evaluator

SEED_COUNT = 10
EVALUATION_SEEDS = range(10**6, 10**6 + 100)

if __name__ == "__main__":
    threadpool_limits(1)
    print_header("Task", "Player", "Median return", "Worst", "Rules", "Agreement")
    for env_id in ("MountainCar-v0", "vpi_envs/Battery-v0"):
        evaluator = Evaluator(lambda env_id=env_id: gym.make(env_id))
        models = [VPI("RbfPolicy", env_id, seed=seed).learn(10_000) for seed in range(SEED_COUNT)]
        policy_groups = {
            "VPI after 10,000 steps": models,
            "Its rules": [model.explain().rules for model in models],
            "Its rules, given the env": [model.explain(env=env_id).rules for model in models],
        }
        if rule := getattr(evaluator.envs[0].unwrapped, "rule", None):
            policy_groups["The task's own rule"] = [rule]
        for name, group in policy_groups.items():
            returns = [evaluator.run_episodes(policy, EVALUATION_SEEDS).returns.mean() for policy in group]
            rule_cells = ["", ""]
            if name.startswith("Its"):
                rule_cells = [
                    f"{np.median([len(rules) for rules in group]):g}",
                    f"{np.median([rules.agreement for rules in group]):.0%}",
                ]
            print_row(env_id, name, f"{np.median(returns):.4g}", f"{min(returns):.4g}", *rule_cells)
