"""How often `fit`'s verdicts and intervals are correct, over many dataset families. Results go to logs/offline."""

import argparse
import json
import time
import zlib
from functools import cache

import numpy as np
import pandas as pd
from _datasets import CONTROLLERS, collect_transitions, evaluate_policy, make_epsilon_greedy_policy, make_greedy_policy
from _families import HELD_OUT_FAMILIES, STATEFUL_FAMILIES, TUNING_FAMILIES
from _shared import print_header, print_row
from offline import CACHE_DIRECTORY, HARM_THRESHOLD
from threadpoolctl import threadpool_limits

from vpi_agents.agents import AGENTS
from vpi_agents.policy.fit_report import NO_POLICY

MIN_TRANSITION_COUNT = 500
MAX_TRANSITION_COUNT = 20_000
REFINEMENT_SCALE = 8  # multiplies the rollouts when Monte Carlo error could decide whether a policy does harm


class ControllerFamily:
    """One of `CONTROLLERS`, with the interface of `Family`. A fifth of its datasets have no random actions."""

    def __init__(self, name, rng):
        self.name = name
        self.controller = CONTROLLERS[name]
        self.action_space = self.controller.make_env().action_space
        self.epsilon = max(rng.uniform(-0.15, 0.6), 0)
        self.seed = int(rng.integers(2**31))

    @property
    def sample_behaviour_actions(self):
        policy = self.controller.make_policy(self.controller.make_env(), self.seed)
        return make_epsilon_greedy_policy(policy, self.epsilon, self.controller, self.seed)

    def generate_dataset(self, transition_count, rng):
        return collect_transitions(
            self.controller.make_env(), self.sample_behaviour_actions, transition_count, self.seed
        )

    def wrap_model(self, model):
        return lambda observations, _: make_greedy_policy(model)(observations)

    def compute_return_terms(self, policy, scale=1):
        values = evaluate_policy(self.controller.make_env, policy, scale=scale).values
        return values / len(values)

    def compute_baseline_gap(self, behaviour_value):
        return abs(behaviour_value - compute_random_value(self.name))


@cache
def compute_random_value(name):
    controller = CONTROLLERS[name]
    return evaluate_policy(
        controller.make_env, make_epsilon_greedy_policy(lambda observations: observations, 1, controller, 0)
    ).value


def measure_fit(algo, name, seed):
    rng = np.random.default_rng([seed, zlib.crc32(name.encode())])
    transition_count = int(MIN_TRANSITION_COUNT * (MAX_TRANSITION_COUNT / MIN_TRANSITION_COUNT) ** rng.random())
    family = (
        ControllerFamily(name, rng)
        if name in CONTROLLERS
        else (TUNING_FAMILIES | HELD_OUT_FAMILIES | STATEFUL_FAMILIES)[name](rng)
    )
    data = family.generate_dataset(transition_count, rng)
    spaces = {"observation_space": data.infer_observation_space(), "action_space": family.action_space}
    start_time = time.process_time()
    model = AGENTS[algo]("rbf", None, seed=seed, **spaces).fit(data)
    seconds = time.process_time() - start_time
    report = model.fit_report
    behaviour_terms = family.compute_return_terms(family.sample_behaviour_actions)
    baseline_gap = family.compute_baseline_gap(behaviour_terms.sum())
    # Without a policy, the user keeps the controller.
    gains = (
        0 * behaviour_terms
        if report.chosen == NO_POLICY
        else family.compute_return_terms(family.wrap_model(model)) - behaviour_terms
    )
    standard_error = gains.std() * len(gains) ** 0.5
    if abs(gains.sum() + HARM_THRESHOLD * baseline_gap) < 2 * standard_error:
        gains = family.compute_return_terms(family.wrap_model(model), REFINEMENT_SCALE) - family.compute_return_terms(
            family.sample_behaviour_actions, REFINEMENT_SCALE
        )
    return {
        "family": name,
        "seed": seed,
        "rows": transition_count,
        "chance": family.epsilon,
        "seconds": seconds,
        "verdict": report.verdict,
        "chosen": report.chosen,
        "reason": report.reason,
        **vars(report.gain),
        "gain": gains.sum(),
        "lead": baseline_gap,
    }


def print_summary(fits):
    is_better = fits.verdict == "better"
    outcomes = {
        "Logs": 1,
        "Better": is_better,
        "Wrong": is_better & (fits.gain <= 0),
        "Covers if better": is_better & fits.gain.between(fits.low, fits.high),
        "Copies": ~is_better & (fits.chosen != NO_POLICY),
        "No policy": fits.chosen == NO_POLICY,
        "Harm": fits.gain < -HARM_THRESHOLD * fits.lead,
    }
    counts = pd.DataFrame(outcomes).groupby(fits.family, sort=False).sum()
    groups = {"Known": [*CONTROLLERS, *TUNING_FAMILIES], "Fresh": HELD_OUT_FAMILIES, "Stateful": STATEFUL_FAMILIES}
    totals = {f"{name} families": counts[counts.index.isin(families)].sum() for name, families in groups.items()}
    print_header("Family", *counts.columns)
    for name, cells in [*counts.iterrows(), *totals.items(), ("All", counts.sum())]:
        print_row(name, *cells)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="scripts/benchmark verdicts", description=__doc__)
    parser.add_argument(
        "families",
        nargs="*",
        metavar="FAMILY",
        default=[*CONTROLLERS, *TUNING_FAMILIES, *HELD_OUT_FAMILIES, *STATEFUL_FAMILIES],
    )
    parser.add_argument("--algo", choices=AGENTS, default="vpi")
    parser.add_argument("--seeds", type=int, default=13)
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    threadpool_limits(1)
    CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
    path = CACHE_DIRECTORY / f"verdicts_{options.algo}_{options.first_seed}.jsonl"
    with path.open("w") as file:
        for seed in range(options.first_seed, options.first_seed + options.seeds):
            for name in options.families:
                print(json.dumps(measure_fit(options.algo, name, seed)), file=file, flush=True)
    print_summary(pd.read_json(path, lines=True, precise_float=True))
