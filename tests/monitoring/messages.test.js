// The admin UI's message browser.

import assert from "node:assert/strict";
import { test } from "node:test";

import { buildManifest, holdMessage } from "./fixture.js";
import { MANIFESTS, openUi, waitForValue } from "./page.js";

const generateBodies = (count) => Array.from({ length: count }, (_, index) => `m${index}`);

/** Publishes each of `requestBodies` to the topic `t` at `path`, and opens its messages. */
async function openMessages(context, requestBodies, path = "/mpub") {
  const ui = await openUi(context, "topics");
  for (const body of requestBodies) await ui.nsqd.sendPost(`${path}?topic=t`, body);
  await ui.navigate("topic?topic=t&tab=messages");
  await ui.waitForText("Browsing does not consume");
  return ui;
}

test("pages through 5,000 messages newest first, and a double click repeats no page", async (t) => {
  const bodies = generateBodies(5000);
  const { page, submitSearch, waitForText, waitForBodies, holdRequests } = await openMessages(t, [
    bodies.join("\n"),
  ]);
  const loadMoreButton = page.locator(".messages + .toolbar button");
  const releaseRequests = await holdRequests(/api\/messages/);
  await loadMoreButton.dblclick();
  releaseRequests();
  await waitForBodies(bodies.slice(0, 200));

  await submitSearch({ Order: "newest", "Page size": "1000" });
  for (const count of ["1,000", "2,000", "3,000", "4,000"]) {
    await waitForText(`${count} messages so far`);
    await loadMoreButton.click();
  }
  await waitForBodies(bodies.toReversed());

  const createdCount = await page.evaluate(async () => {
    const createElement = document.createElement.bind(document);
    let count = 0;
    document.createElement = (tag) => ((count += tag === "pre"), createElement(tag));
    dispatchEvent(new Event("render"));
    await new Promise(requestAnimationFrame);
    return count;
  });
  assert.equal(createdCount, 0, "a poll must not render the rows again");
});

test("a time covers its whole minute or second, and invalid searches name the cause", async (t) => {
  const { page, submitSearch, waitForText, waitForBodies } = await openMessages(t, ['{"a":1}']);
  const time = await page.locator(".message-metadata span").first().textContent();
  for (const [from, to] of [
    [time, time],
    [time.slice(0, -3), ` ${time.slice(0, -3)} `],
    ["2020-01-01T00:00:00.5Z", "2400-01-01"],
  ]) {
    await submitSearch({ From: "", To: "2020-01-01" });
    await waitForText("No messages found");
    await submitSearch({ From: from, To: to });
    await waitForBodies(['{"a":1}']);
  }
  for (const [values, expectedError] of [
    [{ From: "20270-01-01 01:30", To: "" }, /From: expected a time .* not "20270-01-01 01:30"/],
    [{ From: "", To: "2027-02-31" }, /To: expected a time/],
    [{ From: "1:31", To: "1:30" }, /From \(.* 01:31 \+05:30\) is after To/],
    [{ From: "", To: "", "JSON field": "/a" }, "Enter the text to look for in the JSON field /a."],
  ]) {
    await submitSearch(values);
    await waitForText(expectedError);
    await waitForBodies([]);
  }
  await submitSearch({ "JSON field": " /a ", Operator: "equals", Text: " 1 " });
  await waitForBodies(['{"a":1}']);
});

test("a search is in the URL, and survives a reload and Back", async (t) => {
  const { page, submitSearch, waitForBodies } = await openMessages(t, ["ab\nac\nb"]);
  await submitSearch({ Text: "a", Order: "newest" });
  await waitForBodies(["ac", "ab"]);
  assert.equal(new URL(page.url()).hash, "#/topic?topic=t&tab=messages&text=a&order=newest");
  await page.reload();
  await waitForBodies(["ac", "ab"]);
  await submitSearch({ Text: "b", Order: "oldest" });
  await waitForBodies(["ab", "b"]);
  await page.goBack();
  await waitForBodies(["ac", "ab"]);
  assert.equal(await page.getByRole("searchbox").inputValue(), "a");
  assert.equal(await page.getByLabel("Order").inputValue(), "newest");
});

