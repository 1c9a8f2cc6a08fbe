"""Who can reach a store: `taskmem serve`, a read-only folder, and a key that stands for a database."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import chromadb
import httpx
import pytest
from loopback import Loopback
from servers import FolderServer
from stores import memory_at, step

from taskmem import ChromaDB, StoreError, TaskMem, Verdict
from taskmem._backends.chroma.embedded import serve
from taskmem._backends.chroma.embedded.folder import FolderLock

AS_NOBODY = """
import http.client, encodings.idna, os, sys
os.setuid(65534)
link = http.client.HTTPConnection("127.0.0.1", int(sys.argv[1]))
link.request("GET", "/api/v2/heartbeat", headers={"x-chroma-token": sys.argv[2]})
print(link.getresponse().status)
"""
DIES_READING = """
import asyncio, os, sys, taskmem
async def main():
    memory = taskmem.TaskMem(sys.argv[1], read_only=True)
    await memory.count("note")
    os._exit(0)
asyncio.run(main())
"""


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TASKMEM_STORE_TOKEN", "open-sesame")
        server = FolderServer(tmp_path_factory.mktemp("served")).start()
    yield server
    assert server.stop() == 0


@pytest.mark.skipif(sys.platform != "linux" or os.getuid(), reason="needs root, to become another user")
@pytest.mark.parametrize(("token", "status"), [("", "403"), ("wrong", "403"), ("open-sesame", "200")])
def test_another_user_needs_the_token(served, token, status):
    command = [sys.executable, "-c", AS_NOBODY, str(served.port), token]
    assert subprocess.run(command, capture_output=True, text=True).stdout.strip() == status


@pytest.mark.skipif(not serve._CONNECTIONS, reason="needs Linux")
def test_its_own_user_needs_none_but_a_web_page_is_refused(served):
    def status(**headers):
        return httpx.get(f"{served.url}/api/v2/heartbeat", headers=headers, trust_env=False).status_code

    assert (status(), status(host="localhost:8000")) == (200, 200)
    for headers in {"host": "page.example"}, {"origin": "null"}, {"Sec-Fetch-Site": "cross-site"}:
        assert status(**headers) == 403


async def test_chromas_own_client_reads_verdicts_from_a_served_folder(served):
    async with memory_at(served.url, token="open-sesame") as memory:
        await memory.add_messages(step("a"), verdict=Verdict(False, comment="Too late."))
        await memory.add_messages(step("b"), verdict=True)
    client = chromadb.HttpClient("127.0.0.1", served.port, headers={"x-chroma-token": "open-sesame"})
    found = client.get_collection("taskmem").get(where={"correctness": False})
    assert [each["comment"] for each in found["metadatas"]] == ["Too late."]


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


async def test_a_reader_holds_no_lock_and_sees_every_change(tmp_path, temporary):
    async with memory_at(folder := tmp_path / "db") as writer:
        await writer.remember("One.")
    async with TaskMem(folder, read_only=True) as reader:
        assert await reader.count("note") == 1
        lock = FolderLock(folder)
        lock.acquire(0)
        assert await reader.count("note") == 1
        lock.release()
        async with memory_at(folder) as writer:
            for count in (2, 3):
                await writer.remember(f"The note number {count}.")
                assert await reader.count("note") == count
    assert not [*temporary.iterdir()]


async def test_the_next_reader_deletes_a_dead_readers_copy_and_no_live_one(tmp_path, temporary):
    async with memory_at(folder := tmp_path / "db") as writer:
        await writer.remember("One.")
    async with TaskMem(folder, read_only=True) as live:
        assert await live.count("note") == 1
        kept = {*temporary.iterdir()}
        environment = {**os.environ, "TMPDIR": str(temporary)}
        subprocess.run([sys.executable, "-c", DIES_READING, folder], env=environment, check=True)
        (left,) = {*temporary.glob("taskmem-*")} - kept
        async with TaskMem(folder, read_only=True) as reader:
            async with memory_at(folder) as writer:
                await writer.remember("Two.")
            assert all(each.exists() for each in kept)
            assert await reader.count("note") == 2
        assert not left.exists()


async def test_a_folder_that_cannot_be_written_is_read_and_left_as_it_is(tmp_path, temporary, monkeypatch):
    def contents():
        return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}

    def opening(path, flags, *rest, real=os.open, **options):
        """Root may write anywhere, so the permissions are enforced here."""
        if Path(os.fsdecode(path)).is_relative_to(folder) and flags & (os.O_RDWR | os.O_WRONLY):
            raise PermissionError(30, "Read-only file system")
        return real(path, flags, *rest, **options)

    async with memory_at(folder := tmp_path / "db") as writer:
        await writer.remember("Refunds need a manager.")
    before = contents()
    for file in before:
        file.chmod(0o444)
    monkeypatch.setattr(os, "open", opening)
    async with TaskMem(folder, read_only=True) as reader:
        assert "manager" in (await reader.recall("Refunds need a manager?")).text
    assert contents() == before


async def test_a_key_alone_finds_its_tenant_and_database():
    with Loopback() as server:
        url = server.url.removesuffix("/v1")
        for databases, told in (
            (["shop"], "no database 'shop' in tenant 't1'"),
            (["a", "b"], "databases .*a, b"),
        ):
            server.routes["/api/v2/auth/identity"] = {"tenant": "t1", "databases": databases}
            with pytest.raises(StoreError, match=told):
                await TaskMem(vectorstore=ChromaDB(url=url, token="ck-key")).count()


def test_the_clouds_key_goes_to_the_cloud_alone(monkeypatch):
    monkeypatch.setenv("CHROMA_API_KEY", "ck-key")
    for url, token in ("https://api.trychroma.com", "ck-key"), ("https://nottrychroma.com", None):
        assert ChromaDB(url=url)._store._address.headers.get("x-chroma-token") == token
