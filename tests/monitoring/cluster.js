// Browser tests of the admin UI through a port-forward to a cluster, which the scenario
// `tests/cluster/scenarios/shared/ui.rs` sets up and describes in `$NSQ_TEST_UI_CLUSTER`.

import { execFileSync, spawn } from "node:child_process";
import { once } from "node:events";
import { test } from "node:test";

import { holdMessage, sendPost, subscribe } from "./fixture.js";
import { BILLING_PATH, openPage, waitForValue } from "./page.js";

const { namespace, discovery, hubs, sidecar } = JSON.parse(process.env.NSQ_TEST_UI_CLUSTER);
const KUBECTL_FLAGS = ["--kubeconfig", process.env.NSQ_TEST_KUBECONFIG, "--namespace", namespace];
/** They are published to the hubs in turn. */
const BODIES = Array.from({ length: 30 }, (_, index) => `m${index}`);

/** Forwards `localPort`, or a free port, to the UI until the test ends or `stop` is called. */
async function startPortForward(context, localPort = "") {
  const args = ["port-forward", "--address=127.0.0.1", discovery, `${localPort}:4171`];
  const kubectl = spawn("kubectl", [...KUBECTL_FLAGS, ...args], {
    stdio: ["ignore", "pipe", "inherit"],
  });
  const exited = once(kubectl, "exit");
  const stop = () => kubectl.kill("SIGKILL") && exited;
  context.after(stop);
  const [output] = await Promise.race([once(kubectl.stdout, "data"), exited]);
  return { port: String(output).match(/127\.0\.0\.1:(\d+)/)[1], stop };
}

async function openClusterUi(context, path) {
  const forward = await startPortForward(context);
  const ui = await openPage(context, `http://127.0.0.1:${forward.port}`, path);
  /** Returns the cells of `column` in the row whose name starts with `rowName`. */
  const readCells = (rowName, ...columns) => {
    const row = ui.page.locator("tr", { hasText: new RegExp(`^${rowName}`) });
    return Promise.all(
      columns.map((column) => row.locator(`[data-label="${column}"]`).textContent()),
    );
  };
  return { ...ui, forward, readCells };
}

function startConsumer(context, pod, ...args) {
  const socket = subscribe(`${pod.ip}:4150`, ...args);
  context.after(() => socket.destroy());
  return socket;
}

async function publishToHubsInTurn(topic, bodies) {
  for (const [index, body] of bodies.entries())
    await sendPost(`${hubs[index % hubs.length].ip}:4151`, `/pub?topic=${topic}`, body);
}

test("healthy: sums the statistics of hubs and sidecars", async (t) => {
  const { navigate, readCells } = await openClusterUi(t, "topic?topic=clicks&channel=reports");
  startConsumer(t, sidecar, "clicks", "reports", holdMessage, { client_id: "holder" }, 2);
  await waitForValue(() => readCells("holder", "Broker", "Ready for"), [sidecar.name, "2"]);
  const url = "http://127.0.0.1:4151/mpub?topic=clicks";
  execFileSync("kubectl", [
    ...KUBECTL_FLAGS,
    "exec",
    sidecar.name,
    "-c",
    "app",
    "--",
    "wget",
    "-qO-",
    "--post-data",
    "a\nb",
    url,
  ]);
  await waitForValue(() => readCells("holder", "In flight"), ["2"]);
  await publishToHubsInTurn("clicks", BODIES.slice(0, 5));

  await navigate("topic?topic=clicks&channel=reports&tab=brokers");
  for (const [{ name }, expected] of [
    [hubs[0], ["3", "0"]],
    [hubs[1], ["2", "0"]],
    [sidecar, ["0", "2"]],
  ])
    await waitForValue(() => readCells(name, "Queued", "In flight"), expected);
  await navigate("");
  await waitForValue(
    () => readCells("clicks / reports", "Queued", "In flight", "Consumers"),
    ["5", "2", "1"],
  );
});

test("healthy: browses, redrives and rewinds across hubs", async (t) => {
  await publishToHubsInTurn("orders", BODIES);
  const ui = await openClusterUi(t, `${BILLING_PATH}&tab=messages&limit=25`);
  await ui.waitForBodies(BODIES.slice(0, 25));
  await ui.submitSearch({ Order: "newest" });
  await ui.waitForBodies(BODIES.toReversed().slice(0, 25));
  await ui.clickButton("Load more");
  await ui.waitForBodies(BODIES.toReversed());

  const failingBodies = new Set(["m0", "m1", "m2"]);
  const consumer = startConsumer(
    t,
    hubs[0],
    "orders",
    "billing",
    (body) => !failingBodies.delete(body),
  );
  await ui.clickLink("Dead letters 3");
  await waitForValue(async () => (await ui.listBodies()).sort(), ["m0", "m1", "m2"]);
  await ui.clickAndConfirm("Redrive all", "Redrive");
  await ui.waitForText("Redrove 3 messages.");
  await ui.waitForText("No dead letters found");
  await ui.navigate("");
  await waitForValue(async () => {
    const response = await fetch(`http://127.0.0.1:${ui.forward.port}/api/overview`);
    return (await response.json()).topics.orders.channels.billing.finished;
  }, BODIES.length);
  consumer.destroy();
  await waitForValue(
    () => ui.readCells("orders / billing", "Queued", "In flight", "Consumers"),
    ["0", "0", "0"],
  );

  await ui.navigate(`${BILLING_PATH}&tab=messages`);
  await ui.clickButton("Rewind");
  await ui.waitForText(/retains 30 messages, since .* This replays 30 messages/);
  await ui.confirmDialog("Rewind");
  await ui.waitForText("Rewound orders / billing by 30 messages.");
  await ui.waitForBodies(BODIES);
});

test("healthy: reports a dropped port-forward, and recovers with the next", async (t) => {
  const { page, dialog, forward, clickButton, confirmDialog, waitForText } = await openClusterUi(
    t,
    BILLING_PATH,
  );
  const banner = page.getByText("The server is not responding");
  await clickButton("Pause");
  await forward.stop();
  await clickButton("Pause", dialog);
  await waitForText("The server did not respond. The change may still take effect.");
  await banner.waitFor();

  await startPortForward(t, forward.port);
  await banner.waitFor({ state: "detached" });
  await confirmDialog("Pause");
  await page.getByRole("heading", { name: "paused" }).waitFor();
});

test("degraded: names the hub that is down, and still counts and lists its messages", async (t) => {
  const { page, navigate, readCells, waitForBodies } = await openClusterUi(t, "brokers");
  await waitForValue(
    () => readCells("1", "Leader", "In sync", "State"),
    ["hub 0", "hub 0", "degraded"],
  );
  await page.locator(".findings").getByText(/hub.1/).first().waitFor();
  await waitForValue(() => page.getByRole("cell", { name: hubs[1].name }).count(), 0);
  await navigate("");
  await waitForValue(() => readCells("orders / billing", "Queued"), ["30"]);
  await navigate(`${BILLING_PATH}&tab=messages`);
  await waitForBodies(BODIES);
});
