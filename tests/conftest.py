import signal

# A shell starts a background job with Ctrl-C ignored, and many tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption(
        "--every-route",
        action="store_true",
        help="run the conformance suite on every pair of a placement and a route",
    )
