import numpy as np
import pytest
from gymnasium import spaces

from vpi_agents import Transitions
from vpi_agents.data import ObservationCoder
from vpi_agents.policy.serialization import deserialize_space, serialize_space


def make_chain_transitions(row_count=1000, **overrides):
    steps = np.arange(row_count, dtype=float)[:, None]
    columns = {"observations": steps, "actions": [0] * row_count, "rewards": steps, "next_observations": steps + 1}
    return Transitions(**columns | {"terminated": [False] * row_count} | overrides)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"rewards": [0, 0]}, "rewards has 2 rows, but actions has 3"),
        ({"rewards": [0, np.nan, 0]}, "rewards has nan at row 1"),
        ({"next_observations": [[0], [0], [np.inf]]}, "next_observations has inf at row 2, input 0"),
        ({"observations": [[0], [0, 1], [0]]}, "observations is not a numeric array"),
        ({"terminated": [0, 2, 0]}, "terminated has 2 at row 1"),
    ],
)
def test_invalid_columns_are_rejected_with_field_and_row(overrides, message):
    with pytest.raises(ValueError, match=message):
        make_chain_transitions(3, **overrides)


@pytest.mark.parametrize("prioritize_ends", [False, True])
def test_subsampling_keeps_blocks_and_links_only_true_successors(prioritize_ends):
    data = make_chain_transitions(10_000).subsample(2000, prioritize_ends)
    assert len(data) == 2000 and data.has_successor.mean() > 0.95
    np.testing.assert_array_equal(data.has_successor[:-1], np.diff(data.rewards) == 1)
    assert ((data.rewards < 1000).mean() > 0.25) == prioritize_ends


def test_shuffled_rows_are_linked_only_to_true_successors():
    order = np.random.default_rng(0).permutation(1000)
    steps = order[:, None].astype(float)
    np.testing.assert_array_equal(
        make_chain_transitions(observations=steps, next_observations=steps + 1).has_successor[:-1], np.diff(order) == 1
    )


@pytest.mark.parametrize("parts", [{"a": [0, 1, 2]}, [{"a": 0}] * 3, (np.zeros(3), np.zeros(3)), [(0, [1, 2])] * 3])
def test_a_space_is_inferred_only_for_flat_observations(parts):
    with pytest.raises(ValueError, match="have parts: pass their observation_space"):
        make_chain_transitions(3, observations=parts).infer_schema()
    assert make_chain_transitions(3, observations=((0, 1),) * 3).infer_schema().observation_space.shape == (2,)


def test_a_dict_space_is_flattened_to_named_features_and_round_trips():
    parts = [("z", spaces.Discrete(3, start=-1)), ("a", spaces.Box(0, 1, (2,))), ("m", spaces.MultiBinary([1, 2]))]
    coder = ObservationCoder(space := spaces.Dict(parts))
    assert coder.category_counts.tolist() == [3, 0, 0, 2, 2] and coder.feature_names[:2] == ["obs['z']", "obs['a'][0]"]
    states, is_batch = coder.encode({"a": [0.5, 0.25], "m": [[1, 0]], "z": -1})
    assert states.tolist() == [[-1, 0.5, 0.25, 1, 0]] and not is_batch
    restored = deserialize_space(serialize_space(space))
    assert restored == space and list(restored) == list(space)
    with pytest.raises(ValueError, match=r"obs\['m'\]"):
        coder.encode({"a": [0.5, 0.25], "z": -1})
