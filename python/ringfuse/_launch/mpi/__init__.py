"""Starts ranks through an MPI's own launcher."""
