import made_up_targets
import pytest


@pytest.fixture(scope="session")
def language_model(tmp_path_factory):
    pytest.importorskip("peft")
    return made_up_targets.save_language_model(tmp_path_factory.mktemp("language-model"))


@pytest.fixture(scope="session")
def instructions(tmp_path_factory):
    return made_up_targets.save_instructions(tmp_path_factory.mktemp("instructions"))


@pytest.fixture(scope="session")
def pictures(tmp_path_factory):
    """Only the first two sites have the third class."""
    return made_up_targets.save_pictures(tmp_path_factory.mktemp("pictures"), classes=(3, 3, 2))
