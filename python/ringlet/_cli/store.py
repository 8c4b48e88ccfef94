"""`ringlet store`: a server in a process of its own, without torch."""

import argparse
import contextlib
import logging
import resource
import signal
import sys
import time

from ringlet._core import StoreServer

_STOP_SIGNALS = {signal.SIGTERM, signal.SIGINT}
_CHECK_SECONDS = 0.1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options."""
    parser.add_argument(
        "--host",
        default="localhost",
        help="the address to listen on; 0.0.0.0 or :: for all (default: %(default)s)",
    )
    parser.add_argument(
        "--port", type=int, default=29400, help="0 picks a free one (default: %(default)s)"
    )
    parser.add_argument(
        "--max-bytes",
        metavar="SIZE",
        help="the most to hold, such as 512M (default: RINGLET_STORE_MAX_BYTES, or 4G)",
    )
    parser.epilog = (
        "With RINGLET_STORE_TOKEN set, only clients that hold the token get in. "
        "TORCH_TCPSTORE_TLS_CERT, _KEY and _CA turn TLS on."
    )


def run(arguments: argparse.Namespace) -> int:
    """Serve until SIGTERM or SIGINT."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    # Each client takes a descriptor, and the usual soft limit is 1,024.
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    stops: list[int] = []
    for number in _STOP_SIGNALS:
        signal.signal(number, lambda number, _: stops.append(number))
    try:
        server = StoreServer(arguments.host, arguments.port, max_bytes=arguments.max_bytes)
    except (OSError, ValueError) as error:
        print(f"ringlet store: {getattr(error, 'strerror', error)}", file=sys.stderr)
        return 1
    host = f"[{server.host.strip('[]')}]" if ":" in server.host else server.host
    access = "a token is required" if server.requires_token else "no token is required"
    tls = "TLS is on; " if server.tls else ""
    print(f"ringlet store: {tls}{access}; listening on {host}:{server.port}", flush=True)
    while server.running and not stops:
        time.sleep(_CHECK_SECONDS)
    server.close()
    return 0 if stops else 1
