"""A Chroma server, through its HTTP API. Chroma's own clients have no timeout, and fail on a restart."""

import math
import random
import ssl
import time
import weakref
from collections.abc import Sequence
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import quote, urlsplit

import httpx

from taskmem._backends.chroma.engine import (
    QUOTA_RECORDS,
    Collection,
    Filter,
    Metadata,
    QuotaError,
    Verb,
    blames_index,
)
from taskmem._backends.chroma.server.address import Address
from taskmem._core.errors import StoreError
from taskmem._core.model.protocols import Vector
from taskmem._core.runtime.batching import batches
from taskmem._core.runtime.threads import pause
from taskmem._core.text.strings import printable

_RESTART_SECONDS = 15
_BUSY = (429, 502, 503, 504)
_AT_ONCE = httpx.Limits(max_connections=10)  # Distributed Chroma's quota of concurrent requests.


class RemoteEngine:
    write_batch = page = QUOTA_RECORDS
    is_remote = True

    def __init__(self, address: Address, timeout: float) -> None:
        self.location, self._address, self._timeout = address.url, address, timeout
        self._skew = (-math.inf, math.inf)
        """The least and the most that the server's clock can be ahead of ours."""
        self._was_up = self._database_exists = False
        try:
            verify = (
                ssl.create_default_context(cafile=address.verify)
                if isinstance(address.verify, str)
                else address.verify
            )
        except OSError as error:
            raise StoreError(
                f"The certificates in {address.verify} cannot be read: {error.strerror}."
            ) from error
        loopback = urlsplit(address.url).hostname in ("localhost", "127.0.0.1", "::1")
        self._http = httpx.Client(
            headers=dict(address.headers),
            timeout=timeout,
            verify=verify,
            limits=_AT_ONCE,
            # With a transport of its own, httpx ignores HTTP_PROXY, which could not reach this machine.
            transport=httpx.HTTPTransport(verify=verify, limits=_AT_ONCE) if loopback else None,
        )
        weakref.finalize(self, self._http.close)
        self._base = f"{address.url}/api/v2"
        self._tenant, self._database = self._place()
        self._base += f"/tenants/{quote(self._tenant, safe='')}/databases/{quote(self._database, safe='')}"

    def now(self) -> float:
        """The server's time, which all its clients share. Ours serves as long as it may be the same."""
        return time.time_ns() / 1e9 + min(max(0.0, self._skew[0]), self._skew[1])

    def find(self, name: str) -> Collection | None:
        found = self._request("GET", f"/collections/{name}", unless=404)
        if not found and not self._database_exists and not self._request("GET", "", unless=404):
            raise StoreError(
                f"{self.location} has no database '{self._database}' in tenant "
                f"'{self._tenant}', or is no Chroma 1.x server. "
                "Check the URL, name another with ?database=NAME, or create it there first."
            )
        self._database_exists = True
        return self._collection(found)

    def create(self, name: str, metadata: Metadata, hnsw: Metadata | None) -> Collection | None:
        body = {"name": name, "metadata": metadata, "configuration": {"hnsw": hnsw} if hnsw else None}
        return self._collection(self._request("POST", "/collections", body, unless=409))

    def relabel(self, collection: str, metadata: Metadata) -> None:
        self._request("PUT", f"/collections/{collection}", {"new_metadata": metadata})

    def drop(self, name: str) -> None:
        self._request("DELETE", f"/collections/{name}", unless=404)

    def get(self, collection: str, ids: Sequence[str]) -> dict[str, Metadata]:
        found = self._get(collection, ids=ids, limit=len(ids), include=["metadatas"])
        return {id: metadata or {} for id, metadata in zip(found["ids"], found["metadatas"], strict=True)}

    def select(
        self, collection: str, where: Filter, limit: int, offset: int, whole: bool
    ) -> dict[str, Metadata]:
        found = self._get(collection, where=where, limit=limit, offset=offset, include=["metadatas"] * whole)
        return dict(zip(found["ids"], found["metadatas"] if whole else [{}] * len(found["ids"]), strict=True))

    def distances(self, collection: str, vectors: Sequence[Vector], limit: int) -> list[dict[str, float]]:
        nearest = []
        for some in batches(vectors, max(QUOTA_RECORDS // limit, 1)):
            found = self._query(collection, some, limit, include=["distances"])
            nearest += [
                dict(zip(*p, strict=True)) for p in zip(found["ids"], found["distances"], strict=True)
            ]
        return nearest

    def query(self, collection: str, vector: Vector, limit: int, where: Filter) -> list[str]:
        return list(self._query(collection, [vector], limit, where=where, include=[])["ids"][0])

    def write(
        self,
        verb: Verb,
        collection: str,
        ids: Sequence[str],
        vectors: Sequence[Vector] | None,
        metadatas: Sequence[Metadata] | None,
    ) -> None:
        body = {"ids": ids, "embeddings": vectors and [v.tolist() for v in vectors], "metadatas": metadatas}
        self._post(collection, verb, body)

    def delete(self, collection: str, ids: Sequence[str]) -> None:
        self._post(collection, "delete", {"ids": ids})

    def close(self) -> None:
        self._http.close()

    def _place(self) -> tuple[str, str]:
        """The tenant and the database. A token, such as a key of Chroma Cloud, may stand for both."""
        tenant, database = self._address.tenant, self._address.database
        if "x-chroma-token" in self._address.headers and not (tenant and database):
            found = self._request("GET", "/auth/identity", unless=404)
            identity = found if isinstance(found, dict) else {}
            tenant, allowed = tenant or identity.get("tenant"), set(identity.get("databases") or ()) - {"*"}
            if not database and len(allowed) > 1:
                raise StoreError(
                    f"This token opens several databases at {self.location}: {', '.join(sorted(allowed))}. "
                    "Name one with ChromaDB(database=...), or ?database=NAME in the URL."
                )
            database = database or min(allowed, default=None)
        return tenant or "default_tenant", database or "default_database"

    def _get(self, collection: str, **body: Any) -> Any:
        return self._lists(self._post(collection, "get", body), body["include"])

    def _query(self, collection: str, vectors: Sequence[Vector], limit: int, **body: Any) -> Any:
        body |= {"query_embeddings": [v.tolist() for v in vectors], "n_results": min(limit, QUOTA_RECORDS)}
        found = self._lists(self._post(collection, "query", body), body["include"])
        if len(found["ids"]) != len(vectors):
            raise self._no_chroma()
        return found

    def _post(self, collection: str, verb: str, body: Any) -> Any:
        return self._request("POST", f"/collections/{collection}/{verb}", body)

    def _lists(self, found: Any, included: Sequence[str]) -> Any:
        """The answer, if it has the lists that were asked for, all of one length."""
        lists = [found.get(name) if isinstance(found, dict) else None for name in ("ids", *included)]
        if not all(isinstance(each, list) and len(each) == len(lists[0] or ()) for each in lists):
            raise self._no_chroma()
        return found

    def _request(self, method: str, path: str, body: Any = None, *, unless: int | None = None) -> Any:
        """The answer, or None for the status `unless`. A server that was just up gets time to restart."""
        patience = min(self._timeout, _RESTART_SECONDS if self._was_up else 0.5)
        started, wait = time.monotonic(), 0.02
        while True:
            try:
                sent = time.time_ns() / 1e9
                response = self._http.request(method, self._base + path, json=body)
                self._note_date(response, sent)
                if response.status_code not in _BUSY:
                    self._was_up = True
                    return self._answer(response, unless)
                fault = f"answered {response.status_code}"
                if response.status_code == 429:  # It is up, and only asks for time.
                    patience = self._timeout
            except httpx.TimeoutException:
                fault, patience = f"did not answer within the timeout of {self._timeout:g} s", 0
            except (httpx.HTTPError, httpx.InvalidURL) as error:
                fault = f"cannot be reached ({self._scrubbed(str(error))})"
                if "CERTIFICATE_VERIFY_FAILED" in fault:
                    raise StoreError(
                        f"The certificate of {self.location} is not trusted. "
                        "Name the authority that signed it with ChromaDB(verify=FILE) or SSL_CERT_FILE."
                    ) from None
            if time.monotonic() + wait > started + patience:
                self._was_up = False
                raise StoreError(
                    f"The Chroma server at {self.location} {fault}. See that it is running: taskmem serve"
                )
            pause(wait * random.uniform(0.5, 1))
            wait = min(wait * 2, 1)

    def _note_date(self, response: httpx.Response, sent: float) -> None:
        """The header has whole seconds, and each answer narrows the skew. A reset clock starts it anew."""
        try:
            stated = parsedate_to_datetime(response.headers["date"]).timestamp()
        except (KeyError, ValueError):
            return
        least, most = stated - time.time_ns() / 1e9, stated + 1 - sent
        narrowed = max(least, self._skew[0]), min(most, self._skew[1])
        self._skew = narrowed if narrowed[0] <= narrowed[1] else (least, most)

    def _answer(self, response: httpx.Response, unless: int | None) -> Any:
        if response.status_code == unless:
            return None
        if response.status_code in (401, 403) and not response.text.startswith("taskmem serve"):
            raise StoreError(
                f"{self.location} refused access ({response.status_code}). Give a token with "
                "ChromaDB(token=...) or TASKMEM_STORE_TOKEN, and check the tenant and database."
            )
        if not response.is_success:
            cure = " Stop it and run `taskmem check` on its folder." if blames_index(response.text) else ""
            raise (QuotaError if "quota" in response.text.lower() else StoreError)(
                f"The Chroma server at {self.location} answered {response.status_code}: "
                f"{self._scrubbed(response.text)}.{cure}"
            )
        try:
            return response.json() if response.content else {}
        except ValueError:
            raise self._no_chroma() from None

    def _collection(self, found: Any) -> Collection | None:
        try:
            return None if found is None else Collection(found["id"], found["name"], found["metadata"] or {})
        except (KeyError, TypeError):
            raise self._no_chroma() from None

    def _no_chroma(self) -> StoreError:
        return StoreError(f"{self.location} does not answer like a Chroma server. Check the URL.")

    def _scrubbed(self, text: str) -> str:
        for secret in self._address.secrets:
            text = text.replace(secret, "[hidden]")
        return printable(" ".join(text.split())[:300])
