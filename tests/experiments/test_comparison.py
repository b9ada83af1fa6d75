import csv
import json
import math
import os
import shutil
import subprocess
import sys
from itertools import product
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from distributed import LocalCluster
from matplotlib.figure import Figure
from playwright.sync_api import expect, sync_playwright

from vpi_agents import VPI, compare
from vpi_agents.cli import main
from vpi_agents.experiments import comparison, workers
from vpi_agents.experiments.curves import draw_curves
from vpi_agents.experiments.race import BenchmarkConfig, BenchmarkRun, Entrant
from vpi_agents.experiments.ranking import describe_ranking
from vpi_agents.experiments.results_table import build_overall_table, build_task_table
from vpi_agents.experiments.summary import summarize_runs
from vpi_agents.experiments.tasks import Task

UNSAFE_NAME = '=1+1<script>document.title="ran"</script>$\\x$[/b]/../..'
FAST_OPTIONS = {"timesteps": 310, "episode_cap": 30, "seeds": 1, "jobs": 1}


@pytest.fixture(scope="module")
def comparison_result(tmp_path_factory):
    envs = {"CartPole-v1": Task("CartPole-v1", threshold=25), UNSAFE_NAME: lambda: gym.make("CliffWalking-v1")}
    algos = ["vpi", Entrant("odds-td", {"policy": "tiles"}, UNSAFE_NAME), "dqn", "ppo"]
    return compare(envs, algos, logs=tmp_path_factory.mktemp("logs"), **FAST_OPTIONS | {"seeds": 2, "jobs": 2})


def test_all_algorithms_share_the_evaluation_grid_and_names_are_escaped(comparison_result):
    with open(comparison_result.folder / "evaluations.csv", newline="") as stream:
        rows = list(csv.DictReader(stream))
    steps = {}
    for row in rows:
        steps.setdefault((row["task"], row["algorithm"], row["untuned"], row["seed"]), []).append(int(row["steps"]))
    assert len(steps) == 16 and not comparison_result.failures
    assert steps["CartPole-v1", "vpi", "False", "1"] == steps[f"'{UNSAFE_NAME}", "dqn", "True", "0"] == [250, 300, 310]
    assert steps["CartPole-v1", "ppo", "False", "0"] == [256, 304, 312]  # eight envs
    assert (
        len(list(comparison_result.folder.glob("*/*/seed*/result.json"))) == 16
        and len(list(comparison_result.folder.parent.iterdir())) == 1
    )


def test_early_stopping_keeps_schedules_at_full_length(comparison_result):
    result = json.loads((comparison_result.folder / "CartPole-v1/dqn/seed0/result.json").read_text())
    step, rate = result["curves"]["rollout/exploration_rate"][-1]
    assert rate == pytest.approx(1 - 0.96 * step / (0.16 * 50_000), abs=1e-3)


def test_unsolved_and_failed_seeds_count_as_infinite():
    def make_run_result(algo, seed, steps):
        result = {
            "steps_to_solve": steps,
            "seconds_to_solve": steps and steps / 10,
            "final_return": seed,
            "threshold": 1,
            "settings": {},
        }
        return BenchmarkRun(Task("CartPole-v1"), Entrant(algo), seed, BenchmarkConfig()), {
            "error": "x"
        } if steps == 0 else result

    steps_by_algo = {"vpi": [10, 20, None], "dqn": [5, None, 0], "ppo": [100, 400, 900]}
    vpi, dqn, ppo = summarize_runs(
        [make_run_result(algo, *pair) for algo, steps in steps_by_algo.items() for pair in enumerate(steps)]
    )
    assert (vpi.steps_to_solve, vpi.solved_count, vpi.final_solved_count) == (20, 2, 2)
    assert dqn.steps_to_solve == math.inf and vpi.final_return.mean == 1
    ratios = build_task_table([vpi, dqn, ppo])[["Steps ratio", "CPU ratio"]]
    assert ratios.to_numpy().tolist() == [["20.0x", "20.0x"], ["-", "-"], ["1.0x", "1.0x"]]


