// Reads a JSON config from stdin, publishes its `bodies`, and prints each body that it consumes.

import { readFileSync } from "node:fs";
import { stdin, stdout } from "node:process";
import { json } from "node:stream/consumers";
import nsq from "nsqjs";

const config = await json(stdin);
const options = {
  snappy: config.compression === "snappy",
  deflate: config.compression === "deflate",
  ...(config.ca && { tls: true, tlsVerification: true, ca: readFileSync(config.ca) }),
  ...(config.secret && { authSecret: config.secret }),
};

function throwIfError(error) {
  if (error) throw error;
}

const writer = new nsq.Writer("localhost", config.port, options);
writer.on("error", throwIfError).on("ready", () => {
  const [firstBody, secondBody, ...remainingBodies] = config.bodies;
  writer.publish(config.topic, firstBody, throwIfError);
  writer.deferPublish(config.topic, [secondBody], 10, throwIfError);
  writer.publish(config.topic, remainingBodies, throwIfError);
});
writer.connect();

const nsqdTCPAddresses = [`localhost:${config.port}`];
const reader = new nsq.Reader(config.topic, "c", { nsqdTCPAddresses, maxInFlight: 50, ...options });
reader.on("error", throwIfError).on("message", (message) => {
  stdout.write(`${message.body}\n`);
  message.finish();
});
reader.connect();
