// The Empty and Delete buttons of a topic or channel, which count the messages that they discard.

/** @import { Channel, Cluster, QueueId, Topic } from "./api.js" */
import { fetchCluster, findQueue, sendChange } from "./api.js";
import { renderActionButton, showDialog } from "./dialog.js";
import { createElement } from "./dom.js";
import { formatQueueName, pluralize } from "./format.js";
import { serverState } from "./poll.js";
import { buildPageUrl } from "./router.js";

const listFormat = new Intl.ListFormat("en");

/** @param {Channel[]} channels */
const countUnfinished = (channels) =>
  channels.reduce((sum, { depth, in_flight, deferred }) => sum + depth + in_flight + deferred, 0);

/**
 * Describes the messages of `queue`, such as `3 queued messages and 1 deferred message`. Returns an
 * empty string if it has none.
 * @param {Topic | Channel | undefined} queue
 * @param {boolean} includesChannels Whether to count the messages in the channels of a topic.
 */
function describeMessages(queue, includesChannels) {
  if (!queue) return "";
  const isTopic = "channels" in queue;
  const channels = isTopic ? queue.channels.filter(() => includesChannels) : [queue];
  const sumField = (/** @type {"depth" | "in_flight" | "deferred"} */ field) =>
    channels.reduce((sum, channel) => sum + channel[field], 0);
  const counts = {
    queued: sumField("depth") + (isTopic ? queue.depth : 0),
    "in-flight": sumField("in_flight"),
    deferred: sumField("deferred"),
    retained: isTopic ? queue.retained : 0,
  };
  const nonzeroCounts = Object.entries(counts).filter(([, count]) => count);
  return listFormat.format(
    nonzeroCounts.map(([state, count]) => pluralize(count, `${state} message`)),
  );
}

/**
 * Describes the messages that remain after `queue` is emptied, although its page shows them.
 * @param {Topic | Channel | undefined} queue
 * @param {boolean} includesChannels
 */
function describeRemainder(queue, includesChannels) {
  if (!queue || includesChannels) return "";
  const [subject, count] =
    "channels" in queue
      ? ["Its channels keep", countUnfinished(queue.channels)]
      : ["Its paused topic keeps", queue.paused_topic_depth];
  return count ? ` ${subject} ${pluralize(count, "message")}.` : "";
}

/**
 * Warns that the counts are too low while a shard has no leader.
 * @param {Cluster | undefined} cluster
 */
function describeUncountedShards(cluster) {
  const count = cluster?.shards.filter((shard) => shard.live_leader === null).length;
  return count
    ? ` The messages of ${pluralize(count, "shard")} without a leader are not counted, and are discarded too.`
    : "";
}

/**
 * Describes what is discarded with `queueId` and what remains, as of the snapshot `cluster`.
 * @param {Cluster | undefined} cluster
 * @param {QueueId} queueId
 * @param {string} verb
 * @param {boolean} includesChannels
 */
function describeEffect(cluster, queueId, verb, includesChannels) {
  const queue = findQueue(cluster, queueId);
  const messages = describeMessages(queue, includesChannels);
  const shardsNote = describeUncountedShards(cluster);
  return {
    text: `${verb} ${messages || "no message"}.${describeRemainder(queue, includesChannels)}${shardsNote}`,
    isBlocked: !messages && !shardsNote,
  };
}

/**
 * Renders the Empty button of a topic or channel.
 * @param {Topic | Channel} queue
 */
export function renderEmptyButton(queue) {
  const checkbox = createElement("input", { type: "checkbox", name: "channels" });
  const hasChannels = "channels" in queue && queue.channels.length > 0;
  return renderActionButton("Empty", false, () =>
    showDialog({
      title: `Empty ${formatQueueName(queue)}?`,
      description: "This cannot be undone.",
      confirmLabel: "Empty",
      isDestructive: true,
      fields: hasChannels
        ? [createElement("label.checkbox", {}, checkbox, "Empty its channels too")]
        : [],
      buildPreview: ({ channels }) =>
        describeEffect(serverState.cluster, queue, "This discards", Boolean(channels)),
      onConfirm: async ({ channels }) => {
        const cluster = await fetchCluster();
        const emptiedChannels = channels ? cluster.topics.get(queue.topic)?.channels : undefined;
        for (const target of [queue, ...(emptiedChannels ?? [])]) await sendChange("empty", target);
        return describeEffect(cluster, queue, "Discarded", Boolean(channels)).text;
      },
    }),
  );
}

/**
 * Renders the Delete button of a topic or channel.
 * @param {Topic | Channel} queue
 */
export function renderDeleteButton(queue) {
  const isTopic = "channels" in queue;
  const disabledReason = queue.declared
    ? `A ${isTopic ? "Topic" : "Channel"} resource declares this. Delete the resource instead.`
    : isTopic &&
      queue.channels.some((channel) => channel.declared) &&
      "Channel resources declare its channels. Delete those first.";
  return renderActionButton("Delete", disabledReason, () =>
    showDialog({
      title: `Delete ${formatQueueName(queue)}?`,
      description: `This ${isTopic ? "deletes its channels, " : ""}disconnects its consumers, and cannot be undone.`,
      confirmLabel: "Delete",
      isDestructive: true,
      buildPreview: () => ({
        text: describeEffect(serverState.cluster, queue, "This discards", true).text,
      }),
      onConfirm: async () => {
        await sendChange("delete", queue);
        return `Deleted ${formatQueueName(queue)}.`;
      },
      buildNextUrl: () =>
        isTopic ? buildPageUrl("topics") : buildPageUrl("topic", { topic: queue.topic }),
    }),
  );
}
