import pytest


@pytest.fixture
def ax():
    """Axes outside pyplot, which leave nothing to close."""
    return pytest.importorskip("matplotlib.figure").Figure().subplots()


@pytest.fixture
def pyplot():
    pyplot = pytest.importorskip("matplotlib.pyplot")
    pyplot.switch_backend("agg")
    yield pyplot
    pyplot.close("all")
