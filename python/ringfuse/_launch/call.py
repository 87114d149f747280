"""What a rank of `ringfuse.run` runs. Its agent gives it a file with the call, for the result."""

from __future__ import annotations

import os
import pickle
import sys

import cloudpickle


def main() -> None:
    with open(int(os.environ.pop("RINGFUSE_CALL")), "r+b") as file:
        file.seek(0)
        # The caller's path first, so that the modules that the function needs are found.
        path = pickle.load(file)
        sys.path[:] = dict.fromkeys([*path, *sys.path])
        function, arguments, keywords = pickle.load(file)
        file.seek(0)
        file.truncate()
        cloudpickle.dump(function(*arguments, **keywords), file)


if __name__ == "__main__":
    main()
