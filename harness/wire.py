"""Messages between processes. Arrays go straight from their memory to the socket, and back."""

import os
import pickle
from multiprocessing.connection import Connection
from typing import Any

import numpy as np


def send(connection: Connection, message: object) -> None:
    buffers: list[pickle.PickleBuffer] = []
    frame = pickle.dumps(message, protocol=5, buffer_callback=buffers.append)
    views = [buffer.raw() for buffer in buffers]
    connection.send((frame, [len(view) for view in views]))
    for rest in views:
        while rest:
            rest = rest[os.write(connection.fileno(), rest) :]


def receive(connection: Connection) -> Any:
    frame, sizes = connection.recv()
    buffers = [np.empty(size, np.uint8).data for size in sizes]
    for rest in buffers:
        while rest:
            if not (count := os.readv(connection.fileno(), [rest])):
                raise EOFError
            rest = rest[count:]
    return pickle.loads(frame, buffers=buffers)
