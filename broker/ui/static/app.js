// Entry point: renders the page that the URL names, and connects the events.

/** @import { Cluster } from "./api.js" */
import { renderBrokersPage } from "./brokers.js";
import { createElement, getElementById } from "./dom.js";
import { formatTime } from "./format.js";
import { renderOverviewPage, renderTopicListPage } from "./overview.js";
import { patchChildren } from "./patch.js";
import { pollServer, serverState } from "./poll.js";
import { buildPageUrl, parseRoute, preserveScrollPosition } from "./router.js";
import { renderTopicPage } from "./topic.js";
import { renderEmptyState } from "./widgets.js";

const SECTION_LABELS = { "": "Overview", topics: "Topics", brokers: "Brokers" };

let renderedPageKey = "";
let isRenderScheduled = false;

function toggleTheme() {
  const isDark = getComputedStyle(document.documentElement).getPropertyValue("--theme") === "dark";
  localStorage.theme = document.documentElement.dataset.theme = isDark ? "light" : "dark";
}

/** @param {string} page */
function renderNavbar(page) {
  const activeSection = page === "topic" ? "topics" : page;
  return createElement(
    "div",
    {},
    createElement(
      "a.brand",
      { href: buildPageUrl("") },
      createElement("img", { src: "icon.svg", alt: "" }),
      "kube-nsq",
    ),
    createElement(
      "nav.tabs",
      { "aria-label": "Main" },
      Object.entries(SECTION_LABELS).map(([name, label]) =>
        createElement(
          "a",
          { href: buildPageUrl(name), "aria-current": name === activeSection && "page" },
          label,
        ),
      ),
    ),
    createElement(
      serverState.isDisconnected ? "span.connection-status.error" : "span.connection-status",
      {},
      serverState.cluster?.name,
    ),
    createElement(
      "button",
      {
        onclick: toggleTheme,
        "aria-label": "Switch between light and dark",
        title: "Light or dark",
      },
      createElement("span.theme-icon"),
    ),
  );
}

function renderOutageBanner() {
  const { cluster, isDisconnected } = serverState;
  const lastUpdateText = cluster ? ` Last updated: ${formatTime(cluster.now)}.` : "";
  return (
    isDisconnected &&
    createElement(
      "p",
      {},
      `The server is not responding. Check that it and the port-forward are running.${lastUpdateText}`,
    )
  );
}

/** @param {Cluster} cluster @param {ReturnType<typeof parseRoute>} route */
function renderContent(cluster, { page, params }) {
  const { diagnosis, topicDetails } = serverState;
  if (page === "topics") return renderTopicListPage(cluster);
  if (page === "brokers") return renderBrokersPage(cluster, diagnosis);
  if (page !== "topic") return renderOverviewPage(cluster, diagnosis);
  return renderTopicPage(cluster, params, topicDetails?.topic === params.topic ? topicDetails : {});
}

function updateDocument() {
  const { page, params } = parseRoute();
  const { cluster } = serverState;
  const mainElement = getElementById("page");
  // Navigation to another page resets the DOM, focus and scroll position. A tab change does not.
  const pageKey = [page, params.topic, params.channel].join();
  if (pageKey !== renderedPageKey) {
    mainElement.replaceChildren();
    if (renderedPageKey) mainElement.focus({ preventScroll: true });
    scrollTo(0, 0);
    renderedPageKey = pageKey;
  }
  patchChildren(getElementById("navbar"), renderNavbar(page));
  patchChildren(getElementById("outage-banner"), renderOutageBanner());
  patchChildren(
    mainElement,
    cluster ? renderContent(cluster, { page, params }) : renderEmptyState("Connecting…", ""),
  );
  const activeTab =
    mainElement.querySelector("[aria-current]") ?? document.querySelector("[aria-current]");
  const titleParts = [params.channel, params.topic, activeTab?.firstChild?.textContent];
  document.title = [...titleParts, cluster?.name, "kube-nsq"].filter(Boolean).join(" · ");
}

function renderPage() {
  isRenderScheduled = false;
  preserveScrollPosition(updateDocument);
}

addEventListener("render", () => {
  if (!isRenderScheduled) requestAnimationFrame(renderPage);
  isRenderScheduled = true;
});
addEventListener("mutation", pollServer);
addEventListener("hashchange", () => {
  renderPage();
  // The default values of a form are those in the URL.
  for (const form of getElementById("page").querySelectorAll("form")) form.reset();
  pollServer();
});
addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target instanceof HTMLInputElement) return;
  event.preventDefault();
  /** @type {HTMLElement | null} */ (document.querySelector("main input[type=search]"))?.focus();
});

if (localStorage.theme) document.documentElement.dataset.theme = localStorage.theme;
renderPage();
pollServer();