@pytest.mark.skipif(not shutil.which("chromium") and not os.environ.get("CI"), reason="needs Chromium")
def test_report_and_tensorboard_render_in_a_browser(comparison_result):
    command = [
        Path(sys.executable).with_name("tensorboard"),
        "--logdir",
        comparison_result.folder.parent,
        "--host",
        "127.0.0.1",
        "--port",
        "0",
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server, sync_playwright() as playwright:
        try:
            page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(
                viewport={"width": 1500, "height": 1000}
            )
            requests = []
            page.on("request", lambda request: requests.append(request.url))
            page.goto(report := (comparison_result.folder / "report.html").as_uri())
            assert page.title() == "Comparison" and [url for url in requests if not url.startswith("data:")] == [report]
            assert page.locator("h2").all_inner_texts()[:2] == ["CartPole-v1", UNSAFE_NAME]
            assert page.locator("tbody th", has_text="dqn (untuned)").count() == 1
            assert page.eval_on_selector_all("img", "images => images.map(image => image.naturalWidth > 0)") == [
                True,
                True,
            ]

            address = next(
                word for line in server.stderr for word in line.split() if word.startswith("http://127.0.0.1")
            )
            page.goto(f"{address}#timeseries&tagFilter=eval/mean_reward")
            chart = page.locator("scalar-card", has_text="eval/mean_reward").first
            for algo in ("vpi", "dqn", "ppo"):
                expect(chart).to_contain_text(f"compare_1/CartPole-v1/{algo}/seed0", timeout=60_000)
            page.goto(f"{address}#hparams")
            expect(page.get_by_text("result/final_return", exact=True).first).to_be_attached(timeout=60_000)
            api = f"{address}data/plugin/hparams"
            experiment = page.request.post(f"{api}/experiment", data={}).json()
            assert sorted(column["name"] for column in experiment["hparamInfos"]) == ["algorithm", "seed", "task"]
            query = {"allowedStatuses": ["STATUS_UNKNOWN", "STATUS_SUCCESS"], "sliceSize": 100}
            rows = page.request.post(f"{api}/session_groups", data=query).json()["sessionGroups"]
            assert len(rows) == 16 and len(experiment["metricInfos"]) == 3
            assert all(len(row["hparams"]) == len(row["metricValues"]) == 3 for row in rows)
        finally:
            server.terminate()


def test_resume_runs_only_missing_results_and_rejects_changes(tmp_path, monkeypatch, capsys):
    output_directory = compare("CartPole-v1", ["vpi", "a2c", "qrdqn"], logs=tmp_path, **FAST_OPTIONS).folder
    (output_directory / "CartPole-v1/a2c/seed0/result.json").unlink()
    executed_names = []
    run_locally = workers.run_locally

    def record_and_run(runs, jobs):
        executed_names.extend(run.entrant.name for run in runs.values())
        return run_locally(runs, jobs)

    monkeypatch.setattr(workers, "run_locally", record_and_run)
    assert main(["compare", "--resume", str(output_directory), "--jobs", "1"]) == 0 and executed_names == ["a2c"]
    assert len(list(output_directory.rglob("events.*"))) == 2 * 3
    assert (
        main(["compare", "--resume", str(output_directory), "--seeds", "4"]) == 2
        and "'seeds': 1" in capsys.readouterr().err
    )
    monkeypatch.setattr(comparison.metadata, "version", lambda _: "99")
    with pytest.raises(ValueError, match="versions"):
        compare(resume=output_directory)


@pytest.mark.parametrize("jobs", [1, 2], ids=["an exception", "a crashed process"])
def test_failed_run_is_reported_and_the_others_finish(tmp_path, jobs):
    def make_failing_env():
        return gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda _: os._exit(1) if jobs == 2 else 1 / 0)

    result = compare([make_failing_env, "CartPole-v1"], "vpi", logs=tmp_path, **FAST_OPTIONS | {"jobs": jobs})
    assert [len(summary.completed_results) for summary in result.summaries] == [0, 1]
    assert (
        len(result.failures) == 1 and "vpi on make_failing_env, seed 0" in (result.folder / "report.html").read_text()
    )


