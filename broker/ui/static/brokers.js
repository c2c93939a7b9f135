// The Brokers page.

/** @import { Broker, Cluster, Diagnosis } from "./api.js" */
import { createElement } from "./dom.js";
import { renderFindings } from "./findings.js";
import { formatBytes } from "./format.js";
import { renderShardTable } from "./shards.js";
import { renderTable } from "./table.js";
import { renderEmptyState, renderPageHeader } from "./widgets.js";

/** The usage from which the meter changes color. Publishes can be rejected from 0.8 of the limit. */
const DISK_WARNING_RATIO = 0.6;

/** @param {Broker} broker */
const renderDiskUsage = ({ disk_used: usedBytes, disk_limit: maxBytes }) =>
  maxBytes
    ? [
        `${formatBytes(usedBytes)} of ${formatBytes(maxBytes)}`,
        createElement("meter", {
          value: usedBytes,
          max: maxBytes,
          high: DISK_WARNING_RATIO * maxBytes,
          optimum: 0,
          "aria-label": "Disk usage",
        }),
      ]
    : formatBytes(usedBytes);

/**
 * Renders the brokers' findings, a table of all reachable brokers, and one of the shards.
 * @param {Cluster} cluster
 * @param {Diagnosis | Error} [diagnosis]
 */
export const renderBrokersPage = (cluster, diagnosis) => [
  renderPageHeader(
    "Brokers",
    "A sidecar accepts its pod's messages, and hands off to a hub those that it cannot deliver.",
  ),
  renderFindings(diagnosis, cluster.now, ({ topic }) => !topic),
  renderTable({
    title: "Brokers",
    rows: cluster.brokers,
    defaultSortColumn: "Role",
    emptyState: renderEmptyState(
      "No broker is reachable",
      "To find the cause, run:",
      "kubectl describe nsqcluster",
    ),
    columns: [
      {
        title: "Pod",
        getValue: (broker) => broker.name,
        renderCell: (broker) => [
          createElement("strong", {}, broker.name),
          broker.is_draining && createElement("span.badge.warning", {}, "draining"),
        ],
      },
      {
        title: "Role",
        getValue: (broker) =>
          broker.is_hub ? "hub" : broker.pod_location ? "sidecar" : "standalone",
      },
      { title: "Namespace", getValue: (broker) => broker.pod_location?.namespace ?? "–" },
      { title: "Node", getValue: (broker) => broker.pod_location?.node ?? "–" },
      { title: "Address", getValue: (broker) => broker.address },
      { title: "Topics", getValue: (broker) => broker.topics },
      { title: "Unfinished", getValue: (broker) => broker.unfinished },
      { title: "Disk", getValue: (broker) => broker.disk_used, renderCell: renderDiskUsage },
    ],
  }),
  ...(cluster.shards.length ? [renderShardTable(cluster.shards, diagnosis)] : []),
];
