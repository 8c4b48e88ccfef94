"""Small objects among the job's ranks."""

import pickle
from typing import Any

import numpy as np

from ringlet import _core


def all_gather_objects(comm: _core.Communicator, own: object) -> list[Any]:
    group, part = _core.ArrayApi(comm), np.frombuffer(pickle.dumps(own), np.uint8)
    sizes = np.zeros(comm.size, np.int64)
    group.all_gather(sizes, np.array([part.size], np.int64))
    parts = [np.empty(size, np.uint8) for size in sizes]
    group.all_gather(parts, part)
    return [pickle.loads(each.data) for each in parts]
