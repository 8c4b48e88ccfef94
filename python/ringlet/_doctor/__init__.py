"""What `ringlet doctor` looks at and tries."""
