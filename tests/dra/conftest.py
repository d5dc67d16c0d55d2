import pytest

from tests.dra.stand_ins import DraApiServer, DraNode


@pytest.fixture
def api(tmp_path):
    with DraApiServer(tmp_path) as server:
        yield server


@pytest.fixture
def node(rig, api):
    yield DraNode(rig, api)
    print(rig.log())
