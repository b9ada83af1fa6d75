"""The papers' claim: value error, steps to solve, time and memory as irrelevant atoms grow from 0 to 10,000."""

import time
import tracemalloc
from dataclasses import dataclass

import numpy as np
from _shared import format_steps_to_solve, measure_algorithm, print_header, print_row
from threadpoolctl import threadpool_limits

from vpi_agents import Transitions
from vpi_agents.dictionaries import RBF, Dictionary, Features
from vpi_agents.dictionaries.fourier import FourierAtoms
from vpi_agents.experiments.race import Entrant
from vpi_agents.experiments.tasks import Task
from vpi_agents.learners import VPILearner, VPISettings
from vpi_envs import CorruptedChain

ATOM_COUNTS, SEED_COUNT = (0, 100, 1000, 10_000), 5
VARIANTS = {
    "VPI": {},
    "VPI, no learned atoms": {"learned_atoms": False},
    "`fqi` preset": VPISettings.presets["fqi"],
}


@dataclass(frozen=True)
class NoiseDictionary(Dictionary):
    """Fourier atoms of such high frequency that their values at any two states are uncorrelated."""

    count: int

    def build(self, sample, rng):
        return FourierAtoms(sample.inputs, 1e3 * rng.standard_normal((len(sample.inputs) + 1, self.count)))


def measure_chain_fit(settings, count, seed):
    """Return the value error, CPU seconds and peak MB of one fit on 2,000 transitions of the corrupted chain."""
    chain = CorruptedChain(count)
    data = Transitions(**chain.sample(2000, seed) | {"actions": np.zeros(2000, int)})
    settings = VPISettings(
        **settings | {"gamma": 0.9, "iterations": 20 if settings.get("effects", True) else 60, "learn_relevance": False}
    )
    learner = VPILearner(Features(np.asarray), np.zeros(6 + count, int), 1, settings)
    tracemalloc.start()
    start_time = time.process_time()
    q = learner.fit(data, rng=np.random.default_rng(seed)).q
    cpu_seconds = time.process_time() - start_time
    peak_mb = tracemalloc.get_traced_memory()[1] / 1e6
    tracemalloc.stop()
    return chain.value_error(lambda states: q(states)[0]), cpu_seconds, peak_mb


if __name__ == "__main__":
    threadpool_limits(1)
    print_header("Chain: value error (CPU s, MB)", *(f"{count:,}" for count in ATOM_COUNTS))
    for name, settings in VARIANTS.items():
        means = [
            np.mean([measure_chain_fit(settings, count, seed) for seed in range(SEED_COUNT)], axis=0)
            for count in ATOM_COUNTS
        ]
        print_row(name, *(f"{error:.2f} ({cpu_seconds:.2g}, {peak_mb:.0f})" for error, cpu_seconds, peak_mb in means))
    print_header("CartPole: steps to solve (CPU s)", *(f"{count:,}" for count in ATOM_COUNTS))
    for name, settings in list(VARIANTS.items())[:2]:  # the preset never solves it in these steps
        algorithms = [
            Entrant("vpi", settings | {"policy": RBF() + NoiseDictionary(count) if count else RBF()})
            for count in ATOM_COUNTS
        ]
        summaries = [
            measure_algorithm(Task("CartPole-v1"), algorithm, SEED_COUNT, 3222, stop_when_solved=True)
            for algorithm in algorithms
        ]
        print_row(
            name,
            *(
                f"{format_steps_to_solve(summary)} ({summary.compute_median('cpu_seconds'):.2g})"
                for summary in summaries
            ),
        )
