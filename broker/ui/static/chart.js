// SVG line charts of message rate, depth and age.

/** @import { QueueId } from "./api.js" */
/** @import { Sample } from "./history.js" */
import { createElement, requestRender } from "./dom.js";
import { formatCompact, formatCount, formatDuration, formatRate, formatTime } from "./format.js";
import { getSamples } from "./history.js";

/** @typedef {[metric: "published" | "finished" | "depth" | "age", label: string]} Series */

const MIN_TIME_RANGE_NS = 30e9;

/**
 * The pointer's horizontal position in a chart, from 0 to 1, or null if it is outside all charts.
 * It is shared, so that all charts display the same sample.
 * @type {number | null}
 */
let pointerPosition = null;

/**
 * Renders the rate, depth and age charts from the recorded samples of `queue`.
 * @param {QueueId} queue
 */
export function renderCharts(queue) {
  const samples = getSamples(queue);
  return createElement(
    "section.charts",
    { "aria-label": "Live charts" },
    renderChart(
      samples,
      [
        ["published", "Published"],
        ["finished", "Finished"],
      ],
      formatRate,
      formatRate,
    ),
    renderChart(samples, [["depth", "Queued"]], formatCount, formatCompact),
    renderChart(samples, [["age", "Oldest message"]], formatDuration, formatDuration),
  );
}

/**
 * Rounds `value` up to one significant digit.
 * @param {number} value
 */
function roundUpAxisMax(value) {
  const magnitude = 10 ** Math.floor(Math.log10(value));
  return Math.ceil(value / magnitude) * magnitude;
}

/**
 * @param {Sample[]} samples
 * @param {Series[]} seriesList
 * @param {(value: number) => string} formatValue
 * @param {(value: number) => string} formatAxisLabel
 */
function renderChart(samples, seriesList, formatValue, formatAxisLabel) {
  const latestSample = samples[samples.length - 1];
  const timeRangeNs = Math.max(MIN_TIME_RANGE_NS, latestSample.time - samples[0].time);
  const axisMax = roundUpAxisMax(
    Math.max(
      1,
      ...seriesList.flatMap(([metric]) => samples.map((sample) => sample[metric] * 1.1 || 0)),
    ),
  );
  const getX = (/** @type {Sample} */ sample) =>
    100 - (100 * (latestSample.time - sample.time)) / timeRangeNs;
  const selectedSample =
    samples.find((sample) => getX(sample) >= 100 * (pointerPosition ?? 1)) ?? latestSample;

  const renderSeries = (/** @type {Series} */ [metric]) => {
    const validSamples = samples.filter((sample) => !Number.isNaN(sample[metric]));
    if (validSamples.length < 2) return [];
    const points = validSamples.map(
      (sample) =>
        `${getX(sample).toFixed(2)},${(100 - (100 * sample[metric]) / axisMax).toFixed(2)}`,
    );
    const linePath = `M${points.join("L")}`;
    return [
      createElement(`path.area.${metric}`, { d: `${linePath}V100H${getX(validSamples[0])}Z` }),
      createElement(`path.line.${metric}`, { d: linePath }),
    ];
  };
  const handlePointerEvent = (/** @type {Event} */ event) => {
    const { left, width } = /** @type {Element} */ (event.currentTarget).getBoundingClientRect();
    pointerPosition =
      event instanceof PointerEvent && event.type === "pointermove"
        ? (event.clientX - left) / width
        : null;
    requestRender();
  };
  return createElement(
    "figure.card.chart",
    {},
    createElement(
      "figcaption",
      {},
      seriesList.map(([metric, label]) =>
        createElement(
          "div",
          {},
          createElement(`span.legend.${metric}`, {}, label),
          createElement("strong", {}, formatValue(selectedSample[metric])),
        ),
      ),
    ),
    createElement("div.axis", {}, formatAxisLabel(axisMax)),
    createElement(
      "svg",
      {
        viewBox: "0 0 100 100",
        preserveAspectRatio: "none",
        "aria-hidden": "true",
        onpointermove: handlePointerEvent,
        onpointerleave: handlePointerEvent,
      },
      [0, 50, 100].map((y) => createElement("line.gridline", { x1: 0, x2: 100, y1: y, y2: y })),
      seriesList.map(renderSeries),
      pointerPosition !== null &&
        createElement("line.crosshair", {
          x1: getX(selectedSample),
          x2: getX(selectedSample),
          y1: 0,
          y2: 100,
        }),
    ),
    createElement(
      "div.axis",
      {},
      createElement("span", {}, `${formatDuration(timeRangeNs / 1e9)} ago`),
      createElement(
        "span",
        {},
        selectedSample === latestSample ? "now" : formatTime(selectedSample.time),
      ),
    ),
  );
}
