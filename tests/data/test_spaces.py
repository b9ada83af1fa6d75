"""Observations are read by name and by shape."""

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces

from toys import collect_random_transitions, sample_observations
from vpi_agents import VPI, Policy, Transitions
from vpi_agents.actions import DiscreteActions
from vpi_agents.data import ObservationCoder

FEATURE_NAMES = ["x", "speed", "angle", "spin"]
BOX_SPACE = spaces.Box(-9, 9, (2,))
PAIR_SPACE = spaces.Tuple([spaces.Discrete(9), spaces.Discrete(9)])


def test_frames_and_series_are_read_by_name(tmp_path):
    model = VPI("RbfPolicy", "CartPole-v1", seed=0, feature_names=FEATURE_NAMES).learn(300)
    model.save(tmp_path / "model")
    frame = pd.DataFrame(sample_observations(), columns=FEATURE_NAMES).assign(note="text")[
        ["spin", "note", "x", "angle", "speed"]
    ]
    for predictor in (model, Policy.load(tmp_path / "model")):
        np.testing.assert_allclose(predictor.q_values(frame), model.q_values(sample_observations()))
        np.testing.assert_allclose(predictor.q_values(frame.iloc[5]), model.q_values(sample_observations()[5]))
        np.testing.assert_allclose(
            predictor.q_values(pd.DataFrame(sample_observations())), model.q_values(sample_observations())
        )
        assert (
            predictor.predict(frame, deterministic=True)[0]
            == model.predict(sample_observations(), deterministic=True)[0]
        ).all()
        for incomplete_frame in (frame.drop(columns="angle"), frame.iloc[0].rename({"angle": "Angle"})):
            with pytest.raises(ValueError, match="no column 'angle'"):
                predictor.predict(incomplete_frame)


@pytest.mark.parametrize("feature_names", [FEATURE_NAMES, None])
def test_logged_frames_are_read_by_name_and_name_an_unnamed_model(feature_names):
    columns = collect_random_transitions(gym.make("CartPole-v1"), 300)
    frames = {
        name: pd.DataFrame(columns[name], columns=FEATURE_NAMES) for name in ("observations", "next_observations")
    }
    frames["next_observations"] = frames["next_observations"][FEATURE_NAMES[::-1]]
    model = VPI("RbfPolicy", "CartPole-v1", seed=0, feature_names=feature_names).fit(columns | frames)
    np.testing.assert_array_equal(model.experience().next_observations, columns["next_observations"])
    assert model.policy.coder.feature_names == FEATURE_NAMES


def encode_logged_states(space, observations, row_count):
    data = Transitions(observations, [0] * row_count, [0] * row_count, observations, [0] * row_count)
    return data.encode(ObservationCoder(space), DiscreteActions.from_count(1)).observations.tolist()


@pytest.mark.parametrize("row_count", [2, 3])
@pytest.mark.parametrize("batch_format", ["list of rows", "tuple of rows", "array of rows", "tuple of parts"])
@pytest.mark.parametrize(
    "space", [PAIR_SPACE, spaces.Tuple([BOX_SPACE, BOX_SPACE]), spaces.Tuple([spaces.Discrete(9), BOX_SPACE])], ids=str
)
def test_tuple_batches_are_never_transposed(space, batch_format, row_count):
    space.seed(0)
    rows = [space.sample() for _ in range(row_count)]
    if batch_format == "array of rows" and space[0] != space[1]:
        return pytest.skip("these parts have different shapes")
    batch = {
        "list of rows": lambda: rows,
        "tuple of rows": lambda: tuple(rows),
        "array of rows": lambda: np.array(rows),
        "tuple of parts": lambda: tuple(map(np.array, zip(*rows, strict=True))),
    }[batch_format]()
    expected = [np.hstack(row).tolist() for row in rows]
    if (space[0], row_count) != (BOX_SPACE, 2) or "parts" in batch_format:
        assert ObservationCoder(space).encode(batch)[0].tolist() == expected
    assert encode_logged_states(space, batch, row_count) == expected


@pytest.mark.parametrize(
    ("space", "batch"),
    [
        (spaces.Box(0, 1, (2, 3)), np.zeros((5, 3, 2))),
        (PAIR_SPACE, (np.zeros(5),) * 3),
        (BOX_SPACE, np.zeros((5, 1, 2, 1))),
    ],
)
def test_invalid_shapes_are_rejected(space, batch):
    with pytest.raises(ValueError, match=r"shape|parts"):
        ObservationCoder(space).encode(batch)
    with pytest.raises(ValueError, match=r"shape|parts"):
        encode_logged_states(space, batch, 5)
