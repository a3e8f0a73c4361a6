"""The mends that are made in an answer."""
