// Test fixture: opens the admin UI in Chromium, and operates it as a user does.

import assert from "node:assert/strict";
import { after } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { isDeepStrictEqual } from "node:util";

import { TIMEOUT_MS, buildManifest, launchBrowser, startNsqd } from "./fixture.js";

export const HTML_MARKUP = `<img src=x onerror="document.title='run'"><b>bold</b>`;
export const MANIFESTS = [
  buildManifest("Topic", "orders", { cluster: "main", retention: { maxAge: "1h" } }),
  buildManifest("Channel", "billing", {
    topic: "orders",
    deadLetter: { maxAttempts: 1 },
    paused: false,
  }),
];
export const BILLING_PATH = "topic?topic=orders&channel=billing";

const browser = await launchBrowser();
after(() => browser.close());

/** Starts nsqd with `nsqdOptions`, and opens its UI at `path` as `openPage` does. */
export async function openUi(context, path = "", nsqdOptions = {}) {
  const nsqd = await startNsqd(nsqdOptions);
  context.after(() => nsqd.stop());
  return { nsqd, ...(await openPage(context, nsqd.uiUrl, path)) };
}

/**
 * Opens the UI of `uiUrl` at `path`, in a time zone whose offset is not a whole hour. The test
 * fails on a script error, a Content Security Policy violation or a request to another origin.
 */
export async function openPage(context, uiUrl, path) {
  const page = await browser.newPage({ timezoneId: "Asia/Kolkata" });
  const pageErrors = [];
  page.setDefaultTimeout(TIMEOUT_MS);
  page.on("pageerror", (error) => pageErrors.push(error.stack));
  page.on(
    "console",
    (message) => message.text().includes("Content Security") && pageErrors.push(message.text()),
  );
  page.on(
    "request",
    (request) => request.url().startsWith(uiUrl) || pageErrors.push(request.url()),
  );
  context.after(async () => {
    await page.unrouteAll({ behavior: "ignoreErrors" });
    await page.close();
    assert.deepEqual(pageErrors, []);
  });
  const navigate = (path) => page.goto(`${uiUrl}/#/${path}`);
  await navigate(path);
  const dialog = page.getByRole("dialog");
  const findButton = (name, container = page) =>
    container.getByRole("button", { name, exact: true });
  const clickButton = (name, container) => findButton(name, container).click();
  const listBodies = () => page.locator(".messages pre").allTextContents();
  async function confirmDialog(label) {
    await clickButton(label, dialog);
    await dialog.waitFor({ state: "detached" });
  }
  return {
    page,
    dialog,
    navigate,
    findButton,
    clickButton,
    confirmDialog,
    listBodies,
    waitForText: (text) => page.getByText(text).first().waitFor(),
    waitForBodies: (expected) => waitForValue(listBodies, expected),
    clickLink: (name) => page.getByRole("main").getByRole("link", { name }).last().click(),
    async clickAndConfirm(buttonLabel, confirmLabel = buttonLabel) {
      await clickButton(buttonLabel);
      await confirmDialog(confirmLabel);
    },
    /** Sets the fields of the message search by label, and submits it. */
    async submitSearch(valuesByLabel) {
      for (const [label, value] of Object.entries(valuesByLabel)) {
        const field = page.getByRole("search").getByLabel(new RegExp(`^${label}`));
        const isSelect = await field.evaluate((element) => element.matches("select"));
        await (isSelect ? field.selectOption(value) : field.fill(value));
      }
      await clickButton("Search");
    },
    /** Delays the requests whose URL matches `pattern`, until the returned function is called. */
    async holdRequests(pattern) {
      const { promise, resolve } = Promise.withResolvers();
      await page.route(pattern, (route) => promise.then(() => route.fallback()));
      return resolve;
    },
  };
}

/** Polls `readValue` until it returns `expected`, and fails the test after `TIMEOUT_MS`. */
export async function waitForValue(readValue, expected) {
  const deadline = Date.now() + TIMEOUT_MS;
  let actual;
  while (!isDeepStrictEqual((actual = await readValue()), expected) && Date.now() < deadline)
    await sleep(50);
  assert.deepEqual(actual, expected);
}

/** Polls `condition` until it returns true. */
export const waitUntil = (condition) => waitForValue(condition, true);
