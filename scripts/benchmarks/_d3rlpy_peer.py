"""Trains one d3rlpy algorithm, in d3rlpy's own virtual environment. Prints its return and its CPU time."""

import json
import sys
import time

import d3rlpy
import gymnasium as gym
import numpy as np
import torch
from d3rlpy.preprocessing import StandardObservationScaler, StandardRewardScaler

import vpi_envs  # noqa: F401  (registers its ids)

UPDATE_COUNT = 20_000
path, env_id, algorithm_name = sys.argv[1:]
torch.set_num_threads(1)
d3rlpy.seed(0)
columns = np.load(path)
timeouts = columns["truncated"] & ~columns["terminated"]
timeouts[-1] = not columns["terminated"][-1]
dataset = d3rlpy.dataset.MDPDataset(
    columns["observations"], columns["actions"], columns["rewards"], columns["terminated"], timeouts
)

# The defaults are for Atari: in 20,000 updates they would change their target network twice.
common_options = {"observation_scaler": StandardObservationScaler(), "learning_rate": 1e-3, "batch_size": 64}
# Centring the rewards would change the optimal policy of a task that can terminate.
reward_scaler = StandardRewardScaler() if not columns["terminated"].any() else None
q_learning_options = common_options | {"reward_scaler": reward_scaler, "target_update_interval": 100}
config = {
    "bc": lambda: d3rlpy.algos.DiscreteBCConfig(**common_options),
    "bcq": lambda: d3rlpy.algos.DiscreteBCQConfig(**q_learning_options),
    "cql": lambda: d3rlpy.algos.DiscreteCQLConfig(**q_learning_options),
}[algorithm_name]()
algo = config.create(device="cpu:0")
start_time = time.process_time()
algo.fit(dataset, UPDATE_COUNT, UPDATE_COUNT, show_progress=False, logger_adapter=d3rlpy.logging.NoopAdapterFactory())
seconds = time.process_time() - start_time

envs, total_reward = [gym.make(env_id) for _ in range(100)], 0.0
active_observations = {env: env.reset(seed=10**6 + episode)[0] for episode, env in enumerate(envs)}
while active_observations:
    for env, action in zip(
        list(active_observations), algo.predict(np.array(list(active_observations.values()))), strict=True
    ):
        active_observations[env], reward, terminated, truncated, _ = env.step(action)
        total_reward += reward
        if terminated or truncated:
            del active_observations[env]
print(json.dumps({"return": total_reward / len(envs), "seconds": seconds}))
