import pytest

from tests.training.support import make_folder


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """Shared, so never changed."""
    root = tmp_path_factory.mktemp("data")
    make_folder(root / "train", images=16)
    make_folder(root / "val", images=7, seed=1)
    return root
