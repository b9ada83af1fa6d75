"""Gymnasium tasks and wrappers. Importing the package registers its ids under `vpi_envs/`."""

import gymnasium as gym

from .battery import BATTERY_EPISODE_STEPS, Battery
from .chains import ChainWalk, CorruptedChain
from .dispatch import DISPATCH_EPISODE_STEPS, Dispatch
from .dryer import Dryer
from .goal import GOAL_EPISODE_STEPS, Goal
from .heaters import Heaters
from .inventory import INVENTORY_EPISODE_STEPS, Inventory
from .puddle_world import PuddleWorld
from .reactor import Reactor
from .thermostat import Thermostat
from .wrappers import Clock, GridActions, NoisyInputs, RandomCategories

__all__ = [
    "Battery",
    "ChainWalk",
    "Clock",
    "CorruptedChain",
    "Dispatch",
    "Dryer",
    "Goal",
    "GridActions",
    "Heaters",
    "Inventory",
    "NoisyInputs",
    "PuddleWorld",
    "RandomCategories",
    "Reactor",
    "Thermostat",
]


def _register_noisy_variant(base_id: str) -> None:
    base_spec = gym.spec(base_id)
    gym.register(
        f"vpi_envs/Noisy{base_spec.name}-v0",
        entry_point=base_spec.entry_point,
        max_episode_steps=base_spec.max_episode_steps,
        reward_threshold=base_spec.reward_threshold,
        additional_wrappers=(NoisyInputs.wrapper_spec(count=100),),
    )


gym.register("vpi_envs/CorruptedChain-v0", "vpi_envs:CorruptedChain", max_episode_steps=100)
gym.register("vpi_envs/ChainWalk-v0", "vpi_envs:ChainWalk", max_episode_steps=100)
gym.register("vpi_envs/PuddleWorld-v0", "vpi_envs:PuddleWorld", max_episode_steps=500)
gym.register("vpi_envs/Battery-v0", "vpi_envs:Battery", max_episode_steps=BATTERY_EPISODE_STEPS, reward_threshold=11.0)
gym.register("vpi_envs/Thermostat-v0", "vpi_envs:Thermostat", max_episode_steps=144, reward_threshold=-15.4)
gym.register(
    "vpi_envs/Inventory-v0", "vpi_envs:Inventory", max_episode_steps=INVENTORY_EPISODE_STEPS, reward_threshold=-745
)
gym.register("vpi_envs/Goal-v0", "vpi_envs:Goal", max_episode_steps=GOAL_EPISODE_STEPS, reward_threshold=-19)
gym.register("vpi_envs/Heaters-v0", "vpi_envs:Heaters", max_episode_steps=50)
gym.register("vpi_envs/Dispatch-v0", "vpi_envs:Dispatch", max_episode_steps=DISPATCH_EPISODE_STEPS)
gym.register("vpi_envs/Reactor-v0", "vpi_envs:Reactor", max_episode_steps=200, reward_threshold=149)
gym.register("vpi_envs/Dryer-v0", "vpi_envs:Dryer", max_episode_steps=100)
_register_noisy_variant("CartPole-v1")
_register_noisy_variant("MountainCar-v0")
