import pytest


@pytest.fixture
def home(tmp_path):
    """Codex's, not yet made."""
    return tmp_path / "codex-home"
