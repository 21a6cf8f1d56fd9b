"""Instant queries to Prometheus's HTTP API."""

import gzip
import http.client
import io
import math
import ssl
import time
import urllib.parse
import urllib.request
import zlib
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import msgspec
import urllib3

from profiler_daemon.errors import ProfilerError, describe, encodable, printable

_AT_ONCE = 4  # Prometheus runs 20 queries at a time, and its rules need some of those.
_MOST_BYTES = 1 << 28  # Of an answer, both as it arrives and when it is decompressed.


class Sample(NamedTuple):
    labels: dict[str, str]
    value: float


class _Row(msgspec.Struct, gc=False):
    metric: dict[str, str]
    value: tuple[float, float]


class _Data(msgspec.Struct):
    result: list[_Row]


class _Answer(msgspec.Struct):
    status: str
    data: _Data | None = None
    error: str = ""
    warnings: list[str] = []


def quoted(text: str) -> str:
    """A PromQL string that holds exactly this text."""
    inner = "".join(
        char if " " <= char <= "~" and char not in '"\\' else f"\\U{ord(char):08x}" for char in encodable(text)
    )
    return f'"{inner}"'


def _pool_for(url: str, tls: ssl.SSLContext) -> urllib3.PoolManager:
    """urllib3 does not itself read `https_proxy` and `no_proxy`."""
    parts = urllib.parse.urlsplit(url)
    proxy = urllib.request.getproxies().get(parts.scheme)
    if not proxy or urllib.request.proxy_bypass(parts.netloc):
        return urllib3.PoolManager(maxsize=_AT_ONCE, ssl_context=tls)
    try:
        address = urllib3.util.parse_url(proxy if "://" in proxy else f"http://{proxy}")
        login = urllib.parse.unquote(address.auth) if address.auth else None
        headers = urllib3.make_headers(proxy_basic_auth=login)
        return urllib3.ProxyManager(address.url, proxy_headers=headers, maxsize=_AT_ONCE, ssl_context=tls)
    except ValueError:  # Its text may hold the proxy's password.
        raise ProfilerError(f"${parts.scheme}_proxy is not an HTTP address. Write it as http://proxy:3128") from None


def _root_cause(error: BaseException) -> BaseException:
    """urllib3 wraps the errors of the socket, of TLS and of http.client in its own."""
    while isinstance(error, urllib3.exceptions.HTTPError):
        inner = [each for each in (*error.args, error.__cause__) if isinstance(each, BaseException)]
        if not inner:
            break
        error = inner[0]
    return error


