"""The interface of SageMaker's data-parallel library. Only the `smdistributed` aliases use this."""
