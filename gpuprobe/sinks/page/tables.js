"use strict";
const data = JSON.parse(document.getElementById("data").textContent);
const PAGE_ROWS = 15;
const collator = new Intl.Collator("en", { numeric: true });

// Text only ever enters the page through textContent.
function add(parent, tag, className = "", text = "") {
  const element = parent.appendChild(document.createElement(tag));
  if (className) element.className = className;
  element.textContent = text;
  return element;
}

function spell(value, grouped) {
  if (typeof value !== "number") return value ?? "";
  const size = Math.abs(value);
  if (size && (size < 1e-3 || size >= 1e16)) return value.toExponential(2);
  const digits = size >= 1000 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: 4 };
  return value.toLocaleString("en", { ...digits, useGrouping: grouped });
}

function drawTable(section, table) {
  const card = add(section, "div", "card");
  const bar = add(card, "div", "bar");
  add(bar, "h3", "", table.title);
  const place = add(bar, "span", "note");
  const back = add(bar, "button", "", "Previous");
  const next = add(bar, "button", "", "Next");
  const search = add(bar, "input");
  Object.assign(search, { type: "search", placeholder: "Search", ariaLabel: "Search" });
  const grid = add(add(card, "div", "scroll"), "table");
  const head = add(add(grid, "thead"), "tr");
  const body = add(grid, "tbody");
  if (table.note) add(card, "p", "note", table.note);
  back.hidden = next.hidden = table.rows.length <= PAGE_ROWS;

  let rows = table.rows;
  let first = 0;
  let order = null;
  const kind = (column) => (table.numeric[column] ? "number" : "");

  function render() {
    body.replaceChildren();
    for (const row of rows.slice(first, first + PAGE_ROWS)) {
      const line = add(body, "tr");
      line.onclick = () => getSelection().isCollapsed && line.classList.toggle("open");
      row.forEach((value, column) => {
        add(line, "td", kind(column), spell(value, table.grouped[column])).title = value ?? "";
      });
    }
    const last = Math.min(first + PAGE_ROWS, rows.length);
    place.textContent = rows.length ? `${first + 1}-${last} of ${spell(rows.length, true)}` : "No rows";
    back.disabled = first === 0;
    next.disabled = last >= rows.length;
  }

  function compare(a, b) {
    const [x, y] = [a[order.column], b[order.column]];
    if (x === null || y === null) return (x === null) - (y === null);
    const difference = table.numeric[order.column] ? Number(x) - Number(y) : 0;
    return order.sign * (difference || collator.compare(x, y));
  }

  function select() {
    const words = search.value.toLowerCase().split(/\s+/);
    rows = table.rows.filter((row) => {
      const text = row.join("\n").toLowerCase();
      return words.every((word) => text.includes(word));
    });
    if (order) rows.sort(compare);
    first = 0;
    render();
  }

  table.names.forEach((name, column) => {
    const cell = add(head, "th", kind(column));
    add(cell, "button", "", name.replaceAll("_", " ")).onclick = () => {
      const sign = order?.column === column ? -order.sign : table.numeric[column] ? -1 : 1;
      order = { column, sign };
      for (const other of head.children) other.removeAttribute("aria-sort");
      cell.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
      select();
    };
  });
  search.oninput = select;
  back.onclick = () => { first -= PAGE_ROWS; render(); };
  next.onclick = () => { first += PAGE_ROWS; render(); };
  render();
}

for (const table of data.tables) {
  const section = document.getElementById("tables");
  section.hidden = false;
  drawTable(section, table);
}
