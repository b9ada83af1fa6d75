"""Writes an agent's settings and explanations to TensorBoard."""

import textwrap
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Figure, Logger, TensorBoardOutputFormat
from torch.utils.tensorboard.summary import hparams

NON_TENSORBOARD_FORMATS = ("stdout", "log", "json", "csv")

Primitive = bool | int | float | str


class ExplainCallback(BaseCallback):
    """Writes the figure and the text of `model.explain()` to TensorBoard, under explain/.

    It writes after a fit once `num_timesteps` has grown by the factor `growth`, and at the end of training, since a
    figure takes longer than an early fit.
    """

    model: Any  # a `BatchAgent`

    def __init__(self, growth: float = 3.0) -> None:
        super().__init__()
        self.growth = growth
        self._last_logged_step = 0
        self._last_logged_q: object = None

    def _on_training_start(self) -> None:
        self._last_logged_step = min(self._last_logged_step, self.model.num_timesteps)

    def _on_step(self) -> bool:
        return True

    def _on_rollout_end(self) -> None:
        if self.model.num_timesteps >= self.growth * self._last_logged_step:
            self._log_explanation()

    def _on_training_end(self) -> None:
        self._log_explanation()

    def _log_explanation(self) -> None:
        if self.model.policy.q is not self._last_logged_q:
            self._last_logged_q = self.model.policy.q
            self._last_logged_step = self.model.num_timesteps
            explanation = self.model.explain()
            self.logger.record(
                "explain/value_and_policy", Figure(explanation.figure(), close=True), NON_TENSORBOARD_FORMATS
            )
            self.logger.record("explain/summary", format_code_block(str(explanation)), NON_TENSORBOARD_FORMATS)
            self.logger.dump(self._last_logged_step)


@contextmanager
def record_settings(logger: Logger, settings: Mapping[str, Primitive]) -> Iterator[None]:
    """Record `settings` in `logger`: as text on entry, and as hparams on exit.

    TensorBoard shows only a run's first hparams, so those that a callback writes take precedence.
    """
    text = "\n".join(f"{key}: {value}" for key, value in settings.items())
    logger.record("settings", format_code_block(text), NON_TENSORBOARD_FORMATS)
    try:
        yield
    finally:
        for output in logger.output_formats:
            if isinstance(output, TensorBoardOutputFormat) and output.writer.file_writer is not None:
                write_hparams(output, settings, ("rollout/ep_rew_mean", "eval/mean_reward"))
                output.writer.flush()


def write_hparams(output: TensorBoardOutputFormat, settings: Mapping[str, Any], metrics: Iterable[str]) -> None:
    """Write `settings` to `output` as the hparams of this run, with the tags in `metrics` as its metrics.

    SB3's `HParam` would also declare this run's columns for every run. With no declaration, TensorBoard shows the
    union of all runs' columns.
    """
    assert output.writer.file_writer is not None
    _declaration, *summaries = hparams(dict(settings), dict.fromkeys(metrics, 0))
    for summary in summaries:
        output.writer.file_writer.add_summary(summary)


def format_code_block(text: str) -> str:
    """Return `text` indented as a Markdown code block, which TensorBoard shows verbatim."""
    return textwrap.indent(text, "    ")


def to_primitive(value: Any) -> Primitive:
    """Return `value` as a bool, number or string. A tuple is joined by commas, and an object becomes its name."""
    if isinstance(value, tuple):
        return ", ".join(str(to_primitive(item)) for item in value)
    if isinstance(value, Primitive):
        return value
    return getattr(value, "name", None) or getattr(value, "__name__", None) or str(value)
