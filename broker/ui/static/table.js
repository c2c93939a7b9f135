// A table with sorting, filtering and pagination.

/** @import { Children } from "./dom.js" */
import { createElement, requestRender } from "./dom.js";
import { formatCount } from "./format.js";
import { renderEmptyState } from "./widgets.js";

/**
 * @template Row
 * @typedef {object} Column
 * @property {string} title
 * @property {(row: Row) => string | number} getValue Returns the sort key. The filter searches the
 *   columns whose values are strings.
 * @property {(row: Row) => Children} [renderCell] By default, a cell displays its value.
 */
/** @typedef {{sortColumn: string, isReversed: boolean, filter: string, pageIndex: number}} TableState */

const ROWS_PER_PAGE = 50;
const collator = new Intl.Collator("en", { numeric: true });

/** @type {Map<string, TableState>} */
const stateByTableId = new Map();

/**
 * Renders one page of `rows`, or `emptyState` if there are none. Numeric columns sort in descending
 * order and text columns in ascending order, until the user reverses the order.
 * @template Row
 * @param {{title: string, rows: Row[], columns: Column<Row>[], defaultSortColumn?: string,
 *   emptyState: Element}} options
 */
export function renderTable({
  title,
  rows,
  columns,
  defaultSortColumn = columns[0].title,
  emptyState,
}) {
  if (!rows.length) return createElement("section.card", {}, emptyState);
  const tableId = `${location.hash} ${title}`;
  const state = stateByTableId.get(tableId) ?? {
    sortColumn: defaultSortColumn,
    isReversed: false,
    filter: "",
    pageIndex: 0,
  };
  const updateState = (/** @type {Partial<TableState>} */ changes) => {
    stateByTableId.set(tableId, {
      ...(stateByTableId.get(tableId) ?? state),
      pageIndex: 0,
      ...changes,
    });
    requestRender();
  };
  const isNumeric = (/** @type {Column<Row>} */ column) =>
    typeof column.getValue(rows[0]) === "number";

  const textColumns = columns.filter((column) => !isNumeric(column));
  const getRowKey = (/** @type {Row} */ row) =>
    textColumns.map((column) => column.getValue(row)).join();
  const filterText = state.filter.toLowerCase();
  const sortColumn = columns.find((column) => column.title === state.sortColumn) ?? columns[0];
  const matchingRows = rows
    .filter((row) =>
      textColumns.some((column) => String(column.getValue(row)).toLowerCase().includes(filterText)),
    )
    .map((row) => ({ row, sortKey: sortColumn.getValue(row) }))
    .sort(({ sortKey: a }, { sortKey: b }) =>
      typeof a === "string" ? collator.compare(a, String(b)) : (Number(b) || 0) - (a || 0),
    );
  if (state.isReversed) matchingRows.reverse();
  const pageCount = Math.max(1, Math.ceil(matchingRows.length / ROWS_PER_PAGE));
  const pageIndex = Math.min(state.pageIndex, pageCount - 1);

  const columnClasses = columns.map((column) => (isNumeric(column) ? "number" : "text"));
  const headerCells = columns.map((column, index) => {
    const sortOrder = isNumeric(column) === state.isReversed ? "ascending" : "descending";
    const onclick = () =>
      updateState({
        sortColumn: column.title,
        isReversed: column === sortColumn && !state.isReversed,
      });
    return createElement(
      `th.${columnClasses[index]}`,
      { "aria-sort": column === sortColumn && sortOrder },
      createElement("button", { onclick }, column.title),
    );
  });
  const renderCells = (/** @type {Row} */ row) =>
    columns.map(({ title, getValue, renderCell }, index) => {
      const value = getValue(row);
      const content = renderCell
        ? renderCell(row)
        : typeof value === "number"
          ? formatCount(value)
          : value;
      return createElement(
        `td.${columnClasses[index]}${value ? "" : ".muted"}`,
        { "data-label": title },
        content,
      );
    });
  const oninput = (/** @type {Event} */ event) =>
    updateState({ filter: /** @type {HTMLInputElement} */ (event.target).value });
  return createElement(
    "section.card",
    {},
    createElement(
      "div.toolbar",
      {},
      createElement(
        "h2",
        {},
        title,
        createElement("span.muted", {}, formatCount(matchingRows.length)),
      ),
      createElement("input", {
        type: "search",
        placeholder: "Filter (press /)",
        "aria-label": `Filter ${title}`,
        value: state.filter,
        oninput,
      }),
    ),
    createElement(
      "div.table-container",
      {},
      createElement(
        "table.sortable",
        { "aria-label": title },
        createElement("thead", {}, createElement("tr", {}, headerCells)),
        createElement(
          "tbody",
          {},
          matchingRows
            .slice(pageIndex * ROWS_PER_PAGE, (pageIndex + 1) * ROWS_PER_PAGE)
            .map(({ row }) =>
              createElement("tr", { "data-key": getRowKey(row) }, renderCells(row)),
            ),
        ),
      ),
    ),
    !matchingRows.length && renderEmptyState("No matching rows", "Try a shorter filter."),
    pageCount > 1 &&
      createElement(
        "div.toolbar",
        {},
        createElement("span.muted", {}, `Page ${pageIndex + 1} of ${pageCount}`),
        createElement(
          "div.buttons",
          {},
          createElement(
            "button",
            { disabled: pageIndex === 0, onclick: () => updateState({ pageIndex: pageIndex - 1 }) },
            "Previous",
          ),
          createElement(
            "button",
            {
              disabled: pageIndex === pageCount - 1,
              onclick: () => updateState({ pageIndex: pageIndex + 1 }),
            },
            "Next",
          ),
        ),
      ),
  );
}
