"""Policy explanations: distilled rules, feature importances, atom descriptions and plots."""

from .decision import Decision
from .explanation import MAX_RULES, Explanation, explain_file

__all__ = ["MAX_RULES", "Decision", "Explanation", "explain_file"]
