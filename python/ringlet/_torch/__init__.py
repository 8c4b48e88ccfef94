"""The torch adapter. A call goes from `group`, through a row of `operations`, to `_core`."""

# First, since `import torch` may import modules of this package, and must not find one half loaded.
import torch  # noqa: F401
