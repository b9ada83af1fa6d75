import json
import sys
import warnings
from types import SimpleNamespace

import gymnasium as gym
import h5py
import minari
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3 import DQN
from stable_baselines3.common.vec_env import DummyVecEnv

from toys import Counter, Guess, TableMDP, collect_random_transitions, compute_mean_return
from vpi_agents import VPI, Policy, Transitions
from vpi_agents.data import FileFormatError
from vpi_agents.data.sources import open_minari, read_transitions
from vpi_agents.evaluation import Evaluator


def make_offline_agent(Agent, env, seed=0, **settings):
    env_spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
    return Agent("RbfPolicy", None, seed=seed, **env_spaces, **settings)


@pytest.mark.parametrize("observe", ["category", "box"])
def test_values_and_the_estimate_match_dynamic_programming(Agent, observe):
    env = TableMDP(2, observation_type=observe, terminal=True)
    model = make_offline_agent(Agent, env, gamma=0.9).fit(Transitions(**collect_random_transitions(env, 8000)))
    report, exact_q = model.fit_report, env.compute_exact_q(0.9)
    np.testing.assert_allclose(model.q_values(env.list_observations()).max(axis=1), exact_q.max(axis=1), rtol=0.05)
    assert report.converged and report.estimated_value == pytest.approx(exact_q.max(axis=1).mean(), rel=0.05)
    assert 0.1 < report.held_out_bellman_error < 0.5 and report.action_coverage.tolist() == [1, 1, 1]


@pytest.mark.slow
def test_mountain_car_is_learned_from_shuffled_random_data_with_a_valid_gain_interval():
    env = gym.make("MountainCar-v0")
    order = np.random.default_rng(0).permutation(20_000)
    model = make_offline_agent(VPI, env).fit(
        {name: column[order] for name, column in collect_random_transitions(env, 20_000, max_action_repeat=30).items()}
    )
    lengths = Evaluator(lambda: gym.make("MountainCar-v0")).run_episodes(model, range(20))[1]
    assert lengths.mean() < 125 and model.experience().has_successor.mean() > 0.99
    report = model.fit_report
    gain = np.mean(-(1 - model.gamma**lengths) / (1 - model.gamma)) - report.logged_value
    assert report.gain.low < gain < report.gain.high


@pytest.mark.parametrize("space", [spaces.Box(-1, 1, (1,)), spaces.Discrete(2)], ids=["box", "table"])
@pytest.mark.parametrize("sign", [-1, 1])
def test_an_action_without_support_in_the_data_is_never_selected(Agent, space, sign, tmp_path):
    """Action 2 never occurs. Action 1 is the best, but occurs only on the right."""
    rng = np.random.default_rng(0)
    states = rng.uniform(-1, 1, (2000, 1)) if space.shape else rng.integers(2, size=2000)
    actions = rng.integers(2, size=2000) * (states.ravel() > 0)
    data = Transitions(states, actions, 5.0 * sign + actions, states, np.ones(2000))
    model = Agent("RbfPolicy", None, observation_space=space, action_space=spaces.Discrete(3), seed=0).fit(data)
    model.save(tmp_path / "model")
    query_states = np.array([[-50], [-0.5], [0.5]]) if space.shape else np.array([0, 0, 1])
    assert Policy.load(tmp_path / "model").predict(query_states)[0].tolist() == [0, 0, 1]
    sampled_actions = Agent.load(tmp_path / "model", exploration_final_eps=1).predict(
        np.repeat(query_states, 100, axis=0)
    )[0]
    assert set(sampled_actions[:200]) == {0} and 2 not in sampled_actions
    np.testing.assert_allclose(model.fit_report.action_coverage, [1, 0.5, 0], atol=0.06)


def test_online_learning_after_a_fit_keeps_the_dataset(Agent):
    model = make_offline_agent(Agent, gym.make("CartPole-v1"), buffer_size=1500).fit(
        Transitions(**collect_random_transitions(gym.make("CartPole-v1"), 600))
    )
    model.set_env("CartPole-v1")
    assert len(model.learn(1500).replay_buffer) == 2100
    assert compute_mean_return(model, lambda: gym.make("CartPole-v1")) > 100


