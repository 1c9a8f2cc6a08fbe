"""A real Chroma server: restarts, credentials, TLS and timeouts."""

import asyncio
import contextlib
import datetime
import socket
import ssl
import uuid
from types import SimpleNamespace

import httpx
import pytest
from network import Network
from servers import FolderServer
from stores import checked, memory_at, rows, step, store_at, taskmem, unrecalled

from taskmem import ChromaDB, StoreError, TaskMem
from taskmem._backends.chroma.server import engine


@contextlib.contextmanager
def gateway(upstream, *, answer=lambda request: None, tls=None):
    """A link's URL and its requests. `answer` may give a status and body in the server's place."""
    with contextlib.closing(Network(upstream)) as network:
        link = network.link(tls)
        link.answer = answer
        yield link.url, link.requests


def add_one(**arguments):
    with contextlib.closing(store_at(uuid.uuid4().hex, **arguments)) as store, store.lock(write=True):
        store.put(rows([1]))


@pytest.mark.parametrize("kill", [False, True])
async def test_a_restart_in_mid_run_loses_nothing_and_fails_no_add(tmp_path, kill):
    names = [f"step {n}" for n in range(40)]
    with FolderServer(tmp_path) as server:
        async with memory_at(server.url, timeout=120) as memory:

            async def agent(own):
                for name in own:
                    await memory.add_messages(step(name))

            adding = asyncio.gather(*(agent(names[first::4]) for first in range(4)))
            while await memory.count() < 4:
                await asyncio.sleep(0.01)
            await asyncio.to_thread(server.stop, kill=kill)
            assert not adding.done()
            await asyncio.to_thread(server.start)
            await adding
            assert await unrecalled(memory, names) == []
        assert server.stop() == 0
    report = checked(tmp_path)
    assert (report["steps"], report["rebuilt"], report["faults"]) == (40, [], [])


async def test_serve_repairs_and_holds_its_folder(tmp_path):
    async with memory_at(tmp_path) as memory:
        await memory.add_messages([message for n in range(130) for message in step(f"n{n}")])
    for file in tmp_path.glob("*/index_metadata.pickle"):
        file.write_bytes(b"")
    with FolderServer(tmp_path) as server:
        async with TaskMem(server.url) as memory:
            assert await unrecalled(memory, ["n0"]) == []
        with pytest.raises(StoreError, match=f"process {server.process.pid} .*--store {server.url}"):
            await TaskMem(tmp_path).count()
        second = taskmem("serve", "--store", tmp_path / "other", "--port", server.port)
        assert second.returncode == 1 and "--port" in second.stderr
        assert checked(server.url)["steps"] == 130
    async with TaskMem(tmp_path) as memory:
        assert await memory.count() == 130


def test_tokens_and_headers_are_sent_and_never_shown(chroma_server, monkeypatch):
    def guard(request):
        given = request.headers["x-chroma-token"]
        if given == "echoed-secret":
            return 500, f"bad token {given}".encode()
        return None if given == "right+secret" else (401, b"no")

    with gateway(chroma_server.url, answer=guard) as (url, seen):
        add_one(url=url, token="right+secret", headers={"X-Team": "blue"})
        assert {(r.headers["authorization"], r.headers["x-team"]) for r in seen} == {
            ("Bearer right+secret", "blue")
        }
        add_one(url=f"{url}/?token=right+secret")
        for token, complaint in ("wrong-secret", "refused access"), ("echoed-secret", "bad token"):
            with pytest.raises(StoreError, match=complaint) as refusal:
                add_one(url=f"{url.replace('//', '//me:secret@')}?token={token}")
            assert "secret" not in str(refusal.value) + repr(ChromaDB(url=f"{url}?token={token}"))
        monkeypatch.setenv("TASKMEM_STORE_TOKEN", "right+secret")
        add_one(url=url)
        assert not any("secret" in request.path for request in seen)


