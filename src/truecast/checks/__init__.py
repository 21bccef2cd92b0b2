"""Probes, comparison, budgets and statistics. Knows arrays and callables only."""
