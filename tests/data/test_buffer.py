import numpy as np
import pytest

from vpi_agents.actions import DiscreteActions
from vpi_agents.data import ReplayBuffer
from vpi_agents.data.transitions import TRANSITION_COLUMNS
from vpi_agents.policy.serialization import BufferRecord, read_buffer, write_buffer


def make_transition(*values):
    return dict(zip(TRANSITION_COLUMNS, values, strict=True))


@pytest.mark.parametrize("seed", range(20))
def test_stores_the_latest_transitions_and_links_only_true_successors(seed, tmp_path):
    """All states are equal, and the reward is a sequence number, so only the episode ids can link transitions."""
    rng = np.random.default_rng(seed)
    buffer, state = ReplayBuffer(int(rng.integers(1, 120)), 1, np.float32, DiscreteActions.from_count(2)), np.zeros(1)
    successors, latest_by_env = {}, {}
    for sequence_number in range(100):
        env, (terminated, truncated) = int(rng.integers(3)), rng.random(2) < 0.1
        buffer.append(env, make_transition(state, 0, sequence_number, state, terminated, truncated))
        successors[latest_by_env.pop(env, None)] = sequence_number
        if not (terminated or truncated):
            latest_by_env[env] = sequence_number
        if rng.random() < 0.05:
            buffer.close_all_episodes()
            latest_by_env.clear()
    write_buffer(tmp_path / "buffer", BufferRecord(buffer.get_transitions()))
    reloaded = ReplayBuffer(1, 1, np.float32, DiscreteActions.from_count(2))
    reloaded.extend(read_buffer(tmp_path / "buffer").transitions)
    for data in (buffer.get_transitions(), reloaded.get_transitions()):
        sequence_numbers = data.rewards.astype(int).tolist()
        assert sorted(sequence_numbers) == list(range(100))[-buffer.buffer_size :]
        links = {sequence_numbers[row]: sequence_numbers[row + 1] for row in np.flatnonzero(data.has_successor)}
        assert links == {
            sequence_number: successors[sequence_number]
            for sequence_number in sequence_numbers
            if sequence_number in successors
        }


def test_allocation_grows_with_the_stored_transitions():
    buffer = ReplayBuffer(10**12, 4, np.float32, DiscreteActions.from_count(2))
    for sequence_number in range(5000):
        buffer.append(
            0, make_transition(np.full(4, sequence_number), 0, 0.0, np.full(4, sequence_number + 1), False, False)
        )
    assert buffer.get_transitions().has_successor.sum() == 4999


def test_extra_columns_stay_aligned_and_get_placeholders_where_missing(tmp_path):
    buffer = ReplayBuffer(100, 1, np.float32, DiscreteActions.from_count(2))
    for sequence_number in range(6):
        extras = (
            {"mask": [sequence_number % 2 == 0, False], "propensity": sequence_number / 10}
            if sequence_number in (2, 3, 4)
            else {}
        )
        buffer.append(
            sequence_number % 2,
            make_transition([sequence_number], 0, sequence_number, [sequence_number + 2], False, False) | extras,
        )
    write_buffer(tmp_path / "rows", BufferRecord(buffer.get_transitions()))
    buffer.extend(read_buffer(tmp_path / "rows").transitions.take(np.array([1, 4])))
    data = buffer.get_transitions()
    assert data.rewards.tolist() == [0, 2, 4, 1, 3, 5, 2, 3]
    np.testing.assert_array_equal(data.extras["propensity"], [np.nan, 0.2, 0.4, np.nan, 0.3, np.nan, 0.2, 0.3])
    assert data.extras["mask"].sum(axis=1).tolist() == [2, 1, 1, 2, 0, 2, 1, 0]
