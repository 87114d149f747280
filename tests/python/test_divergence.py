"""The cause that a diagnosis gives, for programs with a planted one.

Each program runs to its end for each rank, with a stand-in that notes what a rank waiting in that
call would say. The first calls that differ are the hang. test_inspect.py has real ones.
"""

import json
import sys
import traceback
import types
import weakref

import pytest

from jobs import HERE
from ringfuse import _core
from ringfuse._outlook import outlook_of

METRICS = {"loss": 1, "a": 2, "accuracy": 3}
ACCURACY = "accuracy"
ODD = 2
_accounts = []


def submit(kind, name):
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(2))]
    own = frames[: [frame.f_code.co_name for frame in frames].index("accounts_of")]
    recent = _accounts[-1]["sets"][0]["recent"] if _accounts else []
    name = name or f"noname.{sum(label.startswith(f'{kind}.noname') for label in recent)}"
    wait = {"operation": f"{kind}.{name}", "seconds": 60, "transferring": False}
    conditions, upcoming, knows_passes = outlook_of(own, name)
    account = json.loads((HERE / "data/failure-1/rank-0.json").read_text())
    account["sets"][0].update(recent=[*recent, wait["operation"]], waits=[wait])
    account["outlook"] = {
        "read": True,
        "conditions": [{"place": place, "branch": branch} for place, branch in conditions],
        "upcoming": upcoming,
        "knows_passes": knows_passes,
    }
    _accounts.append({**account, "ending": "", "stack": str([frame.f_lineno for frame in own])})


hvd = types.SimpleNamespace(
    allreduce=lambda value, name=None: submit("allreduce", name),
    barrier=lambda: submit("barrier", None),
)


def accounts_of(program, rank):
    _accounts.clear()
    program(rank)
    return [{**account, "rank": rank} for account in _accounts]


def cause_of(program):
    for accounts in zip(*(accounts_of(program, rank) for rank in range(3))):
        if accounts[0]["sets"] != accounts[ODD]["sets"]:
            return _core.diagnose(list(map(json.dumps, accounts)), 1.0).decode().partition(". ")[2]
    raise AssertionError("the program does not hang")


def gives(cause):
    """`cause` may have the `line` of the program's that ends in `# Here.`"""

    def decorate(program):
        def test():
            with open(__file__) as file:
                lines = list(enumerate(file, 1))[program.__code__.co_firstlineno :]
            here = next((number for number, text in lines if text.endswith("# Here.\n")), 0)
            assert cause_of(program).startswith(cause.format(line=f"test_divergence.py:{here}"))

        return test

    return decorate


def average(value, name):
    return hvd.allreduce(value, name=f"mean_{name}")


def train():
    hvd.allreduce(1, "loss")


def evaluate():
    hvd.allreduce(1, name="accuracy")


SKIPPED = "Rank 2 skipped `loss`, which stands under the condition at {line}"
UNSURE = "Rank 2 skipped a call, or"


@gives(SKIPPED)
def test_a_skip_before_a_computed_name(rank):
    if rank != ODD:  # Here.
        train()
    hvd.allreduce(1, name=ACCURACY)


@gives(SKIPPED)
def test_a_skip_at_the_end_of_a_loop(rank):
    for step in range(3):
        hvd.allreduce(1, name=f"accuracy.{step}")
        if rank != ODD or step == 0:  # Here.
            train()


@gives(SKIPPED)
def test_a_skip_by_continue(rank):
    for _ in range(2):
        hvd.barrier()
        if rank == ODD:  # Here.
            continue
        train()


@gives(SKIPPED)
def test_a_skip_of_a_name_that_comes_again(rank):
    try:
        if rank != ODD:  # Here.
            train()
    finally:
        evaluate()
    train()


@gives("Rank 2 skipped `mean_a` in the loop around")
def test_a_key_that_one_rank_lacks(rank):
    metrics = {key: 1 for key in METRICS if (key, rank) != ("a", ODD)}
    for key, value in metrics.items():
        average(value, key)


@gives("Rank 2 makes the extra call `mean_a` in the loop around")
def test_a_key_that_only_one_rank_has(rank):
    metrics = {key: 1 for key in METRICS if key != "a" or rank == ODD}
    for key, value in metrics.items():
        average(value, key)