async def test_tenants_and_databases_keep_stores_apart(chroma_server):
    url, name = chroma_server.url, uuid.uuid4().hex
    with pytest.raises(StoreError, match="no database 'sales' in tenant 'acme'"):
        add_one(url=url, tenant="acme", database="sales")
    with httpx.Client(base_url=f"{url}/api/v2", trust_env=False) as admin:
        admin.post("/tenants", json={"name": "acme"}).raise_for_status()
        admin.post("/tenants/acme/databases", json={"name": "sales"}).raise_for_status()
    async with memory_at(url, collection_name=name, tenant="acme", database="sales") as memory:
        await memory.add_messages(step("sale"))
    for query, count in ("&tenant=acme&database=sales", 1), ("", 0):
        async with TaskMem(f"{url}?collection={name}{query}") as memory:
            assert await memory.count() == count


def test_tls_is_verified(chroma_server, tmp_path):
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name.from_rfc4514_string("CN=localhost"), datetime.timedelta(1)
    certificate = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    certificate = certificate.add_extension(x509.SubjectAlternativeName([x509.DNSName("localhost")]), False)
    pem, file = serialization.Encoding.PEM, tmp_path / "localhost.pem"
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    file.write_bytes(certificate.sign(key, hashes.SHA256()).public_bytes(pem) + private)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(file)
    with gateway(chroma_server.url, tls=tls) as (url, seen):
        with pytest.raises(StoreError, match="certificate"):
            add_one(url=url)
        assert not seen
        add_one(url=url, verify=file)
        assert seen


def test_a_silent_absent_or_foreign_server_is_a_clear_error():
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{ours.getsockname()[1]}"
        with pytest.raises(StoreError, match=f"{url} cannot be reached"):
            add_one(url=url)
        ours.listen()
        with pytest.raises(StoreError, match=r"timeout of 0\.2 s"):
            add_one(url=f"{url}?timeout=0.2")
    for reply in (200, b"<html>"), (200, b"[1]"), (404, b"nothing here"):
        with gateway("", answer=lambda _, r=reply: r) as (url, _), pytest.raises(StoreError, match="Chroma"):
            add_one(url=url)


def test_serve_refuses_web_pages(tmp_path):
    def status(**headers):
        url = f"{server.url}/api/v2/tenants/default_tenant/databases/default_database"
        return httpx.get(url, headers=headers, trust_env=False).status_code

    with FolderServer(tmp_path) as server:
        assert (status(), status(host="localhost:8000")) == (200, 200)
        for headers in {"host": "page.example"}, {"origin": "null"}, {"Sec-Fetch-Site": "cross-site"}:
            assert status(**headers) == 403


def test_a_server_that_is_busy_at_first_contact_is_waited_for(chroma_server, monkeypatch):
    clock, busy = [0.0], iter([(429, b"")] * 20)
    monkeypatch.setattr(engine, "time", SimpleNamespace(monotonic=lambda: clock[0], time_ns=lambda: 0))
    monkeypatch.setattr(engine, "pause", lambda seconds: clock.__setitem__(0, clock[0] + seconds))
    with gateway(chroma_server.url, answer=lambda _: next(busy, None)) as (url, _):
        add_one(url=url)
    assert clock[0] > 5


@pytest.mark.parametrize("reply", [b"{}", b"null", b'{"ids": ["a"], "metadatas": []}'])
async def test_one_bad_reply_fails_that_call_alone(chroma_server, reply):
    bad = []
    with gateway(chroma_server.url, answer=lambda r: bad and "/get" in r.path and bad.pop()) as (url, _):
        async with memory_at(url, collection_name=uuid.uuid4().hex) as memory:
            await memory.add_messages(step("first"))
            bad.append((200, reply))
            with pytest.raises(StoreError, match="does not answer like"):
                await memory.count()
            assert await memory.count() == 1


def test_a_busy_server_is_asked_again(chroma_server):
    busy = iter([None, None, (503, b""), (429, b"")])
    with gateway(chroma_server.url, answer=lambda _: next(busy, None)) as (url, seen):
        add_one(url=url)
    assert len({(request.path, str(request.body)) for request in seen[2:5]}) == 1
