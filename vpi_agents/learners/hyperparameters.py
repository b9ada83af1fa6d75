"""The constants of online learning. None depends on the task. `scripts/benchmark paired` measures a change.

A count of atoms or terms holds at 2,000 transitions, and grows with the square root of their number.
The reward scale is (1 - gamma) times the standard deviation of the values.
"""

# The cost of a fit.
MIN_FIT_INTERVAL = 80  # steps; even a small fit costs more than these
SAMPLE_SIZE = 4000  # transitions read by screening, atom placement and the exploration policy
EVALUATION_STATE_COUNT = 200  # at which gradients, novelty and reward residuals are measured
ACTOR_EVALUATION_BUDGET = 60_000  # counterfactual actions evaluated for one update of the actor
INTERACTION_BATCH_COUNT = 3  # in which pursuit selects interaction terms; each needs a Gram matrix
MAX_MAIN_FEATURES = 64  # that are projected, shifted by an action effect or screened against; the cost is their square

# Feature selection and metric learning.
MAX_UNSELECTED_FEATURES = 10  # features that fail screening keep a small weight only if they are this few
RETENTION_THRESHOLD = 0.25  # a feature with this fraction of the largest weight need not pass screening again
FINITE_DIFFERENCE_STEP = 0.3  # in standard deviations; wide enough to cross a tile
METRIC_EXPONENT = 0.7  # below 1, so that a weak direction keeps enough weight to be measured
METRIC_FLOOR = 0.05  # so that no direction's weight stays at 0
PRIORITIZED_FRACTION = 0.5  # of the states for atom placement, which are drawn in proportion to their TD errors

# When values are tabular.
VOLATILE_FRACTION = 0.3  # a feature that changes in more of the steps may be noise, so it is screened first
MAX_UNSEEN_STATE_PROBABILITY = 0.05
# Atoms generalize between ordinal states until this fraction of the state-action pairs was visited twice.
MIN_VISITED_PAIR_FRACTION = 0.9

# Atoms. A smaller scale gives an atom a larger effective ridge.
AUXILIARY_TERM_COUNT = 85  # of sigmoid atoms, and of the terms of the residual advantage and of the action effects
LINEAR_SCALE = 3.0
QUADRATIC_SCALE = 0.3

# The critic.
CRITIC_SWEEP_COUNT = 4  # regressions for each policy
TRACE_CUT_RATE = 0.3  # of the trace's exponential decay in the squared distance from the policy's action
DEFAULT_VALUE_QUANTILE = 0.2  # of the values, for unseen states; a higher one would attract the policy to them

# The advantage.
EFFECT_ATOM_COUNT = 40  # with which an action effect may vary, beside the features
EFFECT_RIDGE = 0.6
EFFECT_OUTLIER_RATE = 0.1  # how fast a transition's weight falls with its size, so that a collision sets no effect
RESIDUAL_TRACE_DECAY = 0.55  # below the critic's, since later TD errors depend little on this action
SIGN_FLIP_BLOCK_SIZE = 5  # transitions that share a sign in the noise estimate, since their errors are correlated
MAX_SHRINKAGE = 0.5  # of an advantage that explains none of the TD errors

# The actor.
ACTOR_RIDGE_RATIO = 11  # over the critic's ridge
DISCRETE_STEP_SIZE = 0.12  # the weight of the newest advantages in their moving average
CONTINUOUS_STEP_SIZE = 0.3  # in half-ranges, times the square root of the noise, at the median gradient norm
CONTINUOUS_WEIGHT_DECAY = 0.025  # times that square root; it moves an action toward the middle of its range
MAX_ACTOR_OUTPUT = 1.45  # in half-ranges; above 1, so that an action can saturate at a bound

# Exploration: temporally extended epsilon-greedy for discrete actions, and AR(1) noise for continuous ones.
WARMUP_NOISE_SCALE = 1.2  # in half-ranges, before the first fit
WARMUP_MAX_REPEAT = 30  # before the first fit, when only a repeated action reaches distant states
WARMUP_ZIPF_EXPONENT = 1.5  # of the durations of random actions before the first fit
ZIPF_EXPONENT = 2.5  # and after it
EPSILON_COST_RATIO = 0.5  # to the reward scale; epsilon does not decay while random actions cost less
MAX_EPSILON_RATIO = 1.6  # the most that epsilon can then be, over its initial value
NOISE_RESAMPLE_INTERVAL = 50  # steps between draws of the noise's scale and autocorrelation
NOISE_SCALE_RATIO = 3.3  # its largest scale over its smallest
NOISE_AUTOCORRELATIONS = (0.35,) * 9 + (0.95,)  # of which each interval draws one
NOISE_COST_RATIO = 2.0  # to the reward scale
NOISE_ADAPTATION_RATE = 0.25  # how fast the noise scale moves toward that cost
TIE_BREAKING_SCALE = 1e-6  # of a reward, for distance from the mean state while all rewards are equal

# The exploration policy, which maximizes an intrinsic reward.
INFORMATIVE_REWARD_Z_SCORE = 4.0  # at which the reward counts as dependent on the state
MIN_RESIDUAL_VARIANCE_FRACTION = 1e-3  # less of the reward's variance is the approximation error of an action cost
EXPLORATION_FRACTION = 0.8  # of the steps, while the reward is uninformative
TABULAR_EXPLORATION_FRACTION = 0.5  # of the steps with tabular values, which do not generalize to untried actions
EXPLORATION_DECAY_START_STEPS = 10_000  # after which those fractions decay as 1 / steps
DECAY_START_STEPS_PER_PAIR = 20  # the same for each tabular value, if that is more
EXPLORATION_GAMMA = 0.98
EXPLORATION_FIT_GROWTH = 0.2  # of the steps, between its fits on atoms
TABULAR_FIT_GROWTH = 0.03  # the same with tabular values, whose fits are cheap

# History features.
MOVING_AVERAGE_RATES = (0.4, 0.15)
MIN_HISTORY_VARIANCE_FRACTION = 0.02  # of an outcome, which a feature must explain; less may be approximation error
MIN_ADVICE_VARIANCE_FRACTION = 0.25  # the same, before `learn` recommends memory=True
MIN_HISTORY_Z_SCORE = 5.0  # of that fraction
