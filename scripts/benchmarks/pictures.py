"""Writes docs/images/atoms.png, explain.png and tensorboard.png."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from _shared import IMAGE_DIRECTORY
from matplotlib.figure import Figure
from playwright.sync_api import expect, sync_playwright

from vpi_agents import VPI, Transitions
from vpi_agents.cli import main
from vpi_agents.dictionaries import RBF, Fourier, Tiles, Wavelets
from vpi_agents.dictionaries.base import to_dense
from vpi_agents.learners.features.representation import draw_sample


def plot_atoms():
    rng, axis_values = np.random.default_rng(2), np.linspace(-1, 1, 100)
    states = np.stack(np.meshgrid(axis_values, axis_values), axis=-1).reshape(-1, 2)
    zeros = np.zeros(len(states), int)
    sample = draw_sample(Transitions(states, zeros, zeros, states, zeros), np.zeros(2, int), rng)
    dictionaries = {"RBF()": RBF(), "Tiles()": Tiles(), "Wavelets()": Wavelets(), "Fourier()": Fourier()}
    dictionaries |= {f'Wavelets("{family}")': Wavelets(family) for family in ("haar", "db2")}
    figure = Figure(figsize=(10, 5.4), layout="constrained")
    for column, (name, dictionary) in zip(figure.subplots(3, len(dictionaries)).T, dictionaries.items(), strict=True):
        values = to_dense(dictionary.build(sample, rng)(states))
        indices_by_norm = np.argsort(-(values**2).sum(axis=0))
        for axes, quantile in zip(column, (0.05, 0.3, 0.6), strict=True):
            atom = values[:, indices_by_norm[int(quantile * len(indices_by_norm))]].reshape(100, 100)
            axes.imshow(atom / np.abs(atom).max(), cmap="RdBu_r", vmin=-1, vmax=1, origin="lower")
            axes.set(xticks=[], yticks=[])
        column[0].set_title(name, fontsize=10)
    figure.savefig(IMAGE_DIRECTORY / "atoms.png", dpi=80)


def save_tensorboard_screenshot(log_directory):
    """Train both agents with the README's command, and save a screenshot of their curves in TensorBoard."""
    for algo in ("vpi", "odds-td"):
        main(
            [
                "train",
                "--env",
                "CartPole-v1",
                "--algo",
                algo,
                "--timesteps",
                "5000",
                "--seed",
                "0",
                "--logs",
                log_directory,
            ]
        )
    command = [
        Path(sys.executable).with_name("tensorboard"),
        "--logdir",
        log_directory,
        "--host",
        "127.0.0.1",
        "--port",
        "0",
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server, sync_playwright() as playwright:
        try:
            address = next(word for line in server.stderr for word in line.split() if word.startswith("http://127"))
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
            page = browser.new_page(viewport={"width": 1300, "height": 900})
            page.goto(f"{address}#timeseries&tagFilter=eval/mean_reward")
            chart = page.locator("scalar-card", has_text="eval/mean_reward").first
            expect(chart).to_contain_text("odds-td", timeout=60_000)
            page.wait_for_timeout(2000)  # for the lines to be drawn
            chart.screenshot(path=IMAGE_DIRECTORY / "tensorboard.png")
        finally:
            server.terminate()


if __name__ == "__main__":
    plot_atoms()
    with tempfile.TemporaryDirectory() as log_directory:
        save_tensorboard_screenshot(log_directory)
    model = VPI(
        "RbfPolicy",
        "MountainCar-v0",
        seed=0,
        feature_names=["position", "velocity"],
        action_names=["left", "coast", "right"],
    ).learn(10_000)
    print(explanation := model.explain())
    explanation.figure().savefig(IMAGE_DIRECTORY / "explain.png", dpi=90)
