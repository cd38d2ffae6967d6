"""Messages between processes. Arrays go straight from their memory to the socket, and back."""

import os
import pickle
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from sparsecheck.spec.memory import mostly_zeros

_LARGE = 2**26  # bytes from which an array's zeros are left out, such as those of a sampled dO
_PIECE = 2**16


def send(connection: Connection, message: object) -> None:
    buffers: list[pickle.PickleBuffer] = []
    frame = pickle.dumps(message, protocol=5, buffer_callback=buffers.append)
    views = [buffer.raw() for buffer in buffers]
    plans = [(len(view), _parts_to_send(view)) for view in views]
    connection.send((frame, plans))
    for view, (_, parts) in zip(views, plans, strict=True):
        for rest in (view[part] for part in parts):
            while rest:
                rest = rest[os.write(connection.fileno(), rest) :]


def receive(connection: Connection) -> Any:
    frame, plans = connection.recv()
    views = []
    for size, parts in plans:
        allocate = np.empty if parts == [slice(0, size)] else mostly_zeros
        views.append(allocate((size,), np.uint8).data)
        for rest in (views[-1][part] for part in parts):
            while rest:
                if not (count := os.readv(connection.fileno(), [rest])):
                    raise EOFError
                rest = rest[count:]
    return pickle.loads(frame, buffers=views)


def _parts_to_send(view: memoryview) -> list[slice]:
    if len(view) < _LARGE:
        return [slice(0, len(view))]
    pieces = np.frombuffer(view, np.uint8, len(view) // _PIECE * _PIECE).reshape(-1, _PIECE)
    is_sent = np.append(pieces.max(axis=1) > 0, True)  # the last stands for what is left over
    edges = _PIECE * np.flatnonzero(np.diff(is_sent, prepend=False, append=False))
    return [slice(start, min(stop, len(view))) for start, stop in edges.reshape(-1, 2).tolist()]
