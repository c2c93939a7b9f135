"""Tests pynsq and nsqjs against nsqd, with every combination of TLS, compression and AUTH."""

import itertools
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import threading
import time
import unittest
import urllib.request
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

TEST_DIRECTORY = Path(__file__).parent
SECRET = "open sesame&more"
TIMEOUT_SECONDS = 30
CREATE_CERTIFICATE_COMMAND = (
    "openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem "
    "-subj /CN=localhost -addext subjectAltName=DNS:localhost,IP:127.0.0.1"
)
# With any broker, pynsq fails if a socket read does not complete a snappy chunk. When compressed,
# these bodies fit in one loopback packet.
BODIES = [f"message {index}" for index in range(500)] + [
    "x" * 300_000,
    random.Random(1).randbytes(10_000).hex(),
]


class AuthRequestHandler(BaseHTTPRequestHandler):
    """A mock AUTH server that grants all permissions to `SECRET` and rejects other secrets."""

    def do_GET(self) -> None:
        is_authorized = parse_qs(urlsplit(self.path).query)["secret"] == [SECRET]
        authorization = {"permissions": ["publish", "subscribe"], "topic": ".*", "channels": [".*"]}
        self.send_response(200 if is_authorized else 403)
        self.end_headers()
        self.wfile.write(json.dumps({"ttl": 60, "authorizations": [authorization]}).encode())

    def log_message(self, *_: object) -> None:
        pass


def wait_until(condition: Callable[[], object]) -> object:
    """Polls `condition` until it returns a truthy value, and returns that value."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"{condition.__qualname__} not met within {TIMEOUT_SECONDS} s")
        time.sleep(0.02)
    return result


class ClientCompatibilityTest(unittest.TestCase):
    def setUp(self) -> None:
        self.temp_directory = Path(self.enterContext(tempfile.TemporaryDirectory()))
        subprocess.run(
            CREATE_CERTIFICATE_COMMAND.split(),
            cwd=self.temp_directory,
            check=True,
            capture_output=True,
        )
        self.auth_server = self.enterContext(
            ThreadingHTTPServer(("127.0.0.1", 0), AuthRequestHandler)
        )
        threading.Thread(target=self.auth_server.serve_forever).start()
        self.addCleanup(self.auth_server.shutdown)

    def start_process(self, command: list[str], **streams: object) -> subprocess.Popen:
        """Starts `command`, and kills it when the test ends."""
        process = self.enterContext(subprocess.Popen(command, cwd=self.temp_directory, **streams))
        self.addCleanup(process.kill)
        return process

    def start_broker(self, requires_auth: bool) -> dict[str, int]:
        """Starts nsqd, and returns its ports under the keys `TCP` and `HTTP`."""
        data_directory = Path(tempfile.mkdtemp(dir=self.temp_directory))
        flags = [f"-{protocol}-address=127.0.0.1:0" for protocol in ("tcp", "http", "https")]
        flags += [f"-data-path={data_directory}", "-tls-cert=cert.pem", "-tls-key=key.pem"]
        if requires_auth:
            flags.append(f"-auth-http-address=127.0.0.1:{self.auth_server.server_port}")
        log_path = data_directory / "log"
        with log_path.open("w") as file:
            self.start_process([os.environ["NSQD"], *flags], stderr=file)

        def wait_for_port(name: str) -> int:
            pattern = rf"{name}: listening on .*:(\d+)\n"
            return int(wait_until(lambda: re.search(pattern, log_path.read_text()))[1])

        return {name: wait_for_port(name) for name in ("TCP", "HTTP")}

    def assert_round_trip(self, command: list[str], config: dict, ports: dict[str, int]) -> None:
        """Runs the client `command`, and checks its output and negotiated connection options."""
        output_path = self.temp_directory / config["topic"]
        with output_path.open("w") as file:
            client = self.start_process(command, stdin=subprocess.PIPE, stdout=file)
        with client.stdin:
            client.stdin.write(
                json.dumps(config | {"port": ports["TCP"], "bodies": BODIES}).encode()
            )

        def find_finished_consumer() -> dict | None:
            self.assertIsNone(client.poll(), "the client exited before it finished all messages")
            url = f"http://127.0.0.1:{ports['HTTP']}/stats?format=json&topic={config['topic']}"
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with opener.open(url) as response:
                topics = json.load(response)["topics"] or []
            channels = [channel for topic in topics for channel in topic["channels"]]
            consumers = [consumer for channel in channels for consumer in channel["clients"]]
            return next(
                (stats for stats in consumers if stats["finish_count"] == len(BODIES)), None
            )

        consumer = wait_until(find_finished_consumer)
        client.kill()
        self.assertTrue(sorted(output_path.read_text().splitlines()) == sorted(BODIES))
        self.assertEqual(consumer["tls"], config["ca"] is not None)
        self.assertEqual(consumer.get("authed", False), config["secret"] is not None)
        for compression in ("snappy", "deflate"):
            self.assertEqual(consumer[compression], config["compression"] == compression)

    def check_all_combinations(self, command: list[str]) -> None:
        for secret in (None, SECRET):
            ports = self.start_broker(requires_auth=secret is not None)
            for ca, compression in itertools.product((None, "cert.pem"), ("", "snappy", "deflate")):
                config = {"ca": ca, "compression": compression, "secret": secret}
                with self.subTest(**config):
                    self.assert_round_trip(
                        command, config | {"topic": f"t-{ca}-{compression}"}, ports
                    )

    def test_pynsq(self) -> None:
        self.check_all_combinations([sys.executable, str(TEST_DIRECTORY / "pynsq_client.py")])

    def test_nsqjs(self) -> None:
        self.check_all_combinations(["node", str(TEST_DIRECTORY / "nsqjs_client.mjs")])
