// The admin UI says what an action does before it runs, and what it did afterwards.

import assert from "node:assert/strict";
import { test } from "node:test";

import { holdMessage } from "./fixture.js";
import { BILLING_PATH, MANIFESTS, openUi, waitForValue } from "./page.js";

const CHANGE_URL = /api\/change/;

/** Opens the channel `t / c`, which has 3 queued messages. */
async function openChannel(context) {
  const ui = await openUi(context, "topics");
  await ui.nsqd.sendPost("/topic/create?topic=t");
  await ui.nsqd.sendPost("/channel/create?topic=t&channel=c");
  await ui.nsqd.sendPost("/mpub?topic=t", "a\nb\nc");
  await ui.navigate("topic?topic=t&channel=c&tab=messages");
  await ui.waitForBodies(["a", "b", "c"]);
  return ui;
}

test("Empty counts queued, in-flight and deferred messages live, and reloads the list", async (t) => {
  const { nsqd, dialog, findButton, clickButton, confirmDialog, waitForText } =
    await openChannel(t);
  await clickButton("Empty");
  await waitForText("This discards 3 queued messages.");
  nsqd.subscribe("t", "c", holdMessage, {}, 2);
  await nsqd.sendPost("/pub?topic=t&defer=3600000", "later");
  const counts = "1 queued message, 2 in-flight messages, and 1 deferred message.";
  await waitForText(`This discards ${counts}`);
  await confirmDialog("Empty");
  await waitForText(`Discarded ${counts}`);
  await waitForText("No messages found");

  await clickButton("Empty");
  await waitForText("This discards no message.");
  assert.ok(await findButton("Empty", dialog).isDisabled());
});

test("Empty on a topic names its retained messages, and what its channels keep", async (t) => {
  const ui = await openUi(t, "topic?topic=orders", { manifests: MANIFESTS });
  const fetchDepth = async () => (await ui.nsqd.fetchChannelStats("orders", "billing")).depth;
  await ui.nsqd.sendPost("/mpub?topic=orders", "a\nb");
  await ui.clickAndConfirm("Empty");
  await ui.waitForText("Discarded 2 retained messages. Its channels keep 2 messages.");
  assert.equal(await fetchDepth(), 2);

  await ui.clickButton("Empty");
  await ui.waitForText("This discards no message. Its channels keep 2 messages.");
  await ui.page.getByLabel("Empty its channels too").check();
  await ui.confirmDialog("Empty");
  await ui.waitForText("Discarded 2 queued messages.");
  assert.equal(await fetchDepth(), 0);
});

test("Rewind shows how far history reaches, blocks an empty replay, and reports its count", async (t) => {
  const ui = await openUi(t, `${BILLING_PATH}&tab=messages`, { manifests: MANIFESTS });
  const { nsqd, dialog, waitForText } = ui;
  async function assertBlocked(reason) {
    await waitForText(reason);
    assert.ok(await ui.findButton("Rewind", dialog).isDisabled(), String(reason));
  }
  await ui.clickButton("Rewind");
  await assertBlocked("The topic retains no message yet.");
  await nsqd.sendPost("/mpub?topic=orders", "a\nb\nc");
  await assertBlocked(/retains 3 messages, since .*\d\d:\d\d:\d\d\. .* nothing to replay/);
  await nsqd.sendPost("/channel/empty?topic=orders&channel=billing");
  await dialog.getByRole("textbox").fill("2400-01-01");
  await assertBlocked("That time is in the future");
  await dialog.getByRole("textbox").fill("20270-01-01");
  await assertBlocked("From: expected a time");

  await dialog.getByRole("textbox").fill("2020-01-01 10:00");
  await waitForText("This replays 3 messages.");
  await ui.confirmDialog("Rewind");
  await waitForText("Rewound orders / billing by 3 messages.");
  await ui.waitForBodies(["a", "b", "c"]);
});

test("Create rejects a long name, and does not claim a name that exists", async (t) => {
  const { nsqd, page, dialog, findButton, clickButton, confirmDialog, waitForText } =
    await openUi(t);
  await nsqd.sendPost("/topic/create?topic=old");
  await clickButton("New topic");
  for (const [name, reason] of [
    ["x".repeat(70), "This name has 70 characters, and the limit is 64."],
    ["a b", 'A name cannot contain " ".'],
    [" old ", "old already exists."],
  ]) {
    await page.getByLabel("Name").clear();
    await page.keyboard.insertText(name);
    await waitForText(reason);
    assert.ok(await findButton("Create", dialog).isDisabled(), name);
  }

  // Another client creates the name first.
  await page.route(CHANGE_URL, (route) =>
    nsqd.sendPost("/topic/create?topic=new").then(() => route.fallback()),
  );
  await page.getByLabel("Name").fill("new");
  await confirmDialog("Create");
  assert.equal(await page.getByRole("status").textContent(), "new already exists.");
});

test("a dialog cannot be cancelled while its request is pending", async (t) => {
  const { page, dialog, findButton, clickButton, holdRequests, waitForText } = await openChannel(t);
  const releaseRequests = await holdRequests(CHANGE_URL);
  await clickButton("Delete", page.locator(".page-header"));
  await waitForText("This discards 3 queued messages.");
  await clickButton("Delete", dialog);
  assert.ok(await findButton("Cancel").isDisabled());
  for (const key of ["Escape", "Escape"]) await page.keyboard.press(key);
  assert.ok(await dialog.isVisible());
  releaseRequests();
  await waitForText("Deleted t / c.");
  await dialog.waitFor({ state: "detached" });
});

test("Back closes a dialog, and a pending request then reports without navigating", async (t) => {
  const { nsqd, page, dialog, clickButton, holdRequests, waitForText } = await openChannel(t);
  const openDeleteDialog = () => clickButton("Delete", page.locator(".page-header"));
  await openDeleteDialog();
  await page.goBack();
  await dialog.waitFor({ state: "detached" });
  assert.equal((await nsqd.fetchChannelStats("t", "c")).depth, 3);

  await page.goForward();
  const releaseRequests = await holdRequests(CHANGE_URL);
  await openDeleteDialog();
  await clickButton("Delete", dialog);
  await page.goBack();
  await waitForText("Delete is still in progress.");
  releaseRequests();
  await waitForText("Deleted t / c.");
  assert.equal(new URL(page.url()).hash, "#/topics");
});

test("a request times out, and a change then says that it may still take effect", async (t) => {
  const { page, dialog, findButton, clickButton, holdRequests, waitForText } = await openChannel(t);
  await holdRequests(/api\/(change|messages)/);
  await page.evaluate(() => {
    window.timeoutControllers = [];
    AbortSignal.timeout = () =>
      window.timeoutControllers[window.timeoutControllers.push(new AbortController()) - 1].signal;
  });
  const expireTimeouts = () =>
    page.evaluate(() => window.timeoutControllers.forEach((controller) => controller.abort()));
  await clickButton("Search");
  await expireTimeouts();
  await waitForText("The server did not respond within 15 seconds.");

  await clickButton("Pause");
  await clickButton("Pause", dialog);
  await expireTimeouts();
  await waitForText("did not respond within 60 seconds. The change may still take effect.");
  await waitForValue(() => findButton("Cancel").isEnabled(), true);
});
