// The detail pages of a topic and of a channel.

/** @import { BrokerTopic, Channel, Cluster, Diagnosis, Queue, Topic } from "./api.js" */
/** @import { Children } from "./dom.js" */
import { renderCreateButton, renderPauseButton } from "./actions.js";
import { renderCharts } from "./chart.js";
import { renderDeleteButton, renderEmptyButton } from "./discard.js";
import { createElement } from "./dom.js";
import { renderFindings } from "./findings.js";
import { formatCount, formatQueueName, pluralize } from "./format.js";
import { renderMessageBrowser } from "./messages.js";
import { renderChannelTable } from "./overview.js";
import { renderPriorityTable } from "./priorities.js";
import { renderRewindButton } from "./replay.js";
import { buildPageUrl } from "./router.js";
import { renderBrokerTable, renderClientTable, renderSettings } from "./tabs.js";
import { renderBadges, renderEmptyState, renderPageHeader, renderQueueLink } from "./widgets.js";

/** @typedef {Record<string, [label: Children, renderContent: () => Element]>} Tabs Keyed by the URL's `tab`. */
/** @typedef {{brokerTopics?: BrokerTopic[], diagnosis?: Diagnosis | Error}} TopicDetails */
/** @typedef {TopicDetails & {cluster: Cluster, topic: Topic, params: Record<string, string>}} PageContext */

/** @param {Channel} channel */
const listChannelStats = ({ depth, in_flight, deferred, finished, requeued, timed_out }) => [
  depth,
  in_flight,
  deferred,
  finished,
  requeued,
  timed_out,
];

/** @param {Topic} topic */
const listTopicStats = ({ depth, published, retained, channels }) => [
  depth,
  published,
  retained,
  channels.map(listChannelStats),
];

/** @param {Topic | Channel} queue */
const renderQueueButtons = (queue) => [
  renderPauseButton(queue),
  renderEmptyButton(queue),
  renderDeleteButton(queue),
];

/**
 * Renders the page of `params.topic`, or of its channel `params.channel` if that is set.
 * @param {Cluster} cluster
 * @param {Record<string, string>} params
 * @param {TopicDetails} details Empty until they have been fetched.
 */
export function renderTopicPage(cluster, params, details) {
  const topic = cluster.topics.get(params.topic ?? "");
  const channel = topic?.channels.find(({ channel }) => channel === params.channel);
  if (!topic || (params.channel && !channel)) {
    const queueName = formatQueueName({ topic: params.topic ?? "", channel: params.channel });
    return [
      createElement(
        "section.card",
        {},
        renderEmptyState(
          `No broker has ${queueName}`,
          "If it was just created, it will appear shortly.",
        ),
      ),
    ];
  }
  const context = { ...details, cluster, topic, params };
  return channel ? renderChannelDetails(context, channel) : renderTopicDetails(context);
}

/** @param {PageContext} context */
function renderTopicDetails(context) {
  const { cluster, topic, params, diagnosis } = context;
  const subtitle = `Topic · ${pluralize(topic.channels.length, "channel")} · ${pluralize(topic.brokers, "broker")}`;
  return [
    renderPageHeader(
      [topic.topic, ...renderBadges(topic)],
      subtitle,
      renderQueueButtons(topic),
      renderCreateButton(topic.topic),
    ),
    renderCharts(topic),
    renderFindings(diagnosis, cluster.now, () => true),
    ...renderTabs(context, topic, {
      channels: ["Channels", () => renderChannelTable(topic.channels, ({ channel }) => channel)],
      messages: [
        "Messages",
        () =>
          renderMessageBrowser(
            {
              queueParams: { topic: topic.topic },
              stats: listTopicStats(topic),
              editActions: ["retry", "delete"],
            },
            params,
          ),
      ],
      producers: ["Producers", () => renderClientTable(context, null)],
    }),
  ];
}

/** @param {PageContext} context @param {Channel} channel */
function renderChannelDetails(context, channel) {
  const { cluster, topic, params, diagnosis } = context;
  const subtitle = `Channel · ${formatCount(channel.in_flight)} in flight · ${formatCount(channel.deferred)} deferred`;
  const title = [
    renderQueueLink(topic, topic.topic),
    createElement("span.muted", {}, " / "),
    channel.channel,
    ...renderBadges(channel),
  ];
  const renderMessages = () =>
    renderMessageBrowser(
      {
        queueParams: { topic: topic.topic, channel: channel.channel },
        stats: listChannelStats(channel),
        editActions: channel.dead_letter_topic
          ? ["retry", "dead-letter", "delete"]
          : ["retry", "delete"],
      },
      params,
    );
  const deadLetterBadge =
    channel.dead_letters > 0 &&
    createElement("span.badge.warning", {}, formatCount(channel.dead_letters));
  return [
    renderPageHeader(
      title,
      subtitle,
      renderRewindButton(topic, channel),
      renderQueueButtons(channel),
    ),
    renderCharts(channel),
    renderFindings(
      diagnosis,
      cluster.now,
      (finding) => !finding.channel || finding.channel === channel.channel,
    ),
    renderPriorityTable(channel),
    ...renderTabs(context, channel, {
      consumers: ["Consumers", () => renderClientTable(context, channel.channel)],
      messages: ["Messages", renderMessages],
      dead: [["Dead letters", " ", deadLetterBadge], () => renderDeadLetters(context, channel)],
    }),
  ];
}

/** @param {PageContext} context @param {Channel} channel */
function renderDeadLetters({ cluster, params }, channel) {
  if (!channel.dead_letter_topic) {
    const emptyState = renderEmptyState(
      "Failed messages are retried indefinitely",
      "To move them to a dead-letter queue instead, add this to the Channel resource's spec:",
      "deadLetter: {maxAttempts: 5}",
    );
    return createElement("section.card", {}, emptyState);
  }
  return renderMessageBrowser(
    {
      queueParams: {
        topic: channel.dead_letter_topic,
        origin: `${channel.topic}/${channel.channel}`,
      },
      stats: [channel.dead_letters, cluster.topics.get(channel.dead_letter_topic)?.retained ?? 0],
      editActions: ["delete"],
      redriveChannel: channel,
    },
    params,
  );
}

/**
 * Renders the tab bar (`pageTabs`, then Brokers and Settings) and the content of the active tab.
 * @param {PageContext} context
 * @param {Queue} queue
 * @param {Tabs} pageTabs
 */
function renderTabs(context, queue, pageTabs) {
  const tabs = Object.entries({
    ...pageTabs,
    .../** @type {Tabs} */ ({
      brokers: ["Brokers", () => renderBrokerTable(context, queue)],
      settings: ["Settings", () => renderSettings(queue)],
    }),
  });
  const [activeTab, [, renderContent]] =
    tabs.find(([name]) => name === context.params.tab) ?? tabs[0];
  const { topic, channel } = queue;
  const links = tabs.map(([tab, [label]]) =>
    createElement(
      "a",
      {
        href: buildPageUrl("topic", { topic, channel, tab }),
        "aria-current": tab === activeTab && "page",
      },
      label,
    ),
  );
  // The key keeps one tab's input values out of the next.
  return [
    createElement("nav.tabs", { "aria-label": "Sections", "data-key": "tabs" }, links),
    createElement("div", { "data-key": `tab ${activeTab}` }, renderContent()),
  ];
}
