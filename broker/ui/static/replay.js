// The Rewind and Redrive buttons, which make a channel deliver messages again.

/** @import { Channel, Cluster, RewindPreview, Topic } from "./api.js" */
/** @import { Preview } from "./dialog.js" */
import { renderActionButton, showDialog } from "./dialog.js";
import { requestRender } from "./dom.js";
import { formatError, formatQueueName, formatTime, pluralize } from "./format.js";
import { serverState } from "./poll.js";
import { ApiError, sendRequest } from "./request.js";
import { parseTimeInput, renderTimeInput } from "./time-input.js";
import { renderField } from "./widgets.js";

/**
 * Returns the parameters of `api/channel/rewind`.
 * @param {Channel} channel
 * @param {string} from The value of the time input.
 * @throws {Error} If `from` is invalid or in the future.
 */
function buildRewindParams({ topic, channel }, from) {
  const to = from && parseTimeInput("From", from).first;
  if (Date.parse(to) > Math.max(Date.now(), (serverState.cluster?.now ?? 0) / 1e6))
    throw new Error("That time is in the future, so there is nothing to replay.");
  return { topic, channel, to: to || "Beginning" };
}

/**
 * @param {RewindPreview} preview
 * @returns {Preview}
 */
function describeRewind({ count, retained, oldest }) {
  if (oldest === null) return { text: "The topic retains no message yet.", isBlocked: true };
  const historyText = `The topic retains ${pluralize(retained, "message")}, since ${formatTime(oldest)}.`;
  const effectText = count
    ? `This replays ${pluralize(count, "message")}.`
    : "The channel has received none of them from that time on, so there is nothing to replay.";
  return { text: `${historyText} ${effectText}`, isBlocked: !count };
}

/**
 * Returns a `buildPreview` function, which asks the server again after each input and each poll.
 * @param {Channel} channel
 */
function createRewindPreviewer(channel) {
  /** @type {{from: string, cluster?: Cluster, preview: Preview, isLoading?: boolean} | undefined} */
  let state;
  return (/** @type {Record<string, string>} */ { from }) => {
    let params;
    try {
      params = buildRewindParams(channel, from);
    } catch (error) {
      return { text: formatError(error), isBlocked: true };
    }
    if (state?.from !== from) state = { from, preview: { text: "Counting…", isBlocked: true } };
    const current = state;
    if (!current.isLoading && current.cluster !== serverState.cluster) {
      Object.assign(current, { isLoading: true, cluster: serverState.cluster });
      sendRequest("GET", "channel/rewind", params)
        .then(describeRewind, (error) => ({ text: `The count is unknown. ${formatError(error)}` }))
        .then((preview) => Object.assign(current, { preview, isLoading: false }))
        .then(requestRender);
    }
    return current.preview;
  };
}

/** @param {Channel} channel @param {string} from */
async function rewindChannel(channel, from) {
  const params = buildRewindParams(channel, from);
  /** @type {RewindPreview | undefined} */
  const preview = await sendRequest("GET", "channel/rewind", params).catch((error) => {
    // A shard without a leader cannot count, but applies the rewind when it returns.
    if (!(error instanceof ApiError && error.code === "UNAVAILABLE")) throw error;
  });
  if (preview?.count === 0) throw new Error("There is no longer anything to replay.");
  await sendRequest("POST", "channel/rewind", params);
  const messages = preview ? pluralize(preview.count, "message") : "an unknown number of messages";
  return `Rewound ${formatQueueName(channel)} by ${messages}.`;
}

/**
 * Renders a button that redelivers the retained messages of `topic` to `channel`.
 * @param {Topic} topic
 * @param {Channel} channel
 */
export const renderRewindButton = (topic, channel) =>
  renderActionButton(
    "Rewind",
    !topic.declared?.retention && "Rewinding requires spec.retention on the Topic resource.",
    () =>
      showDialog({
        title: `Rewind ${formatQueueName(channel)}?`,
        description:
          "Retained messages are queued again, and the channel's filter applies to them.",
        confirmLabel: "Rewind",
        isDestructive: true,
        fields: [renderField("From this time, or the beginning if empty", renderTimeInput("from"))],
        buildPreview: createRewindPreviewer(channel),
        onConfirm: ({ from }) => rewindChannel(channel, from),
      }),
  );

/**
 * Renders a button that moves dead letters back to `channel`.
 * @param {Channel} channel
 * @param {string} [messageId] The dead letter to redrive. If undefined, all are redriven.
 */
export const renderRedriveButton = (channel, messageId) =>
  renderActionButton(messageId ? "Redrive" : "Redrive all", false, () =>
    showDialog({
      title: messageId ? `Redrive ${messageId}?` : "Redrive all dead letters?",
      description: `${messageId ? "The message returns" : "Regardless of the search filter, all return"} to ${formatQueueName(channel)} only, with attempts reset.`,
      confirmLabel: "Redrive",
      onConfirm: async () => {
        const { redriven: redrivenCount } = await sendRequest("POST", "channel/redrive", {
          topic: channel.topic,
          channel: channel.channel,
          id: messageId,
        });
        return `Redrove ${pluralize(redrivenCount, "message")}.`;
      },
    }),
  );
