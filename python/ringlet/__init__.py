"""A torch.distributed backend that is fast, never silently wrong, and never hangs."""
