// End-to-end tests of the admin UI's main flows in Chromium. Each action is verified against `/stats`.

import assert from "node:assert/strict";
import { once } from "node:events";
import { createServer } from "node:http";
import { test } from "node:test";

import { ADMIN_TOKEN, buildManifest } from "./fixture.js";
import { BILLING_PATH, HTML_MARKUP, MANIFESTS, openUi, waitUntil } from "./page.js";

test("shows the depth of each priority, highest first", async (t) => {
  const manifests = [
    buildManifest("Topic", "texts", { cluster: "main" }),
    buildManifest("Channel", "sender", { topic: "texts", priority: { key: "/p" } }),
  ];
  const { nsqd, page } = await openUi(t, "topic?topic=texts&channel=sender", { manifests });
  await nsqd.sendPost("/mpub?topic=texts", '{"p":9}\n{}\n{}');
  const cells = page.getByRole("table", { name: "Depth by priority" }).getByRole("cell");
  await waitUntil(async () => (await cells.allTextContents()).join("") === "1000000002");
});

test("creates a topic and a channel by keyboard, then pauses, empties and deletes the channel", async (t) => {
  const { nsqd, page, clickButton, waitForText, clickAndConfirm } = await openUi(t);
  await waitForText("No topics yet");
  for (const [buttonLabel, name] of [
    ["New topic", "__proto__"],
    ["New channel", "mail"],
  ]) {
    await page.getByRole("button", { name: buttonLabel }).press("Enter");
    await page.keyboard.type(`${name}\n`);
    await page.getByRole("heading", { level: 1, name }).waitFor();
  }
  const fetchStats = () => nsqd.fetchChannelStats("__proto__", "mail");
  await nsqd.sendPost("/mpub?topic=__proto__", "a\nb\nc");
  await waitForText(/no consumer.* 3 messages/);

  await clickAndConfirm("Pause");
  assert.equal((await fetchStats()).paused, true);
  await clickAndConfirm("Resume");
  assert.equal((await fetchStats()).paused, false);

  await clickButton("Empty");
  await page.keyboard.press("Enter");
  await page.getByRole("dialog").waitFor({ state: "detached" });
  assert.equal((await fetchStats()).depth, 3, "Enter alone must cancel");
  await clickAndConfirm("Empty");
  assert.equal((await fetchStats()).depth, 0);
  await clickAndConfirm("Delete");
  await waitForText("No channels yet");
  assert.equal(await fetchStats(), undefined);
});

test("searches messages, and renders HTML in bodies and client IDs as text", async (t) => {
  const { nsqd, page, clickButton, waitForText, clickLink } = await openUi(
    t,
    "topic?topic=t&channel=c",
  );
  nsqd.subscribe("t", "c", () => true, { client_id: HTML_MARKUP, user_agent: HTML_MARKUP }, 0);
  await waitForText(HTML_MARKUP);
  assert.equal(await page.locator("main img, main b").count(), 0);

  const userBodies = Array.from({ length: 30 }, (_, user) => JSON.stringify({ user }));
  await nsqd.sendPost("/mpub?topic=t", [HTML_MARKUP, ...userBodies].join("\n"));
  await nsqd.sendPost("/pub?topic=t", Buffer.from([0xff, 0xfe]));
  await clickLink("Messages");
  await waitForText("32 messages. Browsing");
  const getBodies = () => page.locator(".messages pre").allTextContents();
  assert.deepEqual(await getBodies(), [HTML_MARKUP, ...userBodies, "ff fe"]);
  assert.equal(await page.locator("main img, main b").count(), 0);

  await page.getByRole("searchbox").fill('{"user":2');
  await clickButton("Search");
  await waitForText("11 messages. Browsing");
  await page.getByLabel("JSON field").fill("/user");
  await page.getByLabel("Operator").selectOption("equals");
  await page.getByRole("searchbox").fill("7");
  await clickButton("Search");
  await waitForText("1 message. Browsing");
  assert.deepEqual(await getBodies(), ['{"user":7}']);
  assert.equal((await nsqd.fetchChannelStats("t", "c")).depth, 32);
});

