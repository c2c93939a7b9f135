// Client for the server's JSON API, and the types that it returns.
// Timestamps are nanoseconds since the Unix epoch.

import { sendRequest } from "./request.js";

/** @typedef {{topic: string, channel?: string}} QueueId Identifies a topic, or one of its channels. */
/**
 * @typedef {object} Queue The fields that topics and channels have in common.
 * @property {string} topic
 * @property {string} [channel]
 * @property {{paused?: boolean, retention?: object} | null} declared The settings from its Topic or
 *   Channel resource, or null if it has no resource.
 * @property {boolean} paused
 * @property {number} depth The number of queued messages.
 * @property {number | null} oldest The timestamp of the oldest queued or in-flight message.
 */
/**
 * @typedef {Queue & {channel: string, dead_letter_topic: string | null, orphaned: boolean,
 *   in_flight: number, deferred: number, consumers: number, finished: number, requeued: number,
 *   timed_out: number, dead_letters: number, limited_by: FlowLimit | null,
 *   paused_topic_depth: number | null}} Channel A channel's stats, aggregated over all brokers.
 *   `paused_topic_depth` is the number of messages that its topic holds back, if that is paused.
 * @typedef {"rateLimit" | "maxInFlight"} FlowLimit A setting that keeps messages from consumers.
 */
/** @typedef {Channel & {priority_depths?: number[]}} PriorityChannel Has depths from priority 0 on. */
/**
 * @typedef {Queue & {brokers: number, published: number, retained: number,
 *   channels: Channel[]}} Topic A topic's stats, aggregated over all brokers.
 */
/**
 * @typedef {object} Broker A reachable nsqd process.
 * @property {string} name
 * @property {string} address
 * @property {number} http_port 0 if it has none.
 * @property {boolean} is_hub
 * @property {boolean} is_draining Whether it is shutting down or being decommissioned.
 * @property {{namespace: string, node: string | null} | null} pod_location Null outside Kubernetes.
 * @property {number} topics The number of topics.
 * @property {number} unfinished The number of queued, in-flight and deferred messages.
 * @property {number} disk_used In bytes.
 * @property {number | null} disk_limit In bytes.
 */
/**
 * @typedef {object} Shard A replicated partition of the hubs' messages. Hubs are ordinals.
 * @property {number} shard
 * @property {number | null} live_leader The reachable hub that serves the shard.
 * @property {number[]} desired_hubs The hubs that should have a replica.
 * @property {{hub: number, is_in_sync: boolean, lag_bytes: number | null}[]} replicas The replicas
 *   on reachable hubs.
 */
/**
 * @typedef {{name: string, now: number, brokers: Broker[], shards: Shard[],
 *   topics: Map<string, Topic>}} Cluster
 *   A snapshot of the cluster at the server time `now`. A standalone broker has no shards.
 */
/**
 * @typedef {{channel: string | null, client_id: string, hostname: string, user_agent: string,
 *   address: string, connected: number, tls: boolean, ready: number, in_flight: number,
 *   finished: number, requeued: number, published: number}} Client
 *   A TCP connection: a consumer of `channel`, or a producer if `channel` is null.
 */
/**
 * @typedef {{name: string, depth: number, in_flight?: number, oldest?: number}} QueueStats
 *   The stats of a topic or channel at one broker.
 */
/**
 * @typedef {{broker: string, stats: QueueStats & {channels: QueueStats[]},
 *   clients: Client[] | null}} BrokerTopic
 *   A topic at one broker. `clients` is null if the broker did not respond.
 */
/**
 * @typedef {{topic: string, channel: string, id: string, attempts: number, cause?: string,
 *   client?: {client_id: string, hostname: string, address: string, broker: string}}} Origin
 *   Where a dead letter failed, and how its last attempt ended.
 */
/**
 * @typedef {{id: string, timestamp: number, attempts: number, state?: string, blocking?: boolean,
 *   deferred_until?: number, body?: string, body_base64?: string, origin?: Origin}} Message
 *   A stored message. Only a dead letter has an `origin`.
 */

/**
 * @typedef {object} Finding A result of the server's diagnosis.
 * @property {string} code Its stable name, such as `NoConsumer`.
 * @property {"error" | "warning" | "note"} severity
 * @property {string} [topic]
 * @property {string} [channel]
 * @property {string} [broker]
 * @property {number} [shard]
 * @property {number} [since]
 * @property {string} problem A sentence without a capital letter or a period.
 * @property {string} fix
 * @property {string} [command]
 */
/** @typedef {{findings: Finding[], omitted_count: number}} Diagnosis Most severe first. */
/**
 * @typedef {{count: number, retained: number, oldest: number | null}} RewindPreview How many
 *   messages a rewind adds, how many the topic retains, and the timestamp of the first of those.
 */

/**
 * Fetches the brokers, shards, topics and channels of the cluster.
 * @returns {Promise<Cluster>}
 */
export async function fetchCluster() {
  const overview = await sendRequest("GET", "overview", {});
  const topics = new Map();
  for (const [topic, topicStats] of Object.entries(overview.topics)) {
    const channels = Object.entries(topicStats.channels).map(([channel, channelStats]) => ({
      ...channelStats,
      topic,
      channel,
      paused_topic_depth: topicStats.paused ? topicStats.depth : null,
    }));
    topics.set(topic, { ...topicStats, topic, channels });
  }
  const brokers = overview.brokers.map(parseBroker);
  // A shard that a scale-down has removed has no desired hubs.
  const shards = overview.shards.filter((/** @type {Shard} */ shard) => shard.desired_hubs.length);
  return { name: overview.name, now: overview.now, brokers, shards, topics };
}

/**
 * @param {any} json An element of `brokers` in the response of `api/overview`.
 * @returns {Broker}
 */
function parseBroker({ leaving, place, ...otherFields }) {
  return { ...otherFields, is_draining: leaving, pod_location: place };
}

/**
 * Fetches the stats and clients of `topic` at each broker.
 * @param {string} topic
 * @returns {Promise<BrokerTopic[]>}
 */
export async function fetchBrokerTopics(topic) {
  /** @type {any[]} */
  const entries = await sendRequest("GET", "topic", { topic });
  return entries.map(({ broker, held: stats, clients }) => ({ broker, stats, clients }));
}

/**
 * Fetches the findings of the cluster, or only those that affect `topic`.
 * @param {string} [topic]
 * @returns {Promise<Diagnosis>}
 */
export const fetchDiagnosis = (topic) => sendRequest("GET", "findings", { topic });

/**
 * Creates, deletes, empties, pauses or unpauses a topic or channel.
 * @param {string} action
 * @param {QueueId} queue
 */
export const sendChange = (action, { topic, channel }) =>
  sendRequest("POST", "change", { action, topic, channel });

/**
 * Returns the stats of a topic or channel, or undefined if `cluster` does not have it.
 * @param {Cluster | undefined} cluster
 * @param {QueueId} queue
 */
export function findQueue(cluster, { topic, channel }) {
  const stats = cluster?.topics.get(topic);
  return channel ? stats?.channels.find((candidate) => candidate.channel === channel) : stats;
}
