"""The tests' consumer, which uses the official Python client with its default settings.

It prints "finished|held ATTEMPTS BODY" for each message. A line on standard input makes it
requeue its held messages and finish later ones without delay. It exits when standard input closes.
"""

import argparse
import logging
import ssl
import sys

import nsq
from tornado.ioloop import IOLoop


class Handler:
    def __init__(self, hold: bool, delay_seconds: float) -> None:
        self.hold = hold
        self.delay_seconds = delay_seconds
        self.held: list[nsq.Message] = []

    def handle_message(self, message: nsq.Message) -> None:
        message.enable_async()
        if self.hold:
            self.held.append(message)
            report_event("held", message)
        elif self.delay_seconds:
            IOLoop.current().call_later(self.delay_seconds, finish_message, message)
        else:
            finish_message(message)

    def read_input(self, _file: object, _events: int) -> None:
        if not sys.stdin.readline():
            IOLoop.current().stop()
        self.hold, self.delay_seconds = False, 0
        while self.held:
            self.held.pop().requeue(delay=0, backoff=False)


def finish_message(message: nsq.Message) -> None:
    report_event("finished", message)
    message.finish()


def report_event(event: str, message: nsq.Message) -> None:
    print(event, message.attempts, message.body[:200].decode(), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(argument_default=argparse.SUPPRESS)
    parser.add_argument("--topic", default="orders")
    parser.add_argument("--channel", required=True)
    parser.add_argument("--lookup", dest="lookupd_http_addresses")
    parser.add_argument("--nsqd", dest="nsqd_tcp_addresses")
    parser.add_argument("--max-in-flight", type=int)
    parser.add_argument("--poll", dest="lookupd_poll_interval", type=int)
    parser.add_argument("--secret", dest="auth_secret")
    parser.add_argument("--ca")
    parser.add_argument("--delay-seconds", type=float, default=0)
    parser.add_argument("--hold", action="store_true", default=False)
    settings = vars(parser.parse_args())
    if "ca" in settings:
        # By default pynsq checks the chain, but not the host.
        options = {"ca_certs": settings.pop("ca"), "ssl_version": ssl.PROTOCOL_TLS_CLIENT}
        settings |= {"tls_v1": True, "tls_options": options}

    logging.disable(logging.ERROR)  # The tests break connections deliberately.
    handler = Handler(settings.pop("hold"), settings.pop("delay_seconds"))
    nsq.Reader(message_handler=handler.handle_message, **settings)
    IOLoop.current().add_handler(sys.stdin.fileno(), handler.read_input, IOLoop.READ)
    nsq.run()


if __name__ == "__main__":
    main()
