"""Publishes and consumes with pynsq for a while, and checks that each message arrives once."""

import asyncio
import sys
import time

import nsq

OUTSTANDING = 1000
MAX_IN_FLIGHT = 200
TIMEOUT_SECONDS = 30


async def main(address: str, topic: str, channel: str, seconds: float) -> None:
    pending: set[bytes] = set()
    errors: list[object] = []
    sent = 0
    is_publishing = True

    def check_response(_: object, response: object) -> None:
        if response != b"OK":
            errors.append(response)

    def publish() -> None:
        nonlocal sent
        body = b"%0200d" % sent
        sent += 1
        pending.add(body)
        writer.pub(topic, body, check_response)

    def receive(message: nsq.Message) -> bool:
        if message.body not in pending:
            errors.append(message.body)
        pending.discard(message.body)
        if is_publishing:
            publish()
        return True

    writer = nsq.Writer([address])
    reader = nsq.Reader(
        topic, channel, receive, nsqd_tcp_addresses=[address], max_in_flight=MAX_IN_FLIGHT
    )
    async with asyncio.timeout(seconds + TIMEOUT_SECONDS):
        while not (writer.conns and reader.conns):
            await asyncio.sleep(0.01)
        start, cpu = time.monotonic(), time.process_time()
        for _ in range(OUTSTANDING):
            publish()
        await asyncio.sleep(seconds)
        is_publishing = False
        print(sent - len(pending), time.monotonic() - start, time.process_time() - cpu)
        while pending:
            await asyncio.sleep(0.01)
        # The last FINs must reach the broker before the connection is closed.
        await asyncio.sleep(0.1)
    if errors:
        sys.exit(f"unexpected: {errors[0]!r}")


asyncio.run(main(sys.argv[1], sys.argv[2], sys.argv[3], float(sys.argv[4])))
