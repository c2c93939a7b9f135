// The Overview and Topics pages.

/** @import { Channel, Cluster, Diagnosis } from "./api.js" */
import { renderCreateButton } from "./actions.js";
import { renderCharts } from "./chart.js";
import { createElement } from "./dom.js";
import { renderFindings } from "./findings.js";
import { formatDuration, formatQueueName, formatRate, pluralize } from "./format.js";
import { CLUSTER_TOTAL, getLatestSample } from "./history.js";
import { renderTable } from "./table.js";
import { renderBadges, renderEmptyState, renderPageHeader, renderQueueLink } from "./widgets.js";

/** An age above this is highlighted. */
const LAG_THRESHOLD_SECONDS = 60;
/** The notes that the Overview shows too, since its table of channels omits a topic's own messages. */
const TOPIC_BACKLOG_CODES = ["TopicPaused", "NoChannel"];

/** @param {Cluster} cluster */
function buildPublishCommand({ name, brokers }) {
  const standalone = brokers.find((broker) => !broker.pod_location);
  if (!standalone) {
    const [namespace, cluster] = name.split("/");
    return `echo hello | kubectl nsq publish -n ${namespace} --cluster ${cluster} --topic orders`;
  }
  const { address, http_port } = standalone;
  return http_port
    ? `curl -d hello 'http://${address.replace(/\d+$/, String(http_port))}/pub?topic=orders'`
    : undefined;
}

/** @param {Cluster} cluster */
const renderNoTopics = (cluster) =>
  renderEmptyState(
    "No topics yet",
    "Declare a Topic resource, create a topic here, or publish a message.",
    buildPublishCommand(cluster),
  );

/**
 * Renders a message age, highlighted if it exceeds `LAG_THRESHOLD_SECONDS`.
 * @param {number} seconds
 */
export const renderAge = (seconds) =>
  createElement(
    seconds > LAG_THRESHOLD_SECONDS ? "span.lagging" : "span",
    {},
    seconds ? formatDuration(seconds) : "–",
  );

/**
 * Renders a table of `channels`, sorted by the age of their oldest message.
 * @param {Channel[]} channels
 * @param {(channel: Channel) => string} formatName Returns the text of the Channel column.
 */
export const renderChannelTable = (channels, formatName) =>
  renderTable({
    title: "Channels",
    rows: channels,
    defaultSortColumn: "Oldest",
    emptyState: renderEmptyState(
      "No channels yet",
      "A channel is created when a consumer subscribes. Until then the topic queues its messages.",
    ),
    columns: [
      {
        title: "Channel",
        getValue: formatName,
        renderCell: (channel) => [
          renderQueueLink(channel, formatName(channel)),
          ...renderBadges(channel),
        ],
      },
      {
        title: "Oldest",
        getValue: (channel) => getLatestSample(channel).age,
        renderCell: (channel) => renderAge(getLatestSample(channel).age),
      },
      { title: "Queued", getValue: (channel) => channel.depth },
      { title: "In flight", getValue: (channel) => channel.in_flight },
      { title: "Deferred", getValue: (channel) => channel.deferred },
      {
        title: "Finished",
        getValue: (channel) => getLatestSample(channel).finished,
        renderCell: (channel) => formatRate(getLatestSample(channel).finished),
      },
      {
        title: "Requeued",
        getValue: (channel) => getLatestSample(channel).requeued,
        renderCell: (channel) => formatRate(getLatestSample(channel).requeued),
      },
      { title: "Consumers", getValue: (channel) => channel.consumers },
    ],
  });

/**
 * Renders the cluster's charts, its errors and warnings, and a table of all channels.
 * @param {Cluster} cluster
 * @param {Diagnosis | Error} [diagnosis]
 */
export function renderOverviewPage(cluster, diagnosis) {
  const topics = [...cluster.topics.values()];
  const channels = topics.flatMap((topic) => topic.channels);
  const subtitle = [
    pluralize(topics.length, "topic"),
    pluralize(channels.length, "channel"),
    pluralize(cluster.brokers.length, "broker"),
  ].join(" · ");
  return [
    renderPageHeader("Overview", subtitle, renderCreateButton()),
    renderCharts(CLUSTER_TOTAL),
    renderFindings(
      diagnosis,
      cluster.now,
      ({ severity, code }) => severity !== "note" || TOPIC_BACKLOG_CODES.includes(code),
    ),
    topics.length
      ? renderChannelTable(channels, formatQueueName)
      : createElement("section.card", {}, renderNoTopics(cluster)),
  ];
}

/**
 * Renders a table of all topics.
 * @param {Cluster} cluster
 */
export const renderTopicListPage = (cluster) => [
  renderPageHeader(
    "Topics",
    "Each channel of a topic receives a copy of every message.",
    renderCreateButton(),
  ),
  renderTable({
    title: "Topics",
    rows: [...cluster.topics.values()],
    emptyState: renderNoTopics(cluster),
    columns: [
      {
        title: "Topic",
        getValue: formatQueueName,
        renderCell: (topic) => [renderQueueLink(topic, topic.topic), ...renderBadges(topic)],
      },
      {
        title: "Oldest",
        getValue: (topic) => getLatestSample(topic).age,
        renderCell: (topic) => renderAge(getLatestSample(topic).age),
      },
      { title: "Queued", getValue: (topic) => getLatestSample(topic).depth },
      {
        title: "Published",
        getValue: (topic) => getLatestSample(topic).published,
        renderCell: (topic) => formatRate(getLatestSample(topic).published),
      },
      { title: "Channels", getValue: (topic) => topic.channels.length },
      { title: "Brokers", getValue: (topic) => topic.brokers },
    ],
  }),
];
