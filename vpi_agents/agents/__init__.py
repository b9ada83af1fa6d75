"""The SB3 agents, which share one training loop and differ in their learner."""

from ..learners import ODDSLearner, VPILearner
from .base import BatchAgent
from .callbacks import ExplainCallback
from .docstrings import add_parameter_docs


@add_parameter_docs
class VPI(BatchAgent):
    """Value Pursuit Iteration (Farahmand and Precup, 2012). docs/vpi.md says how the default differs from the paper.

    Its presets are "paper", the published algorithm, and "fqi", fitted Q-iteration.
    """

    learner_type = VPILearner


@add_parameter_docs
class ODDSTD(BatchAgent):
    """Policy iteration that evaluates each policy with ODDS-TD (Liu, Zhang and Liu, 2016). See docs/odds-td.md.

    Its presets are "paper", the published denoiser on one-step transitions, and "ds-td", which has no denoiser.
    """

    learner_type = ODDSLearner


AGENTS: dict[str, type[BatchAgent]] = {"vpi": VPI, "odds-td": ODDSTD}

__all__ = ["AGENTS", "ODDSTD", "VPI", "BatchAgent", "ExplainCallback"]