def test_comparison_reports_when_every_run_fails(tmp_path):
    def make_failing_env():
        return gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda _: 1 / 0)

    result = compare({"Mean": make_failing_env, "B": make_failing_env}, "vpi", logs=tmp_path, **FAST_OPTIONS)
    assert result.verdict.startswith("No entrant finished") and len(result.failures) == 2
    assert len((result.folder / "evaluations.csv").read_text().splitlines()) == 1


@pytest.mark.parametrize("exit_phase", ["make", "step"])
def test_env_that_exits_is_a_failed_run(tmp_path, exit_phase):
    def make_exiting_env():
        if exit_phase == "make":
            sys.exit(3)
        return gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda _: sys.exit(3))

    result = compare([make_exiting_env, "CartPole-v1"], "vpi", logs=tmp_path, **FAST_OPTIONS)
    assert result.failures == ["vpi on make_exiting_env, seed 0: SystemExit: 3"]
    assert [len(summary.completed_results) for summary in result.summaries] == [0, 1]
    assert "SystemExit: 3" in (result.folder / "report.html").read_text()


REGISTERING_SCRIPT = """
import threading
import gymnasium as gym
from gymnasium.envs.classic_control import CartPoleEnv
from vpi_agents import compare

class CustomCartPole(CartPoleEnv):
    pass

class DoubleReward(gym.RewardWrapper, gym.utils.RecordConstructorArgs):
    def __init__(self, env):
        gym.utils.RecordConstructorArgs.__init__(self)
        gym.RewardWrapper.__init__(self, env)

    def reward(self, reward):
        return 2 * reward

gym.register("Unpicklable-v0", CustomCartPole, kwargs={"lock": threading.Lock()})
gym.register("Class-v0", CustomCartPole, max_episode_steps=2)
wrapper_specs = (DoubleReward.wrapper_spec(),)
gym.register("Named-v0", "__main__:CustomCartPole", max_episode_steps=3, additional_wrappers=wrapper_specs)
gym.register("Builtin-v0", gym.spec("CartPole-v1").entry_point, max_episode_steps=4)
envs = ["Class-v0", "Named-v0", lambda: gym.make("Builtin-v0")]
result = compare(envs, "vpi", seeds=1, timesteps=20, jobs=2)
print(result.failures, [summary.compute_median("final_return") for summary in result.summaries])
"""


def test_workers_receive_the_registrations_of_the_calling_script(tmp_path):
    (tmp_path / "script.py").write_text(REGISTERING_SCRIPT)
    output = subprocess.check_output([sys.executable, "script.py"], cwd=tmp_path, text=True)
    assert output.splitlines()[-1] == "[] [2.0, 6.0, 4.0]"


def test_scoring_wrapper_affects_only_evaluation(tmp_path):
    def wrap_reward(env):
        return gym.wrappers.TransformReward(env, lambda reward: 2 * reward)

    task = Task("MountainCar-v0", episodes=3, scoring_wrapper=wrap_reward)
    comparison_result = compare(task, "vpi", logs=tmp_path, **FAST_OPTIONS)
    (result,) = comparison_result.summaries[0].results.values()
    assert (result["final_return"], result["last_training_return"]) == (-60, -200)
    assert result["episodes_cut"] == 3 * 20 + 3 + 3  # three evaluations, one confirmation and the final evaluation
    with pytest.raises(ValueError, match="was started with tasks"):
        compare(resume=comparison_result.folder)


