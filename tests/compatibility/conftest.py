import pytest

from compatibility.user import Project


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.fixture(scope="module")
def shared_project(tmp_path_factory):
    """For a run that several tests read."""
    return Project(tmp_path_factory.mktemp("project"))
