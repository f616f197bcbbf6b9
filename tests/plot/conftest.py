import pytest


@pytest.fixture
def ax():
    """Axes outside pyplot, which leave nothing to close."""
    return pytest.importorskip("matplotlib.figure").Figure().subplots()
