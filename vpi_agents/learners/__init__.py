"""The learning algorithms: transitions in, a Q-function out."""

from .api import ODDSLearner, VPILearner
from .base import Fit, Learner, OfflineFit
from .settings import ODDSSettings, VPISettings

__all__ = ["Fit", "Learner", "ODDSLearner", "ODDSSettings", "OfflineFit", "VPILearner", "VPISettings"]
