"""The user's own Codex: its program, its configuration and `.env`, and its catalog of models."""
