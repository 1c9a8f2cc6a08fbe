"""A Chroma server, through its HTTP API. Chroma's own clients have no timeout, and fail on a restart."""

import json
import math
import random
import ssl
import time
import weakref
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import quote, urlsplit

import httpx
import numpy as np

from taskmem._backends.chroma.engine import READS, Collection, Engine, Metadata, QuotaError, blames_index
from taskmem._backends.chroma.server.address import Address
from taskmem._core.errors import StoreError
from taskmem._core.runtime.threads import pause
from taskmem._core.text.strings import printable

_RESTART_SECONDS = 15
_BUSY = (429, 502, 503, 504)
_AT_ONCE = httpx.Limits(max_connections=10)  # Distributed Chroma's quota of concurrent requests.


class RemoteEngine(Engine):
    """A client of one database on a Chroma server. Its connections close when it is freed."""

    def __init__(self, address: Address, timeout: float) -> None:
        self.location, self._address, self._timeout = address.url, address, timeout
        self._skew = (-math.inf, math.inf)
        """The least and the most that the server's clock can be ahead of ours."""
        self._was_up = self._database_exists = False
        trust = address.verify
        try:
            verify = ssl.create_default_context(cafile=trust) if isinstance(trust, str) else trust
        except OSError as error:
            raise StoreError(f"The certificates in {trust} cannot be read: {error.strerror}.") from error
        is_local = urlsplit(address.url).hostname in ("localhost", "127.0.0.1", "::1")
        self._http = httpx.Client(
            headers={"content-type": "application/json", **address.headers},
            timeout=timeout,
            verify=verify,
            limits=_AT_ONCE,
            # With a transport of its own, httpx ignores HTTP_PROXY, which could not reach this machine.
            transport=httpx.HTTPTransport(verify=verify, limits=_AT_ONCE) if is_local else None,
        )
        weakref.finalize(self, self._http.close)
        self._base = f"{address.url}/api/v2"
        self._tenant, self._database = self._place()
        self._base += f"/tenants/{quote(self._tenant, safe='')}/databases/{quote(self._database, safe='')}"

    def now(self) -> float:
        """Estimate the server's time: the local clock, corrected to agree with the server's Date headers."""
        return time.time_ns() / 1e9 + min(max(0.0, self._skew[0]), self._skew[1])

    def find(self, name: str) -> Collection | None:
        found = self._request("GET", f"/collections/{name}", unless=404)
        if not found and not self._database_exists and not self._request("GET", "", unless=404):
            raise StoreError(
                f"{self.location} has no database '{self._database}' in tenant '{self._tenant}', or is no "
                "Chroma 1.x server. Check the URL, name another with ?database=NAME, or create it first."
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

    def request(self, collection: str, verb: str, **body: Any) -> Any:
        found = self._request("POST", f"/collections/{collection}/{verb}", body)
        if verb in READS:  # The answer must have the lists that were asked for, all of one length.
            lists = [
                found.get(name) if isinstance(found, dict) else None for name in ("ids", *body["include"])
            ]
            length = len(body.get("query_embeddings") or lists[0] or ())
            if not all(isinstance(each, list) and len(each) == length for each in lists):
                raise self._no_chroma()
        return found

    def _place(self) -> tuple[str, str]:
        """Return the Chroma tenant and database: as configured, else the token's, else the defaults."""
        tenant, database = self._address.options.get("tenant"), self._address.options.get("database")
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

    def _request(self, method: str, path: str, body: Any = None, *, unless: int | None = None) -> Any:
        """Send an HTTP request to Chroma and return its JSON, or None if the HTTP status equals `unless`.

        The request is retried while the server is busy or restarting.
        """
        content = None if body is None else json.dumps(body, default=np.ndarray.tolist, separators=(",", ":"))
        patience = min(self._timeout, _RESTART_SECONDS if self._was_up else 0.5)
        started, wait = time.monotonic(), 0.02
        while True:
            try:
                sent = time.time_ns() / 1e9
                response = self._http.request(method, self._base + path, content=content)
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
        """Refine the estimate of the server's clock offset from a response's Date header.

        `sent` is when the request left. An estimate that the header contradicts is discarded.
        """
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
        """Return a server's message as one short line, without our token or other header values."""
        for value in self._address.headers.values():
            text = text.replace(value.split()[-1], "[hidden]") if len(value) > 3 else text
        return printable(" ".join(text.split())[:300])
