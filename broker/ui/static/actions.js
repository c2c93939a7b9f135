// Buttons that create, pause and resume a topic or channel.

/** @import { Queue } from "./api.js" */
import { findQueue, sendChange } from "./api.js";
import { renderActionButton, showDialog } from "./dialog.js";
import { createElement } from "./dom.js";
import { formatQueueName } from "./format.js";
import { serverState } from "./poll.js";
import { buildPageUrl } from "./router.js";
import { renderField } from "./widgets.js";

const MAX_NAME_LENGTH = 64;

/**
 * Returns why `name` is invalid, or undefined.
 * @param {string} name
 */
function findNameError(name) {
  const [invalidCharacter] = name.match(/[^.\w-]/u) ?? [];
  if (invalidCharacter) return `A name cannot contain "${invalidCharacter}".`;
  if (name.length > MAX_NAME_LENGTH)
    return `This name has ${name.length} characters, and the limit is ${MAX_NAME_LENGTH}.`;
}

/**
 * Renders a button that creates a channel of `topic`, or a topic if `topic` is undefined.
 * @param {string} [topic]
 */
export function renderCreateButton(topic) {
  const title = topic ? "New channel" : "New topic";
  const toQueueId = (/** @type {string} */ name) =>
    topic ? { topic, channel: name } : { topic: name };
  const describeConflict = (/** @type {string} */ name) =>
    `${formatQueueName(toQueueId(name))} already exists.`;
  const onclick = () =>
    showDialog({
      title,
      description: `Up to ${MAX_NAME_LENGTH} letters, digits, dots, dashes and underscores.`,
      confirmLabel: "Create",
      fields: [renderField("Name", createElement("input", { name: "name", autocomplete: "off" }))],
      buildPreview: ({ name }) => {
        const exists = name && findQueue(serverState.cluster, toQueueId(name));
        const text = findNameError(name) ?? (exists ? describeConflict(name) : "");
        return { text, isBlocked: Boolean(text || !name) };
      },
      onConfirm: async ({ name }) => {
        const { created } = await sendChange("create", toQueueId(name));
        return created ? `Created ${formatQueueName(toQueueId(name))}.` : describeConflict(name);
      },
      buildNextUrl: ({ name }) => buildPageUrl("topic", toQueueId(name)),
    });
  return createElement("button.primary", { onclick }, title);
}

/**
 * Renders the Pause or Resume button of a topic or channel.
 * @param {Queue} queue
 */
export function renderPauseButton(queue) {
  const [label, action, successVerb, description] = queue.paused
    ? ["Resume", "unpause", "Resumed", "Delivery continues from where it stopped."]
    : ["Pause", "pause", "Paused", "Delivery stops, and messages are queued until you resume."];
  const disabledReason =
    queue.declared?.paused !== undefined &&
    `Its ${queue.channel ? "Channel" : "Topic"} resource sets spec.paused. Change it there.`;
  return renderActionButton(label, disabledReason, () =>
    showDialog({
      title: `${label} ${formatQueueName(queue)}?`,
      description,
      confirmLabel: label,
      onConfirm: async () => {
        await sendChange(action, queue);
        return `${successVerb} ${formatQueueName(queue)}.`;
      },
    }),
  );
}
