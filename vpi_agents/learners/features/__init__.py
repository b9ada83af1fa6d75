"""The representation of states: scaling, screening, metric learning, history features and regression on atoms."""
