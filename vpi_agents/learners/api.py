"""The two public learners. Each maps its settings to one algorithm."""

from .actor_critic.learner import ActorCritic, evaluate_policy_by_regression
from .base import Algorithm, Learner
from .odds_td import DenoisedDantzigTD
from .settings import ODDSSettings, VPISettings
from .value_pursuit_iteration import ValuePursuitIteration


class VPILearner(Learner[VPISettings]):
    """Runs the default `ActorCritic`, or `ValuePursuitIteration` with the presets "paper" and "fqi"."""

    name = "vpi"
    settings_type = VPISettings

    def create_algorithm(self) -> Algorithm:
        if self.settings.effects:
            return ActorCritic(self.config.dictionary, self.settings, evaluate_policy_by_regression)
        return ValuePursuitIteration(self.config.dictionary, self.settings)


class ODDSLearner(Learner[ODDSSettings]):
    """Runs `ActorCritic` with `DenoisedDantzigTD` as its critic."""

    name = "odds-td"
    settings_type = ODDSSettings

    def create_algorithm(self) -> Algorithm:
        return ActorCritic(self.config.dictionary, self.settings, DenoisedDantzigTD(self.settings).evaluate_policy)
