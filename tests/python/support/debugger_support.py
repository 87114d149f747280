"""What the debugger's tests share."""

import contextlib
import io
import json

import numpy as np

from ringfuse._cli import main

REDUCTIONS = {
    "min": np.min,
    "max": np.max,
    "mean": np.mean,
    "std": np.std,
    "variance": np.var,
    "sum": np.sum,
    "prod": np.prod,
    "l1": lambda values: np.abs(values).sum(),
    "l2": lambda values: np.sqrt(np.square(values).sum()),
}


def debug(*arguments):
    """What `ringfuse debug` prints."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main(["debug", *map(str, arguments)]) == 0
    return printed.getvalue()


def verdicts(run, *arguments):
    return {each["rule"]: each for each in json.loads(debug(run, "--json", *arguments))}


def verdict(run, rule, *parameters):
    return verdicts(run, "--rule", rule, *parameters)[rule]


def with_status(status, found):
    return {name: each for name, each in found.items() if each["status"] == status}


def config_of(*collections, **parameters):
    listed = [{"CollectionName": name} for name in collections]
    return {"HookParameters": parameters, "CollectionConfigurations": listed}


def assert_saved(trial, expected, **where):
    """`expected` has the framework's own values, by name and step."""
    assert expected
    for (name, step), value in expected.items():
        saved = trial.tensor(name).value(step, **where)
        np.testing.assert_array_equal(saved, value, f"{name} at step {step}")
        assert saved.shape == np.shape(value)
