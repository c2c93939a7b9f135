// Test fixture: starts a standalone nsqd, TCP consumers and Chromium.

import { execSync, spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { connect } from "node:net";
import { tmpdir } from "node:os";
import { createInterface } from "node:readline";

import { chromium } from "playwright-core";

/** The timeout of every wait. It is long, so that tests also pass on an overloaded machine. */
export const TIMEOUT_MS = 90_000;

/** The admin token of an nsqd that is started with `authServerAddress`. */
export const ADMIN_TOKEN = "open-sesame";

/** Returns the JSON manifest of a Topic or Channel resource. */
export const buildManifest = (kind, name, spec) =>
  JSON.stringify({ apiVersion: "kube-nsq.dev/v1alpha1", kind, metadata: { name }, spec });

/** Launches the Chromium binary at `$CHROMIUM`, or the one in `$PATH`, in headless mode. */
export const launchBrowser = () =>
  chromium.launch({
    executablePath: process.env.CHROMIUM || execSync("command -v chromium").toString().trim(),
    args: ["--disable-gpu", "--disable-quic"],
  });

/**
 * Starts the binary at `$NSQD` in standalone mode on free loopback ports, and returns a handle.
 * It applies `manifests`, and enables AUTH if `authServerAddress` is set.
 */
export async function startNsqd({ manifests = [], authServerAddress }) {
  const dataDirectory = mkdtempSync(`${tmpdir()}/nsq-ui-`);
  writeFileSync(`${dataDirectory}/manifests.yaml`, manifests.join("\n---\n"));
  const flags = ["--standalone", `--data-path=${dataDirectory}`];
  if (manifests.length) flags.push(`--manifests=${dataDirectory}/manifests.yaml`);
  if (authServerAddress) {
    writeFileSync(`${dataDirectory}/token`, ADMIN_TOKEN);
    flags.push(
      `--auth-http-address=${authServerAddress}`,
      `--admin-token-file=${dataDirectory}/token`,
    );
  }
  const addressFlags = ["tcp", "http", "lookup", "ui"].map(
    (listener) => `--${listener}-address=127.0.0.1:0`,
  );
  const nsqd = spawn(process.env.NSQD, [...flags, ...addressFlags], {
    stdio: ["ignore", "ignore", "pipe"],
  });
  const exited = once(nsqd, "exit");
  const addresses = {};
  await new Promise((resolve, reject) => {
    let log = "";
    exited.then(() => reject(new Error(`nsqd exited during startup:\n${log}`)));
    createInterface(nsqd.stderr).on("line", (line) => {
      const [, listener, address] = line.match(/(\w+): listening on (\S+)/) ?? [];
      addresses[listener] = address;
      log += `${line}\n`;
      if (listener === "TCP") resolve();
    });
  });

  return {
    uiUrl: `http://${addresses.UI}`,
    httpAddress: addresses.HTTP,
    sendPost: (path, body) => sendPost(addresses.HTTP, path, body),
    /** Returns a channel's entry in `/stats`, or undefined if the channel does not exist. */
    async fetchChannelStats(topic, channelName) {
      const stats = await (
        await fetch(`http://${addresses.HTTP}/stats?format=json&topic=${topic}`)
      ).json();
      return stats.topics?.[0].channels.find((channel) => channel.channel_name === channelName);
    },
    subscribe: (...args) => subscribe(addresses.TCP, ...args),
    /** Kills nsqd and deletes its data directory. */
    async stop() {
      nsqd.kill("SIGKILL");
      await exited;
      rmSync(dataDirectory, { recursive: true, force: true });
    },
  };
}

/** Sends a POST request to the HTTP API at `address`, and throws unless the status is 2xx. */
export async function sendPost(address, path, body) {
  const response = await fetch(`http://${address}${path}`, { method: "POST", body });
  if (!response.ok)
    throw new Error(`POST ${path} returned ${response.status}: ${await response.text()}`);
}

/** A message handler that never responds, so that its messages stay in flight. */
export const holdMessage = () => new Promise(() => {});

/**
 * Connects a consumer and returns its socket. `handleMessage` receives each body, and returns a
 * truthy value to finish the message or a falsy one to requeue it. `identity` is the IDENTIFY body.
 */
export function subscribe(address, topic, channel, handleMessage, identity = {}, readyCount = 50) {
  const socket = connect(...address.split(":").reverse()).on("error", () => {});
  const [identifyBody, sizePrefix] = [Buffer.from(JSON.stringify(identity)), Buffer.alloc(4)];
  sizePrefix.writeUInt32BE(identifyBody.length);
  for (const chunk of [
    "  V2IDENTIFY\n",
    sizePrefix,
    identifyBody,
    `SUB ${topic} ${channel}\nRDY ${readyCount}\n`,
  ])
    socket.write(chunk);
  let readBuffer = Buffer.alloc(0);
  socket.on("data", (data) => {
    readBuffer = Buffer.concat([readBuffer, data]);
    while (readBuffer.length >= 4 && readBuffer.length >= 4 + readBuffer.readUInt32BE()) {
      const frame = readBuffer.subarray(4, 4 + readBuffer.readUInt32BE());
      readBuffer = readBuffer.subarray(4 + frame.length);
      const [isMessage, messageId] = [frame.readUInt32BE() === 2, frame.subarray(14, 30)];
      const sendResponse = (shouldFinish) =>
        socket.write(shouldFinish ? `FIN ${messageId}\n` : `REQ ${messageId} 0\n`);
      if (isMessage) Promise.resolve(handleMessage(String(frame.subarray(30)))).then(sendResponse);
      else socket.write("NOP\n");
    }
  });
  return socket;
}
