// What all pages of the admin UI share: findings, layout, focus, history and titles.

import assert from "node:assert/strict";
import { test } from "node:test";

import { buildManifest } from "./fixture.js";
import { HTML_MARKUP, openUi, waitForValue } from "./page.js";

async function createChannels(nsqd, topic, channels) {
  await nsqd.sendPost(`/topic/create?topic=${topic}`);
  for (const channel of channels)
    await nsqd.sendPost(`/channel/create?topic=${topic}&channel=${channel}`);
}

test("shows the messages of a paused topic and of a topic with no channel", async (t) => {
  const { nsqd, page, clickLink } = await openUi(t);
  await createChannels(nsqd, "held", ["a", "b"]);
  await nsqd.sendPost("/topic/pause?topic=held");
  await nsqd.sendPost("/mpub?topic=held", "x\n".repeat(50));
  await nsqd.sendPost("/mpub?topic=unread", "x\n".repeat(70));
  const waitForFinding = (hasText) => page.locator(".findings li", { hasText }).waitFor();
  await waitForValue(() => page.getByText("topic paused, holds 50").count(), 2);
  await waitForFinding(/held.*paused.* 50 /);
  await waitForFinding(/unread.*no channel.* 70 /);

  await clickLink("held / b");
  await page.getByRole("heading", { name: "topic paused, holds 50" }).waitFor();
  await waitForFinding(/held.*paused.* 50 /);
  assert.equal(await page.locator(".findings li", { hasText: /unread|held \/ a/ }).count(), 0);
});

test("shows each part of a finding as text, and opens the collapsed findings", async (t) => {
  const { page, clickButton, waitForText } = await openUi(t);
  const findings = Array.from({ length: 8 }, (_, index) => ({
    code: "KeyBlocked",
    severity: "error",
    topic: `t${index}`,
    since: Date.parse("2020-01-01T00:00:00Z") * 1e6,
    problem: `the key ${HTML_MARKUP}`,
    fix: `Delete ${HTML_MARKUP}`,
    command: `nsqctl ${HTML_MARKUP}`,
  }));
  await page.route("**/api/findings*", (route) =>
    route.fulfill({ json: { findings, omitted_count: 0 } }),
  );
  await waitForText(`The key ${HTML_MARKUP}. Since 2020-01-01 05:30:00`);
  await waitForText(`Delete ${HTML_MARKUP}`);
  assert.deepEqual(
    await page.locator(".findings code").allTextContents(),
    Array(5).fill(findings[0].command),
  );
  await clickButton("Show 3 more");
  await waitForValue(() => page.locator(".findings code").count(), 8);
  assert.equal(await page.locator("main img, main b").count(), 0);

  await page.route("**/api/findings*", (route) => route.abort());
  await waitForText("The diagnosis is unavailable.");
});

test("at 390 px, a long name pushes nothing off screen", async (t) => {
  const { nsqd, page, navigate } = await openUi(t);
  const [topic, channel] = ["t", "c"].map((letter) => letter.repeat(64));
  await page.setViewportSize({ width: 390, height: 800 });
  await createChannels(nsqd, topic, [channel]);
  await nsqd.sendPost(`/pub?topic=${topic}`, "x".repeat(200));
  const channelPath = `topic?topic=${topic}&channel=${channel}&tab=messages`;
  for (const path of ["", "topics", "brokers", `topic?topic=${topic}`, channelPath]) {
    await navigate(path);
    await page.locator("td, .messages pre").first().waitFor();
    const clippedTexts = await page
      .locator("main :is(td, h1, pre, button, input, select, .findings li)")
      .evaluateAll((elements) =>
        elements
          .filter((element) => element.getBoundingClientRect().right > 390)
          .map((element) => element.outerHTML),
      );
    assert.deepEqual(clippedTexts, [], path);
  }
});

test("the focus stays on its row when the table is sorted again", async (t) => {
  const { nsqd, page, clickButton } = await openUi(t, "topics");
  const listNames = () => page.locator("tbody a").allTextContents();
  await nsqd.sendPost("/mpub?topic=a", "1\n2");
  await nsqd.sendPost("/pub?topic=b", "1");
  await clickButton("Queued");
  await waitForValue(listNames, ["a", "b"]);
  for (const [name, expectedNames] of [
    ["b", ["b", "a"]],
    ["a", ["a", "b"]],
  ]) {
    await page.getByRole("link", { name: "b", exact: true }).focus();
    await nsqd.sendPost(`/mpub?topic=${name}`, "1\n2");
    await waitForValue(listNames, expectedNames);
    assert.equal(await page.locator(":focus").textContent(), "b");
  }
});

test("Back restores the scroll position, and the outage banner stays in view", async (t) => {
  const { nsqd, page, waitForText } = await openUi(t, "topics");
  const readScrollTop = () => page.evaluate(() => scrollY);
  for (let index = 1; index <= 40; index++) await nsqd.sendPost(`/topic/create?topic=t${index}`);
  const link = page.getByRole("link", { name: "t40" });
  await link.scrollIntoViewIfNeeded();
  const scrollTop = await readScrollTop();
  assert.ok(scrollTop > 500);
  await link.click();
  await waitForText("No channels yet");
  assert.equal(await readScrollTop(), 0);
  await page.goBack();
  await waitForValue(readScrollTop, scrollTop);

  await nsqd.stop();
  const { y } = await page.getByText("The server is not responding").boundingBox();
  assert.equal(y, 0);
});

test("each page has its own title, and the empty page's command has the real port", async (t) => {
  const { nsqd, page, navigate, waitForText } = await openUi(t);
  await waitForText(`curl -d hello 'http://${nsqd.httpAddress}/pub?topic=orders'`);
  await createChannels(nsqd, "t", ["c"]);
  for (const [path, title] of [
    ["", "Overview"],
    ["topics", "Topics"],
    ["brokers", "Brokers"],
    ["topic?topic=t", "t · Channels"],
    ["topic?topic=t&channel=c&tab=dead", "c · t · Dead letters"],
  ]) {
    await navigate(path);
    await waitForValue(() => page.title(), `${title} · standalone · kube-nsq`);
  }
});

test("shows the sizes in settings with units", async (t) => {
  const spec = { cluster: "main", retention: { maxSize: "1536Mi" }, limits: { maxSize: "2Gi" } };
  const manifests = [buildManifest("Topic", "t", spec)];
  const { waitForText } = await openUi(t, "topic?topic=t&tab=settings", { manifests });
  await waitForText('"maxSize": "1.5 GiB"');
  await waitForText('"maxSize": "2 GiB"');
});
