"""From a refusal to the remedies that may cure it. Pure functions of what was sent and what came back."""
