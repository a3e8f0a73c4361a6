"""Pointing the user's Codex at a relay, and keeping that relay running."""
