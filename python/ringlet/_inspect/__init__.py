"""`ringlet status`: finding a job, asking it, and showing the answer. None of it needs torch."""
