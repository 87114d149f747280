from functools import cache as _cache

from ringfuse._horovod import (
    env,
    extension_available,
    gpu_available,
    is_iterable,
    is_version_greater_equal_than,
    num_rank_is_power_2,
    split_list,
)

__all__ = [
    "_cache",
    "env",
    "extension_available",
    "gpu_available",
    "is_iterable",
    "is_version_greater_equal_than",
    "num_rank_is_power_2",
    "split_list",
]
