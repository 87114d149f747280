"""Starts a job's ranks, watches them and ends them. docs/launcher.md has the outline."""
