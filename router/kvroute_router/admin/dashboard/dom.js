// Everything reaches the page as nodes and text, never as markup: users choose worker and model names.

export function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

export function fillTable(table, columns, rows, rowClass = () => "") {
  const head = element("tr", "", ...columns.map(([title]) => element("th", "", title)));
  const cells = (row) => columns.map(([, cell]) => element("td", "", cell(row)));
  table.replaceChildren(head, ...rows.map((row) => element("tr", rowClass(row), ...cells(row))));
}

const known = (format) => (value) => (value === null ? "–" : format(value));
export const count = known((value) => Math.round(value).toLocaleString("en"));
export const percent = known((share) => `${Math.round(100 * share)}%`);
export const duration = known((ms) => (ms < 1000 ? `${Math.round(ms)} ms` : `${+(ms / 1000).toFixed(1)} s`));
