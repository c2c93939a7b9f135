// Buttons that delete, dead-letter or retry one message, or all that a search matches.

/** @import { QueryParams } from "./request.js" */
import { showDialog } from "./dialog.js";
import { createElement } from "./dom.js";
import { formatQueueName, pluralize } from "./format.js";
import { sendRequest } from "./request.js";

/** By the last segment of the request's path. `field` has the count in the response. */
const EDIT_ACTIONS = {
  retry: {
    label: "Retry",
    field: "retried",
    successVerb: "Retried",
    description: "Delivery is immediate, and counts no failed attempt.",
  },
  "dead-letter": {
    label: "Dead-letter",
    field: "dead_lettered",
    successVerb: "Dead-lettered",
    description: "A redrive can return it from the dead-letter topic.",
  },
  delete: {
    label: "Delete",
    field: "deleted",
    successVerb: "Deleted",
    description: "This cannot be undone.",
  },
};

/** @typedef {keyof typeof EDIT_ACTIONS} EditAction */

/**
 * Renders a button that applies `action` to the messages that `params` select.
 * @param {EditAction} action
 * @param {QueryParams} params The `topic`, optionally the `channel`, and the conditions.
 * @param {string} [messageId] The one message to edit. If undefined, all matches are edited.
 */
export function renderEditButton(action, params, messageId) {
  const { label, field, successVerb, description } = EDIT_ACTIONS[action];
  const { topic = "", channel, origin } = params;
  const scope = origin
    ? `the dead letters of ${origin}`
    : channel
      ? formatQueueName({ topic, channel })
      : `${topic} and all its channels`;
  const onclick = () =>
    showDialog({
      title: `${label} ${messageId ?? "all matches, listed or not"}?`,
      description: `This applies to ${scope}. ${description}`,
      confirmLabel: label,
      isDestructive: action === "delete",
      onConfirm: async () => {
        const selection = messageId ? { topic, channel, origin, id: messageId } : params;
        const counts = await sendRequest("POST", `messages/${action}`, selection);
        const skippedNote = counts.skipped ? ` It does not apply to ${counts.skipped}.` : "";
        return `${successVerb} ${pluralize(counts[field], "message")}.${skippedNote}`;
      },
    });
  return createElement("button", { onclick }, messageId ? label : `${label} matches`);
}