test("redrives and rewinds a declared channel, and disables Delete and Pause", async (t) => {
  const { nsqd, page, waitForText, clickLink, clickAndConfirm } = await openUi(t, BILLING_PATH, {
    manifests: MANIFESTS,
  });
  await page.getByRole("heading", { name: "declared" }).waitFor();
  for (const name of ["Delete", "Pause"]) {
    assert.ok(await page.getByRole("button", { name }).isDisabled(), name);
  }

  let acceptsAllMessages = false;
  const finishedBodies = [];
  nsqd.subscribe(
    "orders",
    "billing",
    (body) => (acceptsAllMessages || body === "good") && finishedBodies.push(body),
  );
  await nsqd.sendPost("/mpub?topic=orders", "good\nbad-1\nbad-2");
  await waitForText(/2 dead letters/);
  await clickLink("Dead letters");
  await waitForText("bad-2");
  acceptsAllMessages = true;
  await clickAndConfirm("Redrive all", "Redrive");
  await waitForText("No dead letters found");
  await waitUntil(() => finishedBodies.length === 3);
  assert.deepEqual(finishedBodies.toSorted(), ["bad-1", "bad-2", "good"]);

  await waitUntil(
    async () => (await nsqd.fetchChannelStats("orders", "billing")).in_flight_count === 0,
  );
  await clickAndConfirm("Rewind");
  await waitUntil(() => finishedBodies.filter((body) => body === "good").length === 2);
});

test("retries, dead-letters and deletes messages, and shows their states and causes", async (t) => {
  const { nsqd, page, clickButton, waitForText, clickLink, clickAndConfirm } = await openUi(
    t,
    BILLING_PATH,
    { manifests: MANIFESTS },
  );
  const receivedBodies = [];
  const handleMessage = (body) =>
    receivedBodies.push(body) && (body === "stuck" ? new Promise(() => {}) : body !== "bad");
  nsqd.subscribe("orders", "billing", handleMessage, { client_id: HTML_MARKUP });
  await nsqd.sendPost("/mpub?topic=orders", "bad\nstuck");
  for (const body of ["early", "cancel-1", "cancel-2"])
    await nsqd.sendPost("/pub?topic=orders&defer=3600000", body);
  await waitForText(/1 dead letter/);
  await clickLink("Messages");
  const findMessage = (body) => page.locator(".messages li", { hasText: body });
  const editMessage = async (body, label) => {
    await clickButton(label, findMessage(body));
    await clickButton(label, page.getByRole("dialog"));
    await page.getByRole("dialog").waitFor({ state: "detached" });
  };
  await findMessage("stuck").getByText("in flight").waitFor();
  await findMessage("early").getByText("deferred until").waitFor();

  await editMessage("early", "Retry");
  await waitUntil(() => receivedBodies.includes("early"));
  await editMessage("stuck", "Dead-letter");
  await waitForText("Dead-lettered 1 message.");
  await page.getByLabel("State").selectOption("deferred");
  await clickButton("Search");
  await waitForText("2 messages. Browsing");
  await clickAndConfirm("Delete matches", "Delete");
  await waitForText("Deleted 2 messages.");
  assert.equal((await nsqd.fetchChannelStats("orders", "billing")).deferred_count, 0);

  await waitForText(/2 dead letters/);
  await clickLink("Dead letters");
  await findMessage("stuck").getByText("Moved by an administrator").waitFor();
  await waitForText(`Requeued: ${HTML_MARKUP}`);
  assert.equal(await page.locator("main img, main b").count(), 0);
  await editMessage("stuck", "Delete");
  await waitForText("1 message. Browsing");
});

test("paginates, sorts and filters 1,000 topics, toggles the theme, and reports a disconnect", async (t) => {
  const { nsqd, page, clickButton, waitForText } = await openUi(t, "brokers");
  await page.getByRole("cell", { name: "standalone" }).waitFor();
  await nsqd.sendPost("/pub?topic=topic-777", "x");
  for (let index = 1; index < 1000; index++)
    await nsqd.sendPost(`/topic/create?topic=idle-${index}%23ephemeral`);
  await page.getByRole("link", { name: "Topics" }).click();
  await waitForText("Page 1 of 20");
  const topicLinks = page.locator("tbody a");
  assert.equal(await topicLinks.count(), 50);
  await page.getByRole("button", { name: "Oldest" }).click();
  await waitUntil(async () => (await topicLinks.first().textContent()) === "topic-777");
  await page.keyboard.press("/");
  await page.keyboard.type("idle-99");
  await waitUntil(async () => (await topicLinks.count()) === 11);

  await page.getByRole("link", { name: "Overview" }).click();
  await waitUntil(async () => (await page.locator("path.line").count()) === 4);
  const getBackgroundColor = () =>
    page.evaluate(() => getComputedStyle(document.body).backgroundColor);
  const lightColor = await getBackgroundColor();
  await clickButton("Switch between light and dark");
  assert.notEqual(await getBackgroundColor(), lightColor);
  await nsqd.stop();
  await waitForText("The server is not responding");
});

