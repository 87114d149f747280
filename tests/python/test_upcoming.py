"""What a waiting program is said to call next, against what it then really calls."""

import sys
import traceback
import types

import pytest

from ringfuse._upcoming import upcoming_names

METRICS = {"loss": 1, "top5": 2, "accuracy": 3}
_calls = []


def allreduce(value, name=None):
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]
    own = frames[: [frame.f_code.co_name for frame in frames].index("calls_of")]
    _calls.append((name or "allreduce()", upcoming_names(own, name or "noname.0")))


hvd = types.SimpleNamespace(allreduce=allreduce, barrier=lambda: _calls.append(("barrier()", [])))


def calls_of(program):
    _calls.clear()
    program()
    return list(_calls)


def in_a_row():
    hvd.allreduce(1, name="loss")
    METRICS.get("top5")
    hvd.barrier()
    hvd.allreduce(
        1,
        "accuracy",
    )
    hvd.allreduce(1)


def in_a_branch():
    if METRICS:
        hvd.allreduce(1, name="loss")
        hvd.allreduce(1, name="accuracy")
    else:
        hvd.allreduce(1, name="never")
    hvd.allreduce(1, name="last")


def average(value, name):
    return hvd.allreduce(value, name=name)


def evaluate():
    average(1, "val_loss")


def through_functions():
    average(1, "loss")

    def only_defined():
        hvd.allreduce(1, name="never")

    evaluate()
    average(1, "last")


def over_a_dictionary():
    for key, value in METRICS.items():
        average(value, f"mean_{key}")


def over_a_set():
    names = set(METRICS)
    return {name: hvd.allreduce(1, name=name) for name in names}


def over_an_attribute():
    trainer = types.SimpleNamespace(names=list(METRICS))
    for _, name in enumerate(reversed(sorted(trainer.names))):  # noqa: C413
        hvd.allreduce(1, name=name)


def over_a_literal():
    for name, value in ("loss", len(METRICS)), ("accuracy", 1):
        hvd.allreduce(value, name=name)


def in_a_handler():
    try:
        raise KeyError
    except KeyError:
        hvd.allreduce(1, name="loss")
        hvd.allreduce(1, name="accuracy")


@pytest.mark.parametrize(
    "program",
    [
        in_a_row,
        in_a_branch,
        through_functions,
        over_a_dictionary,
        over_a_set,
        over_an_attribute,
        over_a_literal,
        in_a_handler,
    ],
)
def test_the_names_are_those_that_follow(program):
    calls = calls_of(program)
    assert len(calls) > 1
    for index, (name, upcoming) in enumerate(calls):
        if name != "barrier()":
            assert upcoming == [later for later, _ in calls[index + 1 :]]


def test_a_generator_is_left_alone_and_nothing_is_guessed():
    def program():
        names = (name for name in METRICS)
        for name in names:
            hvd.allreduce(1, name=name)

    assert calls_of(program) == [(name, None) for name in METRICS]


def test_a_program_whose_source_is_gone_or_broken_gives_nothing(tmp_path):
    (tmp_path / "broken.py").write_text("def (")
    for file in "gone.py", "broken.py":
        code = compile("hvd.allreduce(1, name='loss')", tmp_path / file, "exec")
        assert calls_of(types.FunctionType(code, globals())) == [("loss", None)]