class Prometheus:
    """`warnings` gathers the server's own, such as that an answer is partial."""

    def __init__(self, url: str, timeout: float, authorization: str | None = None, ca_file: str | None = None) -> None:
        self.url, self._timeout = url.rstrip("/"), timeout
        self.warnings: set[str] = set()
        self._headers = {"Accept-Encoding": "gzip"} | ({"Authorization": authorization} if authorization else {})
        try:
            tls = ssl.create_default_context(cafile=ca_file)
        except OSError as error:
            raise ProfilerError(f"--ca-file {ca_file} is not a file of PEM certificates: {describe(error)}") from None
        self._pool = _pool_for(self.url, tls)

    def now(self) -> float:
        """By the server's clock, which stamped the samples."""
        if not (samples := self.query("vector(time())")):
            raise self._not_prometheus("it does not tell the time")
        return samples[0].value

    def query_all(self, expressions: Mapping[str, str], at: float) -> dict[str, list[Sample]]:
        pool = ThreadPoolExecutor(_AT_ONCE)
        try:
            return dict(
                zip(expressions, pool.map(lambda text: self.query(text, at), expressions.values()), strict=True)
            )
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def query(self, expression: str, at: float | None = None) -> list[Sample]:
        """Values that are not finite are left out."""
        fields = {"query": expression, "timeout": f"{self._timeout:.3f}"} | ({"time": f"{at:.3f}"} if at else {})
        response, body = self._get(f"{self.url}/api/v1/query?{urllib.parse.urlencode(fields)}")
        try:
            answer = msgspec.json.decode(body, type=_Answer, strict=False)
        except (msgspec.DecodeError, UnicodeDecodeError):
            raise self._refusal(response) from None
        if response.status in (401, 403) or not (answer.data or answer.error):
            raise self._refusal(response)
        if answer.status != "success" or answer.data is None:
            raise ProfilerError(
                f"{self.url} could not run a query: {printable(answer.error[:300])}. "
                "If it is too large or too slow, narrow it with --job or a shorter --window."
            )
        self.warnings.update(answer.warnings)
        return [Sample(row.metric, row.value[1]) for row in answer.data.result if math.isfinite(row.value[1])]

    def _get(self, url: str) -> tuple[urllib3.BaseHTTPResponse, bytes]:
        deadline = time.monotonic() + self._timeout
        try:
            with self._pool.request(
                "GET",
                url,
                headers=self._headers,
                timeout=urllib3.Timeout(total=self._timeout),
                retries=False,
                redirect=False,  # It would take the credentials to another server.
                preload_content=False,
                decode_content=False,  # urllib3 would read on, past the deadline, while gzip yields nothing.
            ) as response:
                body = self._read(response.read1, deadline)
            if response.headers.get("Content-Encoding") == "gzip":
                body = self._read(gzip.GzipFile(fileobj=io.BytesIO(body)).read, deadline)
            return response, body
        except (urllib3.exceptions.HTTPError, OSError, EOFError, UnicodeError, zlib.error) as error:
            raise self._unreachable(_root_cause(error)) from None

    def _read(self, read: Callable[[int], bytes], deadline: float) -> bytes:
        body = bytearray()
        while part := read(1 << 20):
            body += part
            if time.monotonic() > deadline:
                raise TimeoutError
            if len(body) > _MOST_BYTES:
                raise self._not_prometheus("its answer does not end")
        return bytes(body)

    def _unreachable(self, error: BaseException) -> ProfilerError:
        if isinstance(error, TimeoutError | urllib3.exceptions.ReadTimeoutError):
            return ProfilerError(f"{self.url} did not answer in {self._timeout:g} s. Allow longer with --timeout.")
        if isinstance(error, ssl.SSLCertVerificationError):
            return ProfilerError(
                f"the certificate of {self.url} is not trusted: {error.verify_message.rstrip('.')}. "
                "Use the name that it was made for, and give its authority's certificate with --ca-file."
            )
        if isinstance(error, ssl.SSLError):
            return ProfilerError(f"cannot start TLS with {self.url}: {error.reason}. If it has none, use http://.")
        if isinstance(error, http.client.BadStatusLine) and not isinstance(error, ConnectionError):
            return self._not_prometheus("it does not speak HTTP")
        reason = printable(describe(error))
        return ProfilerError(f"cannot reach {self.url}: {reason}. Check the address, and that Prometheus is running.")

    def _refusal(self, response: urllib3.BaseHTTPResponse) -> ProfilerError:
        status = f"HTTP {response.status}"
        if response.status in (401, 403):
            what = "refused the credentials" if "Authorization" in self._headers else "wants credentials"
            return ProfilerError(
                f"{self.url} {what} ({status}). Give valid ones with --token-file or --basic-auth-file."
            )
        if 300 <= response.status < 400:
            target = printable(response.headers.get("Location", "").partition("/api/v1/")[0][:200])
            return ProfilerError(f"{self.url} redirects to {target}. If that is Prometheus, give it as --prometheus.")
        if response.status >= 500 or response.status == 429:
            return ProfilerError(f"{self.url} is not ready or is overloaded ({status}). Try again, or see its log.")
        if response.status == 400 and self.url.startswith("http:"):
            return self._not_prometheus(f"{status}, which a server that wants https:// also gives")
        return self._not_prometheus("its answer is not a query's result" if response.status == 200 else status)

    def _not_prometheus(self, why: str) -> ProfilerError:
        return ProfilerError(
            f"{self.url} does not answer as Prometheus does ({why}). "
            "Give the address of the Prometheus server, such as http://prometheus:9090, and not a daemon's."
        )