test("shows bodies as text, JSON or hex, and cuts no character of a preview", async (t) => {
  const json = '{"id":12345678901234567890,"2":[],"1":["a,\\"b"]}';
  const prefix = "x".repeat(299);
  const bodies = [Buffer.from([0, 0, 0, 1]), Buffer.from([8, 0x96, 1]), json, `${prefix}👩‍👧!`];
  const { page, clickButton, listBodies, waitForBodies } = await openMessages(t, bodies, "/pub");
  const selectFormat = (format) => page.getByLabel("Body format").selectOption(format);
  await waitForBodies(["00 00 00 01", "08 96 01", json, `${prefix}…`]);
  await clickButton("Show all");
  await selectFormat("text");
  await waitForBodies(["\\x00\\x00\\x00\\x01", "\\x08\ufffd\\x01", json, bodies[3]]);
  await selectFormat("json");
  const indentedJson =
    '{\n  "id": 12345678901234567890,\n  "2": [],\n  "1": [\n    "a,\\"b"\n  ]\n}';
  await waitForBodies(["00 00 00 01", "08 96 01", indentedJson, bodies[3]]);
  await selectFormat("hex");
  await waitForValue(async () => (await listBodies())[2].slice(0, 8), "7b 22 69");
});

test("each row has its state, and a change by another client marks the list as stale", async (t) => {
  const { nsqd, page, navigate, clickButton, findButton } = await openMessages(t, ["a\nb"]);
  const listStates = () => page.locator(".messages .badge").allTextContents();
  await nsqd.sendPost("/channel/create?topic=t&channel=c");
  await navigate("topic?topic=t&channel=c&tab=messages");
  await waitForValue(listStates, ["waiting", "waiting"]);
  assert.ok(await findButton("Refresh").isHidden());

  await new Promise((resolve) => nsqd.subscribe("t", "c", () => holdMessage(resolve()), {}, 1));
  await nsqd.sendPost("/pub?topic=t&defer=3600000", "c");
  await clickButton("Refresh");
  await waitForValue(
    async () => (await listStates()).map((state) => state.replace(/ until .*/, "")),
    ["in flight", "waiting", "deferred"],
  );
});

test("channels that share a dead-letter topic each list, count and redrive their own", async (t) => {
  const deadLetter = { maxAttempts: 1, topic: "failed" };
  const manifests = [
    MANIFESTS[0],
    buildManifest("Topic", "failed", { cluster: "main", retention: { maxAge: "1h" } }),
    ...["a", "b"].map((name) => buildManifest("Channel", name, { topic: "orders", deadLetter })),
  ];
  const ui = await openUi(t, "topic?topic=orders&channel=a&tab=dead", { manifests });
  const { nsqd, page, waitForText, waitForBodies } = ui;
  const readTabLabel = () => page.locator("main [aria-current]").textContent();
  await waitForText("No dead letters found");
  assert.equal(await ui.findButton("Redrive all").count(), 0);

  let isFailing = true;
  nsqd.subscribe("orders", "a", (body) => !(isFailing && body.startsWith("a")));
  nsqd.subscribe("orders", "b", (body) => !body.startsWith("b"));
  await nsqd.sendPost("/mpub?topic=orders", "a1\nb1\nb2");
  await waitForValue(readTabLabel, "Dead letters 1");
  await ui.clickButton("Refresh");
  await waitForBodies(["a1"]);
  isFailing = false;
  await ui.clickAndConfirm("Redrive all", "Redrive");
  await waitForText("Redrove 1 message.");
  await waitForText("No dead letters found");
  assert.equal(await ui.findButton("Redrive all").count(), 0);

  await ui.navigate("topic?topic=orders&channel=b&tab=dead");
  await waitForBodies(["b1", "b2"]);
  assert.equal(await readTabLabel(), "Dead letters 2");
});
