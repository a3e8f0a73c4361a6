"""What an error means, what may cure it, and what that may cost. Only `lessons` does I/O."""
