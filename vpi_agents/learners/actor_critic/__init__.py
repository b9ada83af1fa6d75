"""The default learner: approximate policy iteration with a one-step model of the actions' effects."""
