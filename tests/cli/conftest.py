import pytest


@pytest.fixture
def coordinator(server, monkeypatch):
    """The shared coordinator, where the admin commands find it."""
    for name, value in server.env.items():
        monkeypatch.setenv(name, value)
    return server
