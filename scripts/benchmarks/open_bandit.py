"""`estimate_value` on a contextual bandit, compared with the doubly robust estimator of Open Bandit Pipeline."""

import subprocess
import sys
import time
from functools import partial
from types import SimpleNamespace

import numpy as np
from _families import Offers
from _shared import print_header, print_row
from offline import CACHE_DIRECTORY
from scipy.special import softmax
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_limits

from vpi_agents import estimate_value

SEED_COUNTS = {1_000: 60, 10_000: 20}  # by the dataset's size


def compute_target_probabilities(family, contexts):
    """Return the target policy's action probabilities, which favour the offers with higher rewards."""
    return softmax(contexts @ family.reward_weights, axis=1)


def estimate_with_vpi(family, data):
    policy = SimpleNamespace(
        predict=lambda contexts, deterministic: (compute_target_probabilities(family, contexts), None)
    )
    estimate = estimate_value(policy, data, action_space=family.action_space)
    return estimate.value, estimate.low, estimate.high


def estimate_with_obp(regressor, family, data, with_interval=True):
    """Return OBP's estimate and 90% interval, with cross-fitting and otherwise its defaults."""
    from obp.ope import DoublyRobust, RegressionModel

    obp_arguments = {"action": data.actions, "reward": data.rewards, "pscore": data.extras["propensity"]}
    model = RegressionModel(regressor, int(family.action_space.n))
    obp_arguments["estimated_rewards_by_reg_model"] = model.fit_predict(
        data.observations, **obp_arguments, n_folds=2, random_state=0
    )
    obp_arguments["action_dist"] = compute_target_probabilities(family, data.observations)[:, :, None]
    low = high = np.nan
    if with_interval:
        _, low, high = DoublyRobust().estimate_interval(**obp_arguments, alpha=0.1, random_state=0).values()
    return DoublyRobust().estimate_policy_value(**obp_arguments), low, high


def measure_estimator(estimator, transition_count, seed):
    rng = np.random.default_rng([seed, transition_count])
    family = Offers(rng)
    family.has_propensities = True
    data = family.generate_dataset(transition_count, rng)
    contexts = family.reset(200_000, rng)
    mean_rewards = [
        family.compute_mean_reward(contexts, np.full(len(contexts), action)) for action in range(family.action_space.n)
    ]
    true_value = np.sum(compute_target_probabilities(family, contexts).T * mean_rewards) / len(contexts)
    start_time = time.process_time()
    value, low, high = estimator(family, data)
    return (value - true_value) ** 2, low <= true_value <= high, time.process_time() - start_time


if __name__ == "__main__":
    obp_directory = CACHE_DIRECTORY / "obp"
    if not obp_directory.exists():  # its metadata requires an older Python, but its estimators run on this one
        options = ["--no-deps", "--ignore-requires-python", "--target", obp_directory]
        subprocess.run([sys.executable, "-m", "pip", "install", "-q", *options, "obp==0.5.7", "seaborn"], check=True)
    sys.path.append(str(obp_directory))
    threadpool_limits(1)
    estimators = {
        "estimate_value": estimate_with_vpi,
        "OBP, logistic regression": partial(estimate_with_obp, LogisticRegression()),
        "OBP, logistic regression, no interval": partial(estimate_with_obp, LogisticRegression(), with_interval=False),
        "OBP, boosted trees": partial(estimate_with_obp, HistGradientBoostingClassifier(random_state=0)),
    }
    print_header("Rows", "Estimator", "Root mean squared error", "Covers", "CPU s")
    for transition_count, seed_count in SEED_COUNTS.items():
        for name, estimator in estimators.items():
            squared_errors, covers, seconds = np.array(
                [measure_estimator(estimator, transition_count, seed) for seed in range(seed_count)]
            ).T
            print_row(
                f"{transition_count:,}",
                name,
                squared_errors.mean() ** 0.5,
                f"{covers.sum():.0f}/{seed_count}",
                np.median(seconds),
            )
