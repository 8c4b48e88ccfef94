import signal

# A shell starts a background job with Ctrl-C ignored, and many tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)
