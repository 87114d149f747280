"""Calls of the other end's methods over a channel, in both directions and from many threads."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

from .._base.threads import in_thread
from .channel import Channel


class ChannelLost(Exception):
    pass


class Calls:
    def __init__(self, channel: Channel, target: object, errors: Sequence[type[Exception]]) -> None:
        """The other end may call `target`'s public methods. An exception crosses as its text, and
        as the first of `errors` that it is an instance of."""
        self.target = target
        self._channel = channel
        self._errors = (*errors, Exception)
        self._numbers = itertools.count()
        self._lock = threading.Lock()
        self._pending: dict[int, tuple[Future[Any], Callable[[Any], object]]] = {}
        self.is_lost = False

    def call(self, name: str, *arguments: object, each: Callable[[Any], object] = repr) -> Any:
        """`each` is given the items, if the method yields any."""
        reply: Future[Any] = Future()
        with self._lock:
            if self.is_lost:
                raise ChannelLost
            number = next(self._numbers)
            self._pending[number] = reply, each
        self._channel.send("call", number, name, arguments)
        return reply.result()

    def receive(self, kind: str, *details: Any) -> bool:
        """Returns whether the message belongs to a call."""
        if kind == "call":
            in_thread(self._serve, *details)
        elif kind in ("yield", "return", "raise"):
            self._on_reply(kind, *details)
        else:
            return False
        return True

    def on_loss(self) -> None:
        with self._lock:
            self.is_lost = True
            while self._pending:
                self._pending.popitem()[1][0].set_exception(ChannelLost())

    def _serve(self, number: int, name: str, arguments: tuple[Any, ...]) -> None:
        try:
            if name.startswith("_"):
                raise AttributeError(name)
            result = getattr(self.target, name)(*arguments)
            if isinstance(result, Iterator):
                for item in result:
                    self._channel.send("yield", number, item)
                result = None
            self._channel.send("return", number, result)
        except Exception as error:
            index = next(i for i, kind in enumerate(self._errors) if isinstance(error, kind))
            text = repr(error) if self._errors[index] is Exception else str(error)
            self._channel.send("raise", number, (index, text))

    def _on_reply(self, kind: str, number: int, value: Any) -> None:
        if number not in self._pending:  # Its `each` has failed.
            return
        reply, each = self._pending[number]
        try:
            if kind == "yield":
                each(value)
                return
            if kind == "raise":
                raise self._errors[value[0]](value[1])
            reply.set_result(value)
        except Exception as error:
            reply.set_exception(error)
        del self._pending[number]


class Proxy:
    """Has the methods of the object that the other end serves."""

    def __init__(self, calls: Calls) -> None:
        self._calls = calls

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return partial(self._calls.call, name)
