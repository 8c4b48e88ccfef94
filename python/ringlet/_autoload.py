"""What torch runs at the end of `import torch`. It must cost next to nothing."""


def on_torch_import() -> None:
    """Leave torch as it is."""
