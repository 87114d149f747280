"""Recording timelines, and reading them back."""
