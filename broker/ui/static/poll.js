// Polls the server, and holds its most recent responses.

/** @import { BrokerTopic, Cluster, Diagnosis } from "./api.js" */
import { fetchBrokerTopics, fetchCluster, fetchDiagnosis } from "./api.js";
import { requestRender } from "./dom.js";
import { recordSamples } from "./history.js";
import { parseRoute } from "./router.js";

const POLL_INTERVAL_MS = 2000;

/**
 * `topicDetails` is fetched only for the topic in the URL, and `diagnosis` only on other pages.
 * @type {{cluster?: Cluster, isDisconnected: boolean, diagnosis?: Diagnosis | Error,
 *   topicDetails?: {topic: string, diagnosis: Diagnosis | Error, brokerTopics?: BrokerTopic[]}}}
 */
export const serverState = { isDisconnected: false };
let latestPollId = 0;

/** Updates `serverState` and schedules the next poll. A newer call supersedes this one. */
export async function pollServer() {
  const pollId = ++latestPollId;
  const { topic } = parseRoute().params;
  const [cluster, diagnosis] = await Promise.all([
    fetchCluster().catch(() => undefined),
    fetchDiagnosis(topic).catch((/** @type {Error} */ error) => error),
  ]);
  if (pollId !== latestPollId) return;
  serverState.isDisconnected = !cluster;
  if (cluster) {
    recordSamples((serverState.cluster = cluster));
    if (topic) await updateTopicDetails(topic, diagnosis);
    else serverState.diagnosis = diagnosis;
  }
  requestRender();
  setTimeout(() => pollId === latestPollId && pollServer(), POLL_INTERVAL_MS);
}

/** @param {string} topic @param {Diagnosis | Error} diagnosis */
async function updateTopicDetails(topic, diagnosis) {
  if (serverState.topicDetails?.topic !== topic) serverState.topicDetails = { topic, diagnosis };
  const details = Object.assign(serverState.topicDetails, { diagnosis });
  // The brokers may respond slowly.
  requestRender();
  details.brokerTopics = await fetchBrokerTopics(topic).catch(() => undefined);
}
