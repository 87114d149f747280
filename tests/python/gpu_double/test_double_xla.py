"""The handler that XLA calls on a GPU, with a call frame made as XLA makes it."""

import ctypes
from ctypes import POINTER, c_char_p, c_int, c_int64, c_size_t, c_void_p

import numpy as np

import fake_gpu
import ringfuse as rf

HEAD = [("size", c_size_t), ("extensions", c_void_p)]
FLOAT32 = 11


def struct(*fields):
    return type("Struct", (ctypes.Structure,), {"_fields_": fields})


Query = struct(*HEAD, ("context", c_void_p), ("answer", c_void_p))
Complaint = struct(*HEAD, ("message", c_char_p))
Ask = ctypes.CFUNCTYPE(c_void_p, POINTER(Query))
Complain = ctypes.CFUNCTYPE(c_void_p, POINTER(Complaint))
Api = struct(
    *(("head", c_void_p * 6), ("create_error", Complain), ("unused_1", c_void_p * 3)),
    *(("get_stream", Ask), ("unused_2", c_void_p * 12), ("get_device", Ask)),
)
Buffer = struct(*HEAD, ("type", c_int), ("data", c_void_p), ("rank", c_int64), ("shape", c_void_p))
Buffers = struct(*HEAD, ("count", c_int64), ("kinds", c_void_p), ("buffers", c_void_p))
Attributes = struct(
    *HEAD, ("count", c_int64), ("kinds", c_void_p), ("names", c_void_p), ("values", c_void_p)
)
Text = struct(("data", c_char_p), ("length", c_size_t))
Scalar = struct(("type", c_int), ("value", c_void_p))
Frame = struct(
    *(*HEAD, ("api", c_void_p), ("context", c_void_p), ("stage", c_int)),
    *(("arguments", Buffers), ("results", Buffers), ("attributes", Attributes)),
)


def call_on_gpu(kind, source, result, stream, gpu=0, **terms):
    """Returns the errors that the handler made."""
    from ringfuse import _xla
    from ringfuse._comm.process_sets import communicator_of

    _xla.set_communicator(0, communicator_of(rf.global_process_set))
    alive, errors = [], []

    def at(value):
        alive.append(value)
        return ctypes.addressof(value)

    def table(values):
        return at((c_void_p * len(values))(*map(at, values)))

    def buffers(array):
        shape = at((c_int64 * array.ndim)(*array.shape))
        buffer = Buffer(type=FLOAT32, data=array.ctypes.data, rank=array.ndim, shape=shape)
        return Buffers(count=2, buffers=table([buffer, Buffer()]))  # The last is the token.

    def attribute(value):
        if isinstance(value, str):
            return Text(value.encode(), len(value))
        return Scalar(value=at((ctypes.c_double if isinstance(value, float) else c_int64)(value)))

    api = Api(
        create_error=Complain(lambda asked: errors.append(asked[0].message.decode()) or 1),
        get_stream=Ask(lambda asked: setattr(asked[0], "answer", stream)),
        get_device=Ask(lambda asked: setattr(asked[0], "answer", gpu)),
    )
    terms = {"op": int(rf.Sum), "prescale": 1.0, "postscale": 1.0, "wire": 0, "root": 0, **terms}
    terms |= {"kind": kind, "name": "jax", "process_set": 0}
    names, values = (table(list(map(attribute, each))) for each in (terms, terms.values()))
    frame = Frame(api=at(api), arguments=buffers(source), results=buffers(result))
    frame.attributes = Attributes(count=len(terms), names=names, values=values)
    handler = fake_gpu.pointer_in(_xla.on_gpu, None)
    assert bool(ctypes.CFUNCTYPE(c_void_p, c_void_p)(handler)(at(frame))) == bool(errors)
    _xla.set_communicator(0, None)
    return errors


def test_each_collective_is_queued_on_xlas_stream_and_does_not_wait_for_it(on_double):
    def check(rank):
        source = np.arange(6, dtype="f4").reshape(3, 2)
        factors = {
            "allreduce": 2,
            "reducescatter": 2,
            "broadcast": 1,
            "allgather": 1,
            "alltoall": 1,
        }
        for kind, factor in factors.items():
            result = np.zeros_like(source)
            with fake_gpu.held_stream() as release:
                stream = fake_gpu.cuda.get_current_stream().ptr
                assert not call_on_gpu(kind, source, result, stream, prescale=2.0)
                assert not result.any()
                release()
            rf.allreduce_(fake_gpu.Array(np.ones(1)))  # It waits for the GPU.
            assert result.tolist() == (factor * source).tolist()
        [error] = call_on_gpu("broadcast", source, result, None, root=5)
        assert "5" in error
        fake_gpu.assert_no_rule_was_broken()

    with on_double("a") as job:
        job.run(check)
        assert job.close() == 0
