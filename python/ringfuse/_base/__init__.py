"""What every layer may use: the environment, settings' values, threads, /proc and cgroups."""
