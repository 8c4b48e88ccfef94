"""A rank's side of a team: it sleeps on a socket until it is sent a job. It needs no ringlet."""

import json
import traceback
from multiprocessing.connection import Client


def serve(address, run):
    """Answer each job with `run(work, size, dtype)`, until the other end closes."""
    with Client(address) as connection:
        while True:
            try:
                job = json.loads(connection.recv_bytes())
            except (EOFError, ConnectionError):
                return
            try:
                answer = run(*job)
            except Exception:
                answer = traceback.format_exc()
            connection.send_bytes(json.dumps(answer).encode())
