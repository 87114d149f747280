"""What a job's agent does on each host."""
