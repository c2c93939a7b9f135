// The contents of the Consumers, Producers, Brokers and Settings tabs of a topic or channel page.

/** @import { Client, Queue } from "./api.js" */
/** @import { Column } from "./table.js" */
/** @import { PageContext } from "./topic.js" */
import { createElement } from "./dom.js";
import { formatBytes, formatDuration, getAgeSeconds, pluralize } from "./format.js";
import { renderAge } from "./overview.js";
import { renderTable } from "./table.js";
import { renderEmptyState } from "./widgets.js";

/**
 * Returns a placeholder while `brokerTopics` is loading. Otherwise returns `table`, with a note
 * appended if some of the topic's brokers were not queried or did not respond.
 * @param {PageContext} context
 * @param {Element} table
 */
function addLoadingStatus({ topic, brokerTopics }, table) {
  const responseCount = brokerTopics?.filter(({ clients }) => clients).length;
  if (responseCount === undefined)
    return createElement("section.card", {}, renderEmptyState("Querying the brokers…", ""));
  if (responseCount < topic.brokers)
    table.append(
      createElement(
        "p.toolbar.muted",
        {},
        `Responses from ${responseCount} of ${pluralize(topic.brokers, "broker")}. Hubs are queried first, then the sidecars with the largest backlogs.`,
      ),
    );
  return table;
}

/**
 * Renders the consumers of `channel`, or the topic's producers if `channel` is null.
 * @param {PageContext} context
 * @param {string | null} channel
 */
export function renderClientTable(context, channel) {
  const rows = (context.brokerTopics ?? []).flatMap(({ broker, clients }) =>
    (clients ?? [])
      .filter((client) => client.channel === channel)
      .map((client) => ({ ...client, broker })),
  );
  const getConnectionAge = (/** @type {Client} */ client) =>
    getAgeSeconds(client.connected, context.cluster.now);
  /** @type {Column<Client>[]} */
  const statsColumns = channel
    ? [
        { title: "Ready for", getValue: (client) => client.ready },
        { title: "In flight", getValue: (client) => client.in_flight },
        { title: "Finished", getValue: (client) => client.finished },
        { title: "Requeued", getValue: (client) => client.requeued },
      ]
    : [{ title: "Published", getValue: (client) => client.published }];
  return addLoadingStatus(
    context,
    renderTable({
      title: "Connections",
      rows,
      emptyState: channel
        ? renderEmptyState(
            "No consumer is connected",
            "Check that the consumer's pods are running and use this cluster's lookup address.",
          )
        : renderEmptyState(
            "No producer is connected",
            "Producers that publish over HTTP are not listed.",
          ),
      columns: [
        {
          title: "Client",
          getValue: (client) => `${client.client_id} ${client.hostname} ${client.user_agent}`,
          renderCell: (client) => [
            createElement("strong", { title: client.hostname }, client.client_id),
            client.tls && createElement("span.badge", {}, "TLS"),
            createElement("div.muted", {}, client.user_agent),
          ],
        },
        { title: "Address", getValue: (client) => client.address },
        { title: "Broker", getValue: (client) => client.broker },
        ...statsColumns,
        {
          title: "Connected",
          getValue: getConnectionAge,
          renderCell: (client) => formatDuration(getConnectionAge(client)),
        },
      ],
    }),
  );
}

/**
 * Renders the stats of `queue` at each broker. Those of a topic include its channels.
 * @param {PageContext} context
 * @param {Queue} queue
 */
export function renderBrokerTable(context, { channel }) {
  const rows = (context.brokerTopics ?? []).map(({ broker, stats }) => ({
    broker,
    queues: channel
      ? stats.channels.filter(({ name }) => name === channel)
      : [stats, ...stats.channels],
  }));
  const getMaxAge = (/** @type {typeof rows[0]} */ { queues }) =>
    Math.max(0, ...queues.map(({ oldest }) => getAgeSeconds(oldest, context.cluster.now)));
  return addLoadingStatus(
    context,
    renderTable({
      title: "Brokers",
      rows,
      defaultSortColumn: "Queued",
      emptyState: renderEmptyState(
        "No broker has this yet",
        "It is declared, and the hubs will create it shortly.",
      ),
      columns: [
        { title: "Broker", getValue: (row) => row.broker },
        { title: "Oldest", getValue: getMaxAge, renderCell: (row) => renderAge(getMaxAge(row)) },
        {
          title: "Queued",
          getValue: ({ queues }) => queues.reduce((sum, stats) => sum + stats.depth, 0),
        },
        {
          title: "In flight",
          getValue: ({ queues }) => queues.reduce((sum, stats) => sum + (stats.in_flight ?? 0), 0),
        },
      ],
    }),
  );
}

/** @param {string} name @param {unknown} value */
const formatSetting = (name, value) =>
  name === "maxSize" && typeof value === "number" ? formatBytes(value) : value;

/**
 * Renders the settings from the Topic or Channel resource of `queue`.
 * @param {Queue} queue
 */
export function renderSettings({ declared, channel }) {
  const resourceKind = channel ? "Channel" : "Topic";
  return createElement(
    "section.card",
    {},
    declared
      ? [
          createElement(
            "p.toolbar.muted",
            {},
            `A ${resourceKind} resource declares these settings. Change them there.`,
          ),
          createElement("pre.settings", {}, JSON.stringify(declared, formatSetting, 2)),
        ]
      : renderEmptyState(
          "Default settings",
          `No resource declares it. To change its settings, apply a ${resourceKind} resource with this name. Its messages are preserved.`,
        ),
  );
}
