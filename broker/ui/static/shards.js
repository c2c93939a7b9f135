// The table of a replicated cluster's shards.

/** @import { Diagnosis, Shard } from "./api.js" */
import { createElement } from "./dom.js";
import { formatBytes } from "./format.js";
import { renderTable } from "./table.js";
import { renderEmptyState } from "./widgets.js";

/** @type {Record<string, string>} By the code of a finding. */
const STATE_LABELS = {
  NoLeader: "no leader",
  LeaderPending: "leader pending",
  NoQuorum: "no quorum",
  UnderReplicated: "degraded",
  ReplicaFailed: "degraded",
};

/**
 * Returns the reachable hubs that have every committed write. A hub that does not support
 * replication leads without reporting a replica.
 * @param {Shard} shard
 */
function listInSyncHubs({ replicas, live_leader }) {
  const hubs = replicas.filter((replica) => replica.is_in_sync).map((replica) => replica.hub);
  return hubs.length || live_leader === null ? hubs : [live_leader];
}

/** @param {number[]} hubs */
const formatHubs = (hubs) => hubs.map((hub) => `hub ${hub}`).join(", ") || "–";

/** @param {Shard} shard */
const getMaxLagBytes = ({ replicas }) =>
  Math.max(0, ...replicas.map((replica) => replica.lag_bytes ?? 0));

/** @param {Shard} shard @param {Diagnosis | Error | undefined} diagnosis */
function getShardState({ shard }, diagnosis) {
  // Without the records, the server does not classify the shards.
  if (
    !diagnosis ||
    diagnosis instanceof Error ||
    diagnosis.findings.some(({ code }) => code === "RecordsLost")
  )
    return { label: "unknown", severity: "warning" };
  const finding = diagnosis.findings.find(
    (finding) => finding.shard === shard && finding.code in STATE_LABELS,
  );
  return finding
    ? { label: STATE_LABELS[finding.code], severity: finding.severity }
    : { label: "in sync", severity: "info" };
}

/**
 * Renders a table of `shards`, with their leaders, in-sync hubs and lag.
 * @param {Shard[]} shards
 * @param {Diagnosis | Error} [diagnosis]
 */
export const renderShardTable = (shards, diagnosis) =>
  renderTable({
    title: "Shards",
    rows: shards,
    emptyState: renderEmptyState("No shards", "Discovery has not read the shards' records."),
    columns: [
      {
        title: "Shard",
        getValue: (shard) => String(shard.shard),
        renderCell: (shard) => createElement("strong", {}, String(shard.shard)),
      },
      {
        title: "Leader",
        getValue: ({ live_leader }) => formatHubs(live_leader === null ? [] : [live_leader]),
      },
      { title: "In sync", getValue: (shard) => formatHubs(listInSyncHubs(shard)) },
      {
        title: "State",
        getValue: (shard) => getShardState(shard, diagnosis).label,
        renderCell: (shard) => {
          const { label, severity } = getShardState(shard, diagnosis);
          return createElement(`span.badge.${severity}`, {}, label);
        },
      },
      {
        title: "Lag",
        getValue: getMaxLagBytes,
        renderCell: (shard) => formatBytes(getMaxLagBytes(shard)),
      },
    ],
  });
