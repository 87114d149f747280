# ringfuse job run fashion_mnist_debugger_job.yaml
# Then `ringfuse debug fashion-mnist-debugger`.
TrainingJobName: fashion-mnist-debugger
HyperParameters:
  sagemaker_submit_directory: .
  # It never mentions the debugger. fashion_mnist_smdebug.py has the hook in the script.
  sagemaker_program: fashion_mnist_smdistributed.py
  epochs: 3
  lr: 0.002  # With 0, LossNotDecreasing stops the job.
distribution:
  smdistributed: {dataparallel: {enabled: true}}
ResourceConfig: {InstanceCount: 2}
AlgorithmSpecification:
  MetricDefinitions:
    - {Name: accuracy, Regex: 'test accuracy (\S+)'}
OutputDataConfig: {S3OutputPath: ~/ringfuse-output}
DebugHookConfig:
  S3OutputPath: ~/ringfuse-output
  CollectionConfigurations:
    - CollectionName: losses
      CollectionParameters: {train.save_interval: 10, eval.save_interval: 1}
    - CollectionName: gradients
      CollectionParameters: {save_interval: 10, reductions: l2_norm}
DebugRuleConfigurations:
  - RuleConfigurationName: LossNotDecreasing
    RuleParameters: {action_json: '{"name": "stoptraining"}'}
  - RuleConfigurationName: Overfit
  - RuleConfigurationName: Overtraining
  - RuleConfigurationName: StalledTrainingRule
    RuleParameters: {threshold: 120}
