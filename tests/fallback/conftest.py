import pytest

import fastfm


@pytest.fixture(autouse=True)
def torch_backend():
    with fastfm.backend("torch"):
        yield
