"""Patches the frameworks where they offer no hook, and tells listeners what they do."""
