import pytest

from tests.fuzz.inputs import EXAMPLES


@pytest.fixture
def file_with(tmp_path):
    def write(content, name="input"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content)
        return tmp_path / name

    return write


def pytest_itemcollected(item):
    if EXAMPLES:
        item.add_marker(pytest.mark.timeout(0))
