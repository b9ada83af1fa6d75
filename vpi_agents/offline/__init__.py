"""Offline RL: safe policy improvement and off-policy evaluation from logged transitions."""
