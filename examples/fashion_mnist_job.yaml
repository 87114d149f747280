# ringfuse job run fashion_mnist_job.yaml
TrainingJobName: fashion-mnist
HyperParameters:
  sagemaker_program: fashion_mnist_strategies.py
  epochs: 2
# Or parameter_server. Or, with InstanceCount 1, mirrored: {enabled: true, devices: 2}
distribution:
  multi_worker_mirrored_strategy: {enabled: true}
ResourceConfig: {InstanceCount: 2}
InputDataConfig:
  - ChannelName: training
    DataSource:
      S3DataSource: {S3Uri: /usr/share/datasets/fashion-mnist}
AlgorithmSpecification:
  MetricDefinitions:
    - {Name: accuracy, Regex: 'test accuracy (\S+)'}
OutputDataConfig: {S3OutputPath: ~/ringfuse-output}
TensorBoardOutputConfig: {S3OutputPath: ~/ringfuse-output}
