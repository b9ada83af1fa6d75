"""The learned artifacts: the Q-function, the policy, and their serialization."""
