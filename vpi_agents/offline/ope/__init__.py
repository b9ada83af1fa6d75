"""Off-policy evaluation: a cross-fitted, doubly robust estimate, and checks of its assumptions."""
