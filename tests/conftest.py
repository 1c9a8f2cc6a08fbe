import os
from pathlib import Path

import pytest
from fixtures import make_memory, memory  # noqa: F401
from loopback import Loopback
from network import network  # noqa: F401
from stores import chroma_server, connect, place, pytest_generate_tests, spawn, store  # noqa: F401

from taskmem import SentenceTransformerEmbed


@pytest.fixture(scope="session", autouse=True)
def _own_settings():
    """Keep the developer's own key, server and store out of every test."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("OPENAI_", "TASKMEM_"))]:
            patch.delenv(name)
        yield


@pytest.fixture(scope="session")
def shared():
    """The folder of real episodes, formats and intents that may lie beside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("needs the data in ../shared/data")
    return folder


@pytest.fixture(scope="session")
def embedder():
    """The real default embedder."""
    return SentenceTransformerEmbed()


@pytest.fixture
def symlinks(tmp_path_factory):
    """Skips a test where symbolic links cannot be made, as on Windows without Developer Mode."""
    try:
        (tmp_path_factory.mktemp("links") / "link").symlink_to("target")
    except OSError:
        pytest.skip("needs symbolic links")


@pytest.fixture
def llm():
    """An OpenAI-compatible server on loopback; loopback.py says how to script it."""
    with Loopback() as server:
        yield server
