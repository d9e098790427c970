import pytest
import torch

from tests.pytorch.everything import Everything


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    # Tests compare ways of running one model, and cuDNN would choose its precision anew in each.
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.fixture
def native():
    """The best device here, with its default backend."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture
def model(seeded):
    return Everything()
