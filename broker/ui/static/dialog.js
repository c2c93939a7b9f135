// Modal dialogs and toasts.

import { createElement, getElementById, readForm } from "./dom.js";
import { formatError } from "./format.js";
import { patchChildren } from "./patch.js";
import { ApiError, credentials } from "./request.js";
import { renderField } from "./widgets.js";

const TOAST_DURATION_MS = 8000;

/** @typedef {Record<string, string>} FormValues The values of a dialog's fields, by name. */
/** @typedef {{text: string, isBlocked?: boolean}} Preview What confirming would do, or why it cannot. */
/**
 * @typedef {object} DialogOptions
 * @property {string} title
 * @property {string} description
 * @property {string} confirmLabel The label of the submit button.
 * @property {boolean} [isDestructive] Whether to style the submit button as dangerous.
 * @property {Element[]} [fields] The form's inputs.
 * @property {(values: FormValues) => Preview} [buildPreview] Called after each input and each poll.
 * @property {(values: FormValues) => Promise<string>} onConfirm Performs the action, and returns
 *   the text of the toast.
 * @property {(values: FormValues) => string} [buildNextUrl] Returns the page to open on success.
 */

/**
 * Displays `text` for `TOAST_DURATION_MS`.
 * @param {string} text
 */
export function showToast(text) {
  const toast = createElement("p", {}, text);
  getElementById("toast").replaceChildren(toast);
  setTimeout(() => toast.remove(), TOAST_DURATION_MS);
}

/**
 * Opens a confirmation dialog. If `onConfirm` throws, the dialog stays open and displays the error.
 * A request that was sent cannot be cancelled, so only a navigation closes the dialog meanwhile.
 * @param {DialogOptions} options
 */
export function showDialog(options) {
  const { title, description, confirmLabel, isDestructive, fields = [] } = options;
  const [status, listeners] = [createElement("div.dialog-status"), new AbortController()];
  let isPending = false;
  /** @type {unknown} */
  let error;
  /** @type {Preview | undefined} */
  let preview;

  function updateStatus() {
    if (!isPending) preview = options.buildPreview?.(readForm(form));
    dialog.setAttribute("closedby", isPending ? "none" : "closerequest");
    const errorContent = error ? [formatError(error), " ", renderTokenButton(error)] : [];
    patchChildren(status, [
      createElement("p.preview", {}, preview?.text),
      createElement("p.error-message", { role: "alert" }, errorContent),
      // Cancel is the first button, so that it receives the focus in a dialog without fields.
      createElement(
        "div.buttons",
        {},
        createElement(
          "button",
          { type: "button", disabled: isPending, onclick: () => dialog.close() },
          "Cancel",
        ),
        createElement(
          isDestructive ? "button.danger" : "button.primary",
          { disabled: isPending || Boolean(preview?.isBlocked) },
          isPending ? "Waiting…" : confirmLabel,
        ),
      ),
    ]);
  }

  async function onsubmit(/** @type {Event} */ event) {
    event.preventDefault();
    const values = readForm(form);
    [isPending, error] = [true, undefined];
    updateStatus();
    try {
      showToast(await options.onConfirm(values));
      if (dialog.open && options.buildNextUrl) location.hash = options.buildNextUrl(values);
      dialog.close();
    } catch (cause) {
      [isPending, error] = [false, cause];
      if (dialog.open) updateStatus();
      else showToast(`${confirmLabel} failed. ${formatError(cause)}`);
    }
  }

  const form = createElement(
    "form",
    { onsubmit, oninput: updateStatus },
    createElement("h2", {}, title),
    createElement("p.muted", {}, description),
    fields,
    status,
  );
  const dialog = /** @type {HTMLDialogElement} */ (
    createElement("dialog", { "aria-label": title }, form)
  );
  const closeOnNavigation = () => {
    if (isPending && dialog.open) showToast(`${confirmLabel} is still in progress.`);
    dialog.close();
  };
  addEventListener("render", updateStatus, { signal: listeners.signal });
  addEventListener("hashchange", closeOnNavigation, { signal: listeners.signal });
  // For browsers without `closedby`.
  dialog.oncancel = () => !isPending;
  dialog.onclose = () => {
    listeners.abort();
    dialog.remove();
  };
  updateStatus();
  document.body.append(dialog);
  dialog.showModal();
}

/**
 * Renders a button that prompts for the admin token. Returns false unless `error` is `FORBIDDEN`.
 * @param {unknown} error
 */
export function renderTokenButton(error) {
  const onclick = () =>
    showDialog({
      title: "Admin token",
      description: "Enter the contents of the file passed to nsqd as --admin-token-file.",
      confirmLabel: "Use token",
      fields: [
        renderField(
          "Token",
          createElement("input", { name: "token", type: "password", required: true }),
        ),
      ],
      onConfirm: async ({ token }) => {
        credentials.token = token;
        return "Requests now include the token. Try again.";
      },
    });
  return (
    error instanceof ApiError &&
    error.code === "FORBIDDEN" &&
    createElement("button", { type: "button", onclick }, "Enter the token")
  );
}

/**
 * Renders a button. If `disabledReason` is set, a click displays it instead of calling `onClick`.
 * @param {string} label
 * @param {string | false} disabledReason
 * @param {() => void} onClick
 */
export const renderActionButton = (label, disabledReason, onClick) =>
  createElement(
    "button",
    {
      "aria-disabled": Boolean(disabledReason),
      title: disabledReason,
      onclick: () => (disabledReason ? showToast(disabledReason) : onClick()),
    },
    label,
  );
