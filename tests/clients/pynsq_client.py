"""Reads a JSON config from stdin, publishes its `bodies`, and prints each body it consumes."""

import json
import sys

import nsq

config = json.load(sys.stdin)
options = {
    "snappy": config["compression"] == "snappy",
    "deflate": config["compression"] == "deflate",
    "tls_v1": config["ca"] is not None,
    "tls_options": {"ca_certs": config["ca"]},
    "auth_secret": config["secret"],
}
address = f"127.0.0.1:{config['port']}"
writer = nsq.Writer([address], **options)


def check_response(_connection: object, response: object) -> None:
    if response != b"OK":
        sys.exit(f"publish failed: expected b'OK', received {response!r}")


def publish_when_connected() -> None:
    if not writer.conns:
        writer.io_loop.call_later(0.01, publish_when_connected)
        return
    first_body, second_body, *remaining_bodies = (body.encode() for body in config["bodies"])
    writer.pub(config["topic"], first_body, check_response)
    writer.dpub(config["topic"], 10, second_body, check_response)
    writer.mpub(config["topic"], remaining_bodies, check_response)


def handle_message(message: nsq.Message) -> bool:
    print(message.body.decode(), flush=True)
    return True


reader = nsq.Reader(
    config["topic"], "c", handle_message, nsqd_tcp_addresses=[address], max_in_flight=50, **options
)
writer.io_loop.add_callback(publish_when_connected)
nsq.run()