@gives("Rank 2 makes the extra call `accuracy`, which stands under the condition at {line}")
def test_an_extra_call_at_the_end_of_a_loop(rank):
    for _ in range(2):
        for _ in range(2):
            train()
        if rank == ODD:  # Here.
            evaluate()


@gives("Rank 2 makes the extra call `barrier()`, which stands under the condition at {line}")
def test_an_extra_call_in_a_handler(rank):
    try:  # Here.
        1 / (rank - ODD)
    except ZeroDivisionError:
        hvd.barrier()
    train()


@gives("Rank 2 made fewer passes of the loop at {line}")
def test_a_batch_too_few(rank):
    for _ in range(2 if rank == ODD else 3):  # Here.
        train()
    evaluate()


@gives("Rank 2 makes more passes of the loop at {line}")
def test_a_batch_too_many(rank):
    for _ in range(3 if rank == ODD else 2):  # Here.
        train()
    evaluate()


@gives("One of the loops at {line} and")
def test_a_batch_too_few_before_another_loop(rank):
    for _ in range(2 if rank == ODD else 3):  # Here.
        train()
    for _ in range(2):
        evaluate()


@gives("The ranks take different branches at {line}")
def test_other_calls_in_two_branches(rank):
    if rank == ODD:  # Here.
        evaluate()
    else:
        train()


@gives("The order differs: rank 0 comes to `accuracy` later, and rank 2 to `loss`")
def test_the_order_of_functions_in_two_branches(rank):
    if rank == ODD:
        evaluate()
        train()
    else:
        train()
        evaluate()


@gives("The order differs: rank 0 comes to `mean_a` later, and rank 2 to `mean_loss`")
def test_the_order_of_a_dictionary_in_a_comprehension(rank):
    metrics = {"a": 1, "loss": 1} if rank == ODD else {"loss": 1, "a": 1}
    for _ in range(2):
        assert {key: average(value, key) for key, value in metrics.items()}


@gives("The order differs")
def test_the_order_of_pairs_in_an_attribute(rank):
    trainer = types.SimpleNamespace(pairs=list(METRICS.items())[:: -1 if rank == ODD else 1])
    for _, (name, value) in enumerate(reversed(trainer.pairs)):
        hvd.allreduce(value, name=name)


@gives("The names differ: both calls come from")
def test_a_name_with_the_rank_in_it(rank):
    for step in range(2):
        hvd.allreduce(1, name=f"loss.{rank == ODD}")
        average(step, "accuracy")


@gives("The names differ: both calls come from")
def test_a_key_that_one_rank_spells_otherwise(rank):
    names = ["loss", "top_5" if rank == ODD else "top5", "accuracy"]
    for name in names:
        hvd.allreduce(1, name=name)


@gives(UNSURE)
def test_names_that_are_computed_from_a_loop_are_not_said_to_differ(rank):
    for layer in (1, 0) if rank == ODD else (0, 1):
        hvd.allreduce(1, name=f"layer.{layer}")


@gives(UNSURE)
def test_two_calls_in_a_statement_are_not_said_to_differ_in_name(rank):
    return hvd.allreduce(1, name="a") if rank != ODD else 0, hvd.allreduce(1, name="b")


@gives(UNSURE)
def test_none_of_the_programs_code_is_run(rank):
    passes = []

    class Counted(list):
        def __iter__(self):
            passes.append(self)
            return super().__iter__()

    names = Counted("ab" if rank == ODD else "ba")
    for name in names:
        hvd.allreduce(1, name=name)
    assert len(passes) == 1


def test_a_written_name_leaves_the_programs_variables_alone():
    def program(_):
        for batch in [{"x"}]:
            watched = weakref.ref(held := {"y"})
            hvd.allreduce(batch, name="loss")
            del held
            assert watched() is None

    assert len(accounts_of(program, 0)) == 1


def test_source_that_is_gone_is_not_read(tmp_path):
    code = compile("lambda _: hvd.barrier()", tmp_path / "gone.py", "eval").co_consts[0]
    with pytest.raises(LookupError, match="is gone"):
        accounts_of(types.FunctionType(code, globals()), 0)
