import logging
import os

import pytest
from hypothesis import HealthCheck, settings

from minispec.cli.command import KEY_VARIABLES
from minispec.engine.model.files import ModelFiles
from minispec.engine.text.tokenizer import Tokenizer
from tests.support import models

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


for variable in KEY_VARIABLES:  # the servers that the tests start would require it
    os.environ.pop(variable, None)


@pytest.fixture(scope="session", autouse=True)
def config_folder(tmp_path_factory):
    """A draft link on loopback makes a secret there, which must not be in the real home folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("config")))
        yield


@pytest.fixture(scope="session")
def target(tmp_path_factory):
    return models.save_model(tmp_path_factory.mktemp("target"))


@pytest.fixture(scope="session")
def drafter(tmp_path_factory):
    return models.save_model(tmp_path_factory.mktemp("drafter"), noise=0.08)


@pytest.fixture(scope="session")
def tokenizer(target):
    return Tokenizer(ModelFiles(target))


@pytest.fixture(scope="session")
def real():
    """The folder of a real model, downloaded on first use."""
    files = ModelFiles(models.REAL)
    for name in ("model.safetensors", "generation_config.json"):
        files.require(name)
    Tokenizer(files)
    return str(files.folder)


@pytest.fixture(autouse=True)
def usual_log_level():
    """A command that runs in this process sets the level, which later tests must not inherit."""
    logger = logging.getLogger("minispec")
    level = logger.level
    yield
    logger.setLevel(level)
