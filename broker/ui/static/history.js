// In-memory time series of the cluster and of each topic and channel, with one sample per poll.

/** @import { Cluster, QueueId } from "./api.js" */
import { formatQueueName, getAgeSeconds } from "./format.js";

/**
 * @typedef {{published: number, finished: number, requeued: number, timedOut: number}} Counters
 *   Cumulative message counts.
 */
/**
 * @typedef {Record<keyof Counters, number> & {time: number, depth: number, age: number}} Sample
 *   Each counter's rate per second (NaN until there are two snapshots), the depth, and the age of
 *   the oldest message in seconds.
 */

const MAX_SAMPLE_COUNT = 300;

/**
 * The number of polls over which a rate is averaged. Counters propagate to hubs and then to
 * discovery once a second, which causes jitter in a shorter window.
 */
const RATE_WINDOW_POLLS = 5;

const COUNTER_NAMES = /** @type {const} */ (["published", "finished", "requeued", "timedOut"]);

/** @type {Map<string, {samples: Sample[], snapshots: (Counters & {time: number})[]}>} */
let seriesByName = new Map();
let previousHubNames = "";

/** The `QueueId` of the time series that aggregates all topics. */
export const CLUSTER_TOTAL = { topic: "" };

/**
 * Returns the samples of `queue`, oldest first.
 * @param {QueueId} queue
 */
export const getSamples = (queue) => seriesByName.get(formatQueueName(queue))?.samples ?? [];

/**
 * Returns the newest sample of `queue`, which must be in the last recorded `Cluster`.
 * @param {QueueId} queue
 */
export const getLatestSample = (queue) => /** @type {Sample} */ (getSamples(queue).at(-1));

/**
 * Appends a sample to each time series, and removes the series of deleted topics and channels.
 * @param {Cluster} cluster
 */
export function recordSamples({ now, topics, brokers }) {
  // Counters are sums over hubs, so they jump when the set of hubs changes. Rates then restart.
  const hubNames = brokers.flatMap((broker) => (broker.is_hub ? [broker.name] : [])).join();
  const hasSameHubs = hubNames === previousHubNames;
  const previousSeriesByName = seriesByName;
  seriesByName = new Map();
  previousHubNames = hubNames;

  /** @param {string} name @param {Counters} counters @param {number} depth @param {number} age */
  function appendSample(name, counters, depth, age) {
    const series = previousSeriesByName.get(name) ?? { samples: [], snapshots: [] };
    const snapshots = hasSameHubs ? series.snapshots.slice(-RATE_WINDOW_POLLS) : [];
    const [baseline] = snapshots;
    const sample = { ...counters, time: now, depth, age };
    for (const counter of COUNTER_NAMES) {
      sample[counter] = baseline
        ? Math.max(0, counters[counter] - baseline[counter]) / getAgeSeconds(baseline.time, now)
        : NaN;
    }
    if (series.samples.push(sample) > MAX_SAMPLE_COUNT) series.samples.shift();
    seriesByName.set(name, {
      samples: series.samples,
      snapshots: [...snapshots, { ...counters, time: now }],
    });
    return sample;
  }

  const channels = [...topics.values()].flatMap((topic) => topic.channels);
  const deadLetterTopics = new Set(channels.map((channel) => channel.dead_letter_topic));
  const zeroCounters = { published: 0, finished: 0, requeued: 0, timedOut: 0 };
  const clusterSample = appendSample(CLUSTER_TOTAL.topic, zeroCounters, 0, 0);
  for (const topic of topics.values()) {
    const { published } = topic;
    const topicSample = appendSample(
      topic.topic,
      { ...zeroCounters, published },
      topic.depth,
      getAgeSeconds(topic.oldest, now),
    );
    for (const channel of topic.channels) {
      const { finished, requeued, timed_out: timedOut } = channel;
      const counters = { published, finished, requeued, timedOut };
      const channelSample = appendSample(
        formatQueueName(channel),
        counters,
        channel.depth,
        getAgeSeconds(channel.oldest, now),
      );
      mergeSample(topicSample, channelSample);
    }
    // Excludes dead-letter topics without channels: their messages would dominate the maximum age.
    if (topic.channels.length || !deadLetterTopics.has(topic.topic))
      mergeSample(clusterSample, topicSample);
    clusterSample.published += topicSample.published || 0;
  }
}

/** @param {Sample} total @param {Sample} sample */
function mergeSample(total, sample) {
  total.finished += sample.finished || 0;
  total.depth += sample.depth;
  total.age = Math.max(total.age, sample.age);
}
