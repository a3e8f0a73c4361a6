"""What only Chat Completions and Messages ask of a history."""