test("shows the shards of a cluster and their problems, and none on a standalone broker", async (t) => {
  const { page, waitForText } = await openUi(t, "brokers");
  await page.getByRole("cell", { name: "standalone" }).waitFor();
  const shardTable = page.getByRole("table", { name: "Shards" });
  assert.equal(await shardTable.count(), 0);

  const createShard = (shard, inSyncHubs, overrides) => ({
    shard,
    live_leader: 0,
    desired_hubs: [0, 1],
    replicas: inSyncHubs.map((hub) => ({ hub, is_in_sync: true, lag_bytes: hub * 2048 })),
    ...overrides,
  });
  const shards = [
    createShard(0, [0, 1]),
    createShard(1, [0]),
    createShard(2, [0]),
    createShard(3, [], { live_leader: null }),
    createShard(4, [1], { live_leader: null }),
    createShard(5, [], { live_leader: null, desired_hubs: [] }),
  ];
  shards[1].replicas.push({ hub: 1, is_in_sync: false, lag_bytes: null });
  const findings = [
    [3, "NoLeader", "error"],
    [2, "NoQuorum", "error"],
    [4, "LeaderPending", "warning"],
    [1, "ReplicaFailed", "warning"],
  ].map(([shard, code, severity]) => ({
    shard,
    code,
    severity,
    problem: `problem ${code}`,
    fix: "",
  }));
  await page.route("**/api/findings*", (route) =>
    route.fulfill({ json: { findings, omitted_count: 0 } }),
  );
  await page.route("**/api/overview*", async (route) => {
    const overview = await (await route.fetch()).json();
    await route.fulfill({ json: { ...overview, shards } });
  });
  await shardTable.getByText("no quorum").waitFor();
  const rows = await shardTable.locator("tbody tr").all();
  assert.deepEqual(await Promise.all(rows.map((row) => row.locator("td").allTextContents())), [
    ["0", "hub 0", "hub 0, hub 1", "in sync", "2 KiB"],
    ["1", "hub 0", "hub 0", "degraded", "0 B"],
    ["2", "hub 0", "hub 0", "no quorum", "0 B"],
    ["3", "–", "–", "no leader", "0 B"],
    ["4", "–", "hub 1", "leader pending", "2 KiB"],
  ]);

  findings.push({ code: "RecordsLost", severity: "error", problem: "records lost", fix: "" });
  await waitUntil(async () => (await shardTable.getByText("unknown").count()) === 5);

  await page.getByRole("link", { name: "Overview" }).click();
  await waitForText("No topics yet");
  await page.getByRole("link", { name: "Shard 3" }).waitFor();
  await waitForText("Problem NoLeader.");
});

test("prompts for the admin token when AUTH is enabled", async (t) => {
  const rejectingAuthServer = createServer((_, response) => response.writeHead(403).end());
  await once(rejectingAuthServer.listen(0, "127.0.0.1"), "listening");
  t.after(() => rejectingAuthServer.close());
  const { page, clickButton } = await openUi(t, "", {
    authServerAddress: `127.0.0.1:${rejectingAuthServer.address().port}`,
  });
  await clickButton("New topic");
  await page.keyboard.type("guarded\n");
  await clickButton("Enter the token");
  await page.keyboard.type(`${ADMIN_TOKEN}\n`);
  await clickButton("Create");
  await page.getByRole("heading", { level: 1, name: "guarded" }).waitFor();
});

test("names a rate limit and a retry delay as reasons, without a warning", async (t) => {
  const settings = { rateLimit: { messagesPerSecond: 0.001 }, retry: { initialDelay: "1h" } };
  const manifests = [
    MANIFESTS[0],
    buildManifest("Channel", "api", { topic: "orders", ...settings }),
  ];
  const path = "topic?topic=orders&channel=api";
  const { nsqd, page, waitForText } = await openUi(t, path, { manifests });
  await nsqd.sendPost("/mpub?topic=orders", "a\nb\nc");
  const consumer = nsqd.subscribe("orders", "api", () => false);
  t.after(() => consumer.destroy());
  await waitForText("defers 1 message");
  await page
    .locator(".findings")
    .getByText(/rateLimit/)
    .first()
    .waitFor();
  assert.equal(await page.locator(".findings :is(.warning, .error)").count(), 0);
});
