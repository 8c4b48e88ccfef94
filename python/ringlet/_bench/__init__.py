"""What `ringlet bench` and the project's own benchmarks share."""
