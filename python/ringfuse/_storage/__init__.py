"""Files on disk or in S3, for jobs and the debugger."""
