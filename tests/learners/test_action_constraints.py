"""The model that predicts action masks from states."""

import numpy as np
import pytest

from vpi_agents import Transitions
from vpi_agents.learners.action_constraints import fit_mask_model


@pytest.mark.parametrize(("scale", "offset"), [(1e-5, 0), (1e-12, 0), (1e-3, 1e6), (1e30, 0)])
def test_predicted_masks_are_invariant_to_scale_offset_and_an_outlier(scale, offset):
    unit_states = np.random.default_rng(0).random((2000, 1))
    masks = np.c_[np.ones(2000, bool), unit_states > 0.5]
    states = offset + scale * unit_states
    states[0] = offset + scale * np.sign(unit_states[0] - 0.5) * 1e8  # the outlier
    actions, rewards = np.zeros(2000, int), np.zeros(2000)
    data = Transitions(states, actions, rewards, states, np.ones(len(states)), extras={"action_masks": masks})
    np.testing.assert_array_equal(fit_mask_model(data).predict_mask(states).T, masks)
