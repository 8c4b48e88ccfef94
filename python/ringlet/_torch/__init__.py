"""The torch adapter. A call goes ProcessGroup -> Operations -> Router -> `_core`."""
