"""The bodies of CreateTrainingJob and UpdateTrainingJob. A test holds them to botocore's model."""

from __future__ import annotations

from .fields import Choice, Fields, Flag, ForAws, Items, Kind, Map, Number, Regex, Text, Uri

_Members = dict[str, Kind]

_LONGEST_RUN_SECONDS = 28 * 24 * 3600
JOB_NAME = Text(
    63, r"[a-zA-Z0-9]([a-zA-Z0-9-]*[a-zA-Z0-9])?", "letters and digits, with hyphens between them"
)


def _for_aws(names: str) -> _Members:
    return dict.fromkeys(names.split(), ForAws())


def _name(longest: int) -> Text:
    return Text(longest, ".+", "a name")


def _parameters(most: int) -> Map:
    return Map(_name(256), Text(256), most)


_FOLDER = Text(4096, "/.+", "an absolute path")
_HOSTS = Number(1, 1024)
_INPUT_MODE = Choice("File", "FastFile", "Pipe")

_ALGORITHM: _Members = {
    "TrainingInputMode": _INPUT_MODE,
    "MetricDefinitions": Items(Fields({"Name*": _name(255), "Regex*": Regex(500)}), 40),
    "ContainerEntrypoint": Items(Text(256), 100),
    "ContainerArguments": Items(Text(256), 100),
    **_for_aws("TrainingImage AlgorithmName EnableSageMakerMetricsTimeSeries TrainingImageConfig"),
}
_STORED_DATA: _Members = {
    "S3DataType": Choice("S3Prefix", "ManifestFile"),
    "S3Uri*": Uri(),
    "S3DataDistributionType": Choice("FullyReplicated", "ShardedByS3Key"),
    "InstanceGroupNames": Items(_name(64), 5),
    **_for_aws("AttributeNames ModelAccessConfig HubAccessConfig"),
}
_MOUNTED_DATA: _Members = {
    "DirectoryPath*": _FOLDER,
    "FileSystemAccessMode": Choice("rw", "ro"),
    **_for_aws("FileSystemId FileSystemType"),
}
_CHANNEL: _Members = {
    "ChannelName*": Text(64, r"(?!\.\.?$)[\w.-]+", "letters, digits, dots, hyphens or underscores"),
    "DataSource*": Fields(
        {"S3DataSource": Fields(_STORED_DATA), "FileSystemDataSource": Fields(_MOUNTED_DATA)}
    ),
    "ContentType": Text(256),
    "CompressionType": Choice("None", "Gzip"),
    "RecordWrapperType": Choice("None", "RecordIO"),
    "InputMode": _INPUT_MODE,
    "ShuffleConfig": Fields({"Seed*": Number(-(2**63), 2**63 - 1)}),
}
_GROUP: _Members = {
    "InstanceGroupName*": _name(64),
    "InstanceCount*": _HOSTS,
    **_for_aws("InstanceType"),
}
_RESOURCES: _Members = {
    "InstanceCount": _HOSTS,
    "InstanceGroups": Items(Fields(_GROUP), 5, unique="InstanceGroupName"),
    **_for_aws("InstanceType VolumeSizeInGB VolumeKmsKeyId KeepAlivePeriodInSeconds"),
    **_for_aws("TrainingPlanArn InstancePlacementConfig InstancePreferences"),
    **_for_aws("SelectedInstanceType SelectedInstanceCount"),
}
_OUTPUT: _Members = {
    "S3OutputPath*": Uri(),
    "CompressionType": Choice("GZIP", "NONE"),
    "KmsKeyId": Text(2048),
}
_STOPPING: _Members = {
    "MaxRuntimeInSeconds": Number(1, _LONGEST_RUN_SECONDS),
    **_for_aws("MaxWaitTimeInSeconds MaxPendingTimeInSeconds"),
}
_COLLECTION: _Members = {"CollectionName": _name(256), "CollectionParameters": _parameters(20)}
_DEBUG_HOOK: _Members = {
    "S3OutputPath*": Uri(),
    "LocalPath": _FOLDER,
    "HookParameters": _parameters(20),
    "CollectionConfigurations": Items(Fields(_COLLECTION), 20),
}
_RULE: _Members = {
    "RuleConfigurationName*": _name(256),
    "RuleParameters": _parameters(100),
    "LocalPath": _FOLDER,
    "S3OutputPath": Uri(),
    **_for_aws("RuleEvaluatorImage InstanceType VolumeSizeInGB"),
}
_RULES = Items(Fields(_RULE), 20, unique="RuleConfigurationName")
_PROFILER: _Members = {
    "S3OutputPath": Uri(),
    "ProfilingIntervalInMilliseconds": Choice(100, 200, 500, 1000, 5000, 60000),
    "ProfilingParameters": _parameters(20),
    "DisableProfiler": Flag(),
}
_IN_BOTH: _Members = {
    "TrainingJobName*": JOB_NAME,
    "ProfilerConfig": Fields(_PROFILER),
    "ProfilerRuleConfigurations": _RULES,
    **_for_aws("RemoteDebugConfig"),
}

UPDATE = Fields({**_IN_BOTH, **_for_aws("ResourceConfig")})
CREATE = Fields(
    {
        **_IN_BOTH,
        "HyperParameters": Map(_name(256), Text(2500), 100),
        "AlgorithmSpecification": Fields(_ALGORITHM),
        "InputDataConfig": Items(Fields(_CHANNEL), 20, unique="ChannelName"),
        "OutputDataConfig*": Fields(_OUTPUT),
        "ResourceConfig": Fields(_RESOURCES),
        "StoppingCondition": Fields(_STOPPING),
        "CheckpointConfig": Fields({"S3Uri*": Uri(), "LocalPath": _FOLDER}),
        "TensorBoardOutputConfig": Fields({"S3OutputPath*": Uri(), "LocalPath": _FOLDER}),
        "DebugHookConfig": Fields(_DEBUG_HOOK),
        "DebugRuleConfigurations": _RULES,
        "Environment": Map(
            Text(512, r"[a-zA-Z_]\w*", "a variable's name"), Text(512), 100, null=""
        ),
        "RetryStrategy": Fields({"MaximumRetryAttempts*": Number(1, 30)}),
        "EnableNetworkIsolation": Flag(),
        "EnableInterContainerTrafficEncryption": Flag(),
        **_for_aws("RoleArn VpcConfig Tags ExperimentConfig EnableManagedSpotTraining"),
        **_for_aws("InfraCheckConfig SessionChainingConfig ServerlessJobConfig MlflowConfig"),
        **_for_aws("ModelPackageConfig"),
    }
)
