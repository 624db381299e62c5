// Everything reaches the page as nodes and text, never as markup: users choose worker and model names.

export function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

export const byId = (id) => document.getElementById(id);

// Changes only what differs, so that a selection or the focus outlives a refresh.
export function update(parent, ...wanted) {
  const old = new Map([...parent.childNodes].map((node, at) => [node.key ?? at, node]));
  const nodes = wanted.map((each, at) => {
    const node = typeof each === "object" ? each : document.createTextNode(each);
    const kept = old.get(node.key ?? at);
    if (kept?.nodeName !== node.nodeName) return node;
    if (node.nodeType === Node.TEXT_NODE) {
      if (kept.data !== node.data) kept.data = node.data;
      return kept;
    }
    if (kept.className !== node.className) kept.className = node.className;
    if (node.nodeName === "PROGRESS") kept.value = node.value;
    update(kept, ...node.childNodes);
    return kept;
  });
  const staying = new Set(nodes);
  for (const node of old.values()) if (!staying.has(node)) node.remove();
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

export function fillTable(table, columns, rows, rowKey, rowClass = () => "") {
  const head = element("tr", "", ...columns.map(([title]) => element("th", "", title)));
  const cells = (row) => columns.map(([, cell]) => element("td", "", cell(row)));
  const line = (row) => Object.assign(element("tr", rowClass(row), ...cells(row)), { key: rowKey(row) });
  update(table, head, ...rows.map(line));
}

export const targetKey = (row) => `${row.worker} ${row.dp_rank}`;

const known = (format) => (value) => (value == null ? "–" : format(value));
export const count = known((value) => Math.round(value).toLocaleString("en"));
export const percent = known((share) => `${Math.round(100 * share)}%`);
export const duration = known((ms) => (ms < 1000 ? `${Math.round(ms)} ms` : `${+(ms / 1000).toFixed(1)} s`));
