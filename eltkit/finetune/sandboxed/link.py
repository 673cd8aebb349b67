"""Calls from one process to another, over two pipes. Plain data is copied, and any other object is only referred to."""

from __future__ import annotations

import builtins
import json
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from eltkit.finetune.sandboxed.values import decode, encode

MOST_MESSAGE_BYTES = 16 * 2**20
# These cross as their base class. StopIteration would end a test's `all(map(...))` early, as a success, and the others
# cannot be built from a message.
HELD_BACK = StopIteration, UnicodeDecodeError, UnicodeEncodeError, UnicodeTranslateError
ERRORS = {
    name: kind
    for name, kind in vars(builtins).items()
    if isinstance(kind, type) and issubclass(kind, Exception) and kind not in HELD_BACK
}
# Such as `startswith` and `issubset`, by which an object could approve of itself.
PREDICATES = {name for name in (*dir(str), *dir(set), *dir(float)) if name.startswith("is") or name.endswith("with")}


def call(function: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, Any]:
    """The result, and the arguments of a function that works in place, as its lack of a result shows."""
    result = function(*arguments, **keywords)
    return result, arguments if result is None else ()


def refill(target: Any, content: Any) -> None:
    if isinstance(target, list):
        target[:] = content
    elif isinstance(target, dict | set):
        target.clear()
        target.update(content)


class Remote:
    """An object in the other process. It equals only itself, and has no order and no arithmetic."""

    def __init__(self, link: Link, number: int) -> None:
        vars(self).update(_link=link, _number=number)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        result, changed = self._link.ask("call", self, arguments, keywords)
        if result is None:
            for argument, content in zip(arguments, changed, strict=True):
                refill(argument, content)
        return result

    def __getattr__(self, name: str) -> Any:
        if name in PREDICATES or name.startswith("__"):
            raise AttributeError(name)
        return self._link.ask("getattr", self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._link.ask("setattr", self, name, value)

    def __getitem__(self, key: Any) -> Any:
        return self._link.ask("getitem", self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        self._link.ask("setitem", self, key, value)

    def __bool__(self) -> bool:
        return self._link.ask("bool", self)

    def __len__(self) -> int:
        return self._link.ask("len", self)

    def __str__(self) -> str:
        return self._link.ask("str", self)

    def __repr__(self) -> str:
        return self._link.ask("repr", self)

    def __iter__(self) -> Iterator[Any]:
        return self._link.ask("iter", self)

    def __next__(self) -> Any:
        for item in self._link.ask("take_one", self):
            return item
        raise StopIteration


class Link:
    """One end. `operations` are all that the other end may ask of it."""

    def __init__(self, incoming: int, outgoing: int, operations: Mapping[str, Callable[..., Any]]) -> None:
        self.incoming = os.fdopen(incoming, "rb")
        self.outgoing = os.fdopen(outgoing, "wb")
        self.operations = operations
        self.lent: dict[int, Any] = {}
        self.borrowed: dict[int, Remote] = {}

    def lend(self, value: Any) -> int:
        self.lent[id(value)] = value
        return id(value)

    def refer(self, value: Any) -> list[Any]:
        return ["yours", value._number] if isinstance(value, Remote) else ["mine", self.lend(value)]

    def look_up(self, tag: str, number: int) -> Any:
        return self.lent[number] if tag == "yours" else self.borrowed.setdefault(number, Remote(self, number))

    def send(self, subject: str, content: Any) -> None:
        line = json.dumps([subject, encode(content, self.refer)]).encode() + b"\n"
        try:
            self.outgoing.write(line)
            self.outgoing.flush()
        except OSError:
            os._exit(1)  # not an exception, which a test might catch

    def receive(self) -> tuple[str, Any]:
        try:
            subject, coded = json.loads(self.incoming.readline(MOST_MESSAGE_BYTES))
            return str(subject), decode(coded, self.look_up)
        except BaseException:
            os._exit(1)

    def serve(self, operation: str, arguments: Any) -> None:
        try:
            self.send("result", self.operations[operation](*arguments))
        except Exception as error:
            name = next(kind.__name__ for kind in type(error).__mro__ if kind in ERRORS.values())
            self.send("error", (name, str(error)))

    def listen(self) -> Any:
        """Serve the other end until it answers."""
        while True:
            subject, content = self.receive()
            if subject == "result":
                return content
            if subject == "error":
                name, message = content
                raise ERRORS[name](message)
            self.serve(subject, content)

    def ask(self, operation: str, *arguments: Any) -> Any:
        self.send(operation, arguments)
        return self.listen()
