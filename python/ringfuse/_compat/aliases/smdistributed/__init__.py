"""SageMaker's names for Ringfuse. These modules only re-export."""