def test_rejected_data_leaves_the_model_unchanged():
    env = gym.make("CartPole-v1")
    model, columns = make_offline_agent(VPI, env), collect_random_transitions(env, 10)
    for overrides, message in [
        ({"actions": np.r_[0, 0, 2, np.zeros(7)]}, r"actions has 2.0 at row 2: it is not in Discrete\(2\)"),
        ({"actions": np.full(10, 0.5)}, "actions has 0.5 at row 0"),
        ({"observations": np.zeros((10, 3))}, "observations do not fit"),
        ({"terminals": ~columns["terminated"]}, "mean the same but differ"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.fit(columns | overrides)
    assert model.policy.q is None and not len(model.replay_buffer)


def assert_same_transitions(data, columns, rows=slice(None)):
    for name in ("observations", "actions", "rewards", "terminated"):
        np.testing.assert_array_equal(getattr(data, name), columns[name][rows])
    is_nonterminal = ~data.terminated
    np.testing.assert_array_equal(
        data.next_observations[is_nonterminal], columns["next_observations"][rows][is_nonterminal]
    )


def test_npz_is_read_with_native_or_d4rl_column_names(tmp_path):
    columns, path = collect_random_transitions(gym.make("CartPole-v1", max_episode_steps=15), 200), tmp_path / "log.npz"
    np.savez_compressed(path, **columns, infos=np.array([{}], object))
    assert_same_transitions(read_transitions(path), columns)
    d4rl_columns = {name: columns[name] for name in ("observations", "actions", "rewards")}
    np.savez(path, **d4rl_columns, terminals=columns["terminated"] * 1.0, timeouts=columns["truncated"])
    assert_same_transitions(
        read_transitions(path), columns, columns["terminated"] | (~columns["truncated"] & (np.arange(200) < 199))
    )
    np.savez(path, **d4rl_columns)
    with pytest.raises(FileFormatError, match=r"log\.npz.*next_observations and terminated missing"):
        read_transitions(path)


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Blackjack-v1"])
def test_a_dataset_from_the_minari_collector_is_read(env_id, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    with warnings.catch_warnings(action="ignore"):
        columns = collect_random_transitions(
            collector := minari.DataCollector(gym.make(env_id, max_episode_steps=15)), 150
        )
        dataset = collector.create_dataset("tests/log-v0")
    data = make_offline_agent(VPI, dataset).fit(dataset).experience()
    assert_same_transitions(data, columns)
    np.testing.assert_array_equal(data.truncated[:-1], (columns["truncated"] & ~columns["terminated"])[:-1])


@pytest.mark.parametrize("size", [300, 36], ids=["not full", "wrapped around"])
def test_an_sb3_replay_buffer_with_several_envs(size):
    env = DummyVecEnv([lambda name=name: Counter(name) for name in range(3)])
    data = read_transitions(DQN("MlpPolicy", env, buffer_size=size, train_freq=1).learn(60).replay_buffer)
    step_indices = [step % 7 for step in range(20)][-size // 3 :]
    assert data.observations.tolist() == [[name, step_index] for name in range(3) for step_index in step_indices]
    assert (
        not data.terminated.any()
        and data.has_successor.tolist() == ([step_index != 6 for step_index in step_indices[:-1]] + [False]) * 3
    )


def test_nested_observations_are_read_from_an_sb3_buffer_or_as_rows():
    env = Guess(spaces.Dict(kind=spaces.Discrete(3), x=spaces.Box(0, 1, (2,))), lambda obs: obs["kind"] % 2)
    buffer = DQN("MultiInputPolicy", env, buffer_size=50).learn(20).replay_buffer
    expected = np.c_[buffer.observations["kind"][:20, 0], buffer.observations["x"][:20, 0]]
    np.testing.assert_array_equal(make_offline_agent(VPI, env).fit(buffer).experience().observations, expected)

    dicts = [{"x": row[1:], "kind": int(row[0])} for row in expected]
    tuples = [(row["kind"], row["x"]) for row in dicts]
    for rows, space in ((dicts, env.observation_space), (tuples, spaces.Tuple(env.observation_space.values()))):
        model = VPI("RbfPolicy", None, observation_space=space, action_space=env.action_space)
        data = Transitions(rows, [0] * 20, [1.0] * 20, rows, [True] * 20)
        np.testing.assert_array_equal(model.fit(data).experience().observations, expected)


@pytest.mark.parametrize("code", [0, 4, 1.5])
def test_a_category_outside_its_space_is_rejected_with_its_row(code):
    env = Guess(spaces.Discrete(3, start=1), lambda obs: obs % 2)
    columns = collect_random_transitions(env, 50)
    assert make_offline_agent(VPI, env).fit(columns).fit_report.rows == 50
    columns["observations"] = np.r_[columns["observations"][:-1], code]
    with pytest.raises(ValueError, match=f"observations has {code}.* at row 49, input 0: it is no category"):
        make_offline_agent(VPI, env).fit(columns)


@pytest.mark.parametrize(
    ("defect", "cause"),
    [
        ("names code", "no spaces"),
        ("many episodes", "more episodes"),
        ("oversized", "16 GB"),
        ("truncated file", "truncated"),
    ],
)
def test_a_minari_dataset_is_untrusted(defect, cause, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    with warnings.catch_warnings(action="ignore"):
        collect_random_transitions(collector := minari.DataCollector(gym.make("CartPole-v1")), 50)
        collector.create_dataset("log-v0")
    assert len(read_transitions(open_minari("log-v0"))) == 50
    header, arrays = (tmp_path / "log-v0" / "data" / name for name in ("metadata.json", "main_data.hdf5"))
    metadata = json.loads(header.read_text())
    if defect == "names code":
        del metadata["action_space"]
        metadata["env_spec"] = json.dumps(json.loads(metadata["env_spec"]) | {"entry_point": "this:s"})
    elif defect == "many episodes":
        metadata["total_episodes"] = 10**12
    elif defect == "oversized":
        with h5py.File(arrays, "a") as file:
            file.create_dataset("episode_0/infos/oversized", (10**12,), float, chunks=(1000,))
    else:
        arrays.write_bytes(arrays.read_bytes()[:3000])
    header.write_text(json.dumps(metadata))
    with pytest.raises(FileFormatError, match=f"log-v0.*{cause}"):
        read_transitions(open_minari("log-v0"))
    assert "this" not in sys.modules


def make_bandit_dataset(compute_rewards, row_count=40_000):
    """One-step episodes at random states, with two actions."""
    rng = np.random.default_rng(0)
    states, actions = rng.random((row_count, 1)), rng.integers(2, size=row_count)
    data = Transitions(states, actions, compute_rewards(states[:, 0], actions), states, np.ones(row_count))
    return data, SimpleNamespace(observation_space=spaces.Box(0, 1, (1,)), action_space=spaces.Discrete(2))


@pytest.mark.parametrize("rare_reward_row", [100, 13_000, 39_000])
@pytest.mark.slow
def test_subsampling_a_large_dataset_does_not_bias_a_rare_reward(Agent, rare_reward_row):
    def compute_rewards(states, actions):
        rewarded_rows = np.flatnonzero(actions)[rare_reward_row // 2 :][:300:100]
        return np.where(actions, 1e4 * np.isin(np.arange(len(states)), rewarded_rows), 0.5)

    data, env = make_bandit_dataset(compute_rewards)
    models = [make_offline_agent(Agent, env, seed, max_rows=4000, gamma=0).fit(data) for seed in range(3)]
    means = [data.rewards[data.actions == action].mean() for action in range(2)]  # 0.5 and 1.5
    errors = [np.abs(model.q_values(data.observations[:2000]).mean(axis=0) - means).max() for model in models]
    assert np.median(errors) <= 0.3


@pytest.mark.parametrize("env_id", ["Taxi-v4", "Pendulum-v1"])
def test_spaces_and_masks_are_read_from_minari(env_id, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    masks = []
    with warnings.catch_warnings(action="ignore"):
        collector = minari.DataCollector(gym.make(env_id), record_infos=True)
        info = collector.reset(seed=0)[1]
        for _ in range(50):
            masks.append(info.get("action_mask"))
            info = collector.step(collector.action_space.sample(masks[-1]))[-1]
        dataset = collector.create_dataset("log-v0")
    model = VPI("RbfPolicy", None).fit(dataset)
    assert model.action_space == dataset.action_space and model.fit_report.rows == 50
    np.testing.assert_array_equal(model.experience().masks, None if masks[0] is None else masks)


def test_a_nested_tuple_from_minari(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    space = spaces.Dict(pair=spaces.Tuple([spaces.Discrete(3), spaces.Box(0, 1, (2,))]))
    with warnings.catch_warnings(action="ignore"):
        rows = collect_random_transitions(collector := minari.DataCollector(Guess(space, lambda obs: 0)), 20)[
            "observations"
        ]
        dataset = collector.create_dataset("nested-v0")
    expected = [np.hstack(row["pair"]) for row in rows]
    np.testing.assert_array_equal(make_offline_agent(VPI, dataset).fit(dataset).experience().observations, expected)


def test_the_error_for_a_memory_optimized_buffer_suggests_valid_sb3_options():
    memory_options = {"optimize_memory_usage": True, "replay_buffer_kwargs": {"handle_timeout_termination": False}}
    with pytest.raises(ValueError, match="optimize_memory_usage off"):
        read_transitions(DQN("MlpPolicy", Counter(), buffer_size=50, **memory_options).learn(20).replay_buffer)


@pytest.mark.parametrize("env_id", ["CartPole-v1", "FrozenLake-v1"])
def test_duplicate_transitions_are_dropped_and_equal_new_ones_are_kept(env_id, tmp_path):
    columns = collect_random_transitions(gym.make(env_id), 1500)

    def slice_columns(start, stop):
        return {name: column[start:stop] for name, column in columns.items()}

    model = make_offline_agent(VPI, gym.make(env_id)).fit(slice_columns(0, 600))
    model.save(tmp_path / "model")
    model = VPI.load(tmp_path / "model")
    for start, stop, total in [(0, 600, 600), (200, 500, 600), (300, 1000, 1000), (1000, 1500, 1500)]:
        assert model.fit(slice_columns(start, stop)).fit_report.rows == len(model.replay_buffer) == total


def make_minari_dataset(observation_space, action_space, flag_type=bool, data_format="hdf5"):
    def sample_rows(space, count):
        return gym.vector.utils.batch_space(space, count).sample()

    episodes = [
        minari.data_collector.EpisodeBuffer(
            observations=sample_rows(observation_space, 6),
            actions=sample_rows(action_space, 5),
            rewards=[1] * 5,
            terminations=list(((np.arange(5) == 4) & is_terminated).astype(flag_type)),
            truncations=list(np.zeros(5, flag_type)),
        )
        for is_terminated in (True, False)
    ]
    for episode in episodes:
        if isinstance(observation_space, spaces.Text):
            object.__setattr__(episode, "observations", list(episode.observations))
    with warnings.catch_warnings(action="ignore"):
        return minari.create_dataset_from_buffers(
            "custom-v0",
            episodes,
            observation_space=observation_space,
            action_space=action_space,
            data_format=data_format,
        )


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
@pytest.mark.parametrize("flag_type", [np.float32, np.int64, np.uint8])
def test_minari_flags_may_be_numbers(flag_type, data_format, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    data = read_transitions(make_minari_dataset(spaces.Box(0, 1, (2,)), spaces.Discrete(3), flag_type, data_format))
    assert np.flatnonzero(data.terminated).tolist() == [4] and np.flatnonzero(data.truncated).tolist() == [9]


@pytest.mark.parametrize(
    ("observation_space", "action_space", "name"),
    [
        (spaces.Text(5), spaces.Discrete(2), "Text"),
        (spaces.Discrete(2), spaces.Dict(move=spaces.Discrete(2)), "Dict"),
        (spaces.Discrete(2), spaces.Tuple([spaces.Discrete(2), spaces.Box(0, 1)]), "Tuple"),
    ],
)
def test_unsupported_minari_spaces_are_rejected_by_name(observation_space, action_space, name, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    dataset = make_minari_dataset(observation_space, action_space)
    with pytest.raises(FileFormatError, match=f"custom-v0.*{name}"):
        read_transitions(dataset)
