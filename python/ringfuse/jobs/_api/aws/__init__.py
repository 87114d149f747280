"""Answers what SageMaker's own SDK, and boto3, ask of AWS for a training job."""
