"""Measures phases and samples hosts, while training runs."""
