"""How a program starts and follows a job: `Estimator`, the boto3 client, and what they share."""