def test_dask_cluster_returns_the_same_results(tmp_path):
    with LocalCluster(n_workers=1, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as cluster:
        remote = compare(
            "Blackjack-v1", ["vpi", "dqn"], logs=tmp_path, cluster=cluster.scheduler_address, **FAST_OPTIONS
        )
        assert sum(cluster.scheduler.cumulative_worker_metrics.values()) > 0  # the runs executed on the worker
    local = compare("Blackjack-v1", ["vpi", "dqn"], logs=tmp_path, **FAST_OPTIONS)
    assert [summary.final_return.mean for summary in remote.summaries] == [
        summary.final_return.mean for summary in local.summaries
    ]
    assert not remote.failures and remote.folder != local.folder


def make_synthetic_results(task, curves, threshold=None):
    """Return (run, result) pairs. `curves` has each entrant's seed count and returns at 100, 200 and 400 steps."""
    run_results = []
    for algo, (seeds, returns) in curves.items():
        for seed in range(seeds):
            points = [
                {"steps": 100 * 2**k, "cpu_seconds": 2.0**k, "mean_return": value} for k, value in enumerate(returns)
            ]
            solved_point = next((point for point in points if threshold and point["mean_return"] >= threshold), {})
            result = {"threshold": threshold, "settings": {}, "steps": 400, "cpu_seconds": 4.0}
            result |= {"steps_to_solve": solved_point.get("steps"), "seconds_to_solve": solved_point.get("cpu_seconds")}
            result |= {"evaluations": points if algo != "random" else [], "final_return": returns[-1] + seed / 100}
            run_results.append((BenchmarkRun(Task(task), Entrant(algo), seed, BenchmarkConfig()), result))
    return run_results


def test_without_a_threshold_each_algorithm_is_matched_against_the_best_other():
    summaries = summarize_runs(
        make_synthetic_results("A", {"vpi": (1, [7, 6, 9]), "ppo": (1, [9, 1, 5]), "random": (1, [1])})
    )
    table = build_task_table(summaries)
    vpi, ppo, random = table.to_dict("records")
    assert (vpi["Best other"], vpi["Steps to match"], vpi["CPU s to match"]) == ("ppo", "100", "1")
    # PPO reaches 9 in only one evaluation, which does not count.
    assert (ppo["Best other"], ppo["Steps to match"], ppo["Total CPU s"]) == ("vpi", "never", "4")
    assert random["Final return"] == "1" and not (table == "-").all().any()
    assert (
        describe_ranking(summaries)
        == "On A, a significance test needs at least 3 seeds: vpi had a return of 9, 4 more than ppo."
    )


@pytest.mark.parametrize("seeds", [4, 5])
def test_confidence_interval_needs_five_seeds(seeds):
    summaries = summarize_runs(
        make_synthetic_results("A", {"vpi": (seeds, [1, 5, 9]), "ppo": (seeds, [1, 2, 5])}, threshold=5)
    )
    assert ("95% interval" in build_task_table(summaries)) == (seeds == 5)
    assert "vpi ranks first: it solved the task in 200 steps" in describe_ranking(
        summaries
    ) and "ppo needed 2.0 times" in describe_ranking(summaries)


def test_returns_are_normalized_across_tasks():
    small = make_synthetic_results("A", {"vpi": (1, [0, 1, 2]), "ppo": (1, [0, 0, 1])})
    large = make_synthetic_results("B", {"vpi": (1, [-1000, -500, -200]), "ppo": (1, [-900, -500, 0])})
    summaries = summarize_runs(small + large)
    rows = build_overall_table(summaries).reset_index().to_numpy().tolist()
    assert rows == [["vpi", "0.90", "1.00", "0.80"], ["ppo", "0.75", "0.50", "1.00"]]
    assert describe_ranking(summaries).endswith("3 seeds: vpi had a normalised return of 0.90, against 0.75 for ppo.")


def rank_final_returns(returns, steps=None, tasks="A"):
    """Return the ranking sentence for each entrant's final `returns` by seed. None marks a failed run."""
    run_results = []
    for task, (algo, final_returns) in product(tasks, returns.items()):
        for seed, (run, result) in enumerate(make_synthetic_results(task, {algo: (len(final_returns), [-1, 0, 0])})):
            result |= {"final_return": final_returns[seed]}
            if steps:
                result |= {"steps": 10**5, "steps_to_solve": steps[algo][seed], "seconds_to_solve": 1.0}
            run_results.append((run, {"error": "crashed"} if final_returns[seed] is None else result))
    return describe_ranking(summarize_runs(run_results))


@pytest.mark.parametrize("tasks", ["A", "AB"])
def test_ranking_by_return_requires_significance(tasks):
    assert "no significant difference between vpi and ppo" in rank_final_returns(
        {"vpi": [0, 100, 201], "ppo": [0, 100, 200]}, tasks=tasks
    )
    assert "vpi ranks first" in rank_final_returns({"vpi": [190, 200, 210], "ppo": [90, 100, 110]}, tasks=tasks)
    assert "vpi ranks first" in rank_final_returns({"vpi": [2, 2, 2], "ppo": [1, 1, 1]}, tasks=tasks)
    assert "ranks first" not in rank_final_returns({"vpi": [2, 2], "ppo": [1, 1]}, tasks=tasks)
    assert "vpi and dqn:" in rank_final_returns({"vpi": [9, 9, 9], "ppo": [8, 8, 8], "dqn": [0, 1, 20]}, tasks=tasks)
    with_failures = rank_final_returns({"vpi": [None, 999, None], "ppo": [8, 9, 8], "dqn": [1, 2, 1]}, tasks=tasks)
    assert "ppo ranks first" in with_failures and with_failures.endswith("failed runs: vpi.")


def test_ranking_by_steps_requires_significance():
    returns = {"vpi": [9] * 3, "ppo": [9] * 3}
    assert "no significant difference" in rank_final_returns(
        returns, {"vpi": [300, 900, 5000], "ppo": [400, 1000, 4000]}
    )
    assert "no significant difference" in rank_final_returns(
        returns, {"vpi": [300, 900, None], "ppo": [2000, 3000, 4000]}
    )
    assert "vpi ranks first" in rank_final_returns(returns, {"vpi": [300, 600, 1200], "ppo": [None] * 3})


@pytest.mark.parametrize("seeds", [3, 4, 10])
def test_false_positive_rate_is_low_for_equal_entrants(seeds):
    samples = np.random.default_rng(0).normal(size=(300, 2, seeds))
    assert (
        np.mean(
            [
                "ranks first" in rank_final_returns({"vpi": vpi_returns, "ppo": ppo_returns})
                for vpi_returns, ppo_returns in samples
            ]
        )
        < 0.08
    )


def test_y_axis_excludes_a_diverged_entrant():
    curves = {"vpi": (3, [-90, -30, -15]), "ppo": (3, [-100, -80, -40]), "dqn": (3, [-70_000] * 3)}
    axes = Figure().subplots()
    lines = draw_curves(axes, summarize_runs(make_synthetic_results("A", curves)), "steps")
    assert axes.get_ylim() == pytest.approx((-100, -15), abs=5)
    assert [line.get_label() for line in lines] == ["vpi", "ppo", "dqn (below the axis, at -70,000)"]


def test_fixed_policies_are_evaluated_on_the_same_episodes_as_trained_ones(tmp_path):
    def choose_idle_action(observation):
        return 1

    task = Task("vpi_envs/Battery-v0", env_kwargs={"strict": True}, episodes=4)
    model = VPI("RbfPolicy", task.make(), seed=0).learn(310)
    model.save(tmp_path / "saved")
    algos = ["vpi", "random", choose_idle_action, task.make().unwrapped.rule, model, tmp_path / "saved"]
    comparison_result = compare(task, algos, logs=tmp_path, **FAST_OPTIONS | {"jobs": 2, "episode_cap": 48})
    learner, random, idle, rule, in_memory, saved = (
        summary.final_return.mean for summary in comparison_result.summaries
    )
    assert not comparison_result.failures and random < idle == 0 < rule and learner == in_memory == saved
    assert comparison_result.verdict in (comparison_result.folder / "report.html").read_text()
    with pytest.raises(ValueError, match="your own choose_idle_action"):
        compare(resume=comparison_result.folder)
    with pytest.raises(ValueError, match="observation_space"):
        compare("CartPole-v1", tmp_path / "saved", logs=tmp_path)
