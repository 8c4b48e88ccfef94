"""`ringlet.run_elastic`: a job whose members change. `run.py` is the way in."""
