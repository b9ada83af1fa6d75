"""The actions and propensities of `Policy.explore`."""

from collections import Counter

import numpy as np
import pytest
from gymnasium import spaces

from vpi_agents import Policy


@pytest.mark.parametrize(
    ("space", "mask", "valid_action_count"),
    [
        (spaces.Discrete(3, start=-1), None, 3),
        (spaces.Discrete(4), [0, 1, 0, 1], 2),
        (spaces.MultiDiscrete([2, 3]), [1, 1, 0, 1, 1], 4),
        (spaces.MultiBinary(2), None, 4),
        (spaces.Box(0, 2, (2,), np.int64), None, 9),
    ],
)
def test_propensity_equals_the_empirical_action_frequency(space, mask, valid_action_count):
    policy, sample_count = Policy(spaces.Box(0, 1, (1,)), space), 20_000
    policy.rng = np.random.default_rng(0)
    actions, propensities = policy.explore(np.zeros((sample_count, 1)), 0.4, mask and np.tile(mask, (sample_count, 1)))
    counts = Counter(zip(map(tuple, actions.reshape(sample_count, -1).tolist()), propensities.tolist(), strict=True))
    assert len(counts) == valid_action_count and sum(propensity for _, propensity in counts) == pytest.approx(1)
    assert all(
        count / sample_count == pytest.approx(propensity, abs=0.015) for (_, propensity), count in counts.items()
    )
    action, propensity = policy.explore([0.0], 0, mask)
    assert space.contains(action) and propensity == 1 and np.all(action == policy.predict([0.0], action_masks=mask)[0])


def test_propensity_of_a_random_continuous_action_is_its_density():
    policy = Policy(spaces.Box(0, 1, (1,)), spaces.Box(np.float32([0, -1]), np.float32([4, 1])))
    policy.rng = np.random.default_rng(0)
    actions, propensities = policy.explore(np.zeros((5000, 1)), 0.2)
    is_random = (actions != policy.predict([0.0])[0]).any(axis=1)
    assert is_random.mean() == pytest.approx(0.2, abs=0.02) and actions[is_random].std(axis=0)[0] > 1.1
    np.testing.assert_allclose(propensities, np.where(is_random, 0.2 / 8, 0.8))
    with pytest.raises(ValueError, match="share is 10: use a number from 0 to 1"):
        policy.explore([0.0], 10)
