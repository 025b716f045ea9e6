"""Compares runs: statistics over seeds, figures, tables and one self-contained page."""

from rlkit.reporting.document import Report
from rlkit.reporting.document import report as report
from rlkit.reporting.statistics import Estimate, interquartile_mean, probability_of_improvement

__all__ = ["Estimate", "Report", "interquartile_mean", "probability_of_improvement"]
