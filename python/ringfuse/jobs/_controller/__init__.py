"""A job's supervisor: the process that runs its attempts and stores what they make."""
