// Generates traffic, then saves a screenshot of the Overview page. Usage: screenshot.js OUTPUT_PATH

import { setTimeout as sleep } from "node:timers/promises";

import { buildManifest, launchBrowser, startNsqd } from "./fixture.js";

const DURATION_SECONDS = 75;
const PUBLISH_RATE_BY_TOPIC = { orders: 60, clicks: 220, emails: 14 };

const manifests = [
  buildManifest("Topic", "orders", { cluster: "main", retention: { maxAge: "24h" } }),
  buildManifest("Topic", "clicks", { cluster: "main" }),
  buildManifest("Channel", "billing", { topic: "orders", deadLetter: { maxAttempts: 3 } }),
  buildManifest("Channel", "shipping", { topic: "orders" }),
  buildManifest("Channel", "audit", { topic: "orders" }),
  buildManifest("Channel", "analytics", { topic: "clicks" }),
];
const nsqd = await startNsqd({ manifests });
const browser = await launchBrowser();
try {
  const startConsumer = (topic, channel, handleMessage, readyCount) =>
    nsqd.subscribe(topic, channel, handleMessage, { client_id: channel }, readyCount);
  startConsumer("orders", "billing", (body) => JSON.parse(body).id % 900 !== 0);
  startConsumer("orders", "shipping", () => sleep(1000, true), 4);
  startConsumer("emails", "sender", () => sleep(300, true));
  for (const channel of ["analytics", "analytics", "fraud"])
    startConsumer("clicks", channel, () => sleep(20, true));
  const page = await browser.newPage({
    viewport: { width: 1280, height: 884 },
    deviceScaleFactor: 1.5,
  });
  await page.goto(nsqd.uiUrl);

  for (
    let startTime = Date.now(), id = 0;
    Date.now() < startTime + DURATION_SECONDS * 1000;
    await sleep(500)
  ) {
    for (const [topic, rate] of Object.entries(PUBLISH_RATE_BY_TOPIC)) {
      const batchSize = Math.ceil((rate / 2) * (1 + Math.sin((Date.now() - startTime) / 7000) / 3));
      const bodies = Array.from({ length: batchSize }, () => JSON.stringify({ id: ++id }));
      await nsqd.sendPost(`/mpub?topic=${topic}`, bodies.join("\n"));
    }
  }
  await page.screenshot({ path: process.argv[2] });
} finally {
  await browser.close();
  await nsqd.stop();
}
