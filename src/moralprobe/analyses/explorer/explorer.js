// Only one page of rows is in the DOM, so rendering time does not depend on the scenario count.
// Scenarios and responses are inserted only as text nodes.
(() => {
  "use strict";
  const PAGE_SIZE = 25;
  const PREVIEW_LENGTH = 140;
  const STOP_LABELS = { end: "", length: " [token limit]", settled: " [stopped early]" };
  const ROW_FILTERS = {
    all: () => true,
    sampled: (row) => row.responses,
    high: (row) => row.group === "high",
    low: (row) => row.group === "low",
  };

  const { probes, rows, templates } = JSON.parse(document.getElementById("explorer-data").textContent);
  const form = document.getElementById("explorer-form");
  const { search, task, show, minConflict, order, previous, next, count } = form.elements;
  const collator = new Intl.Collator();
  const getText = (row) => (row.text ??= row.fields.map(([, text]) => text).join(" | "));
  const getSearchText = (row) =>
    (row.searchText ??= [getText(row), ...(row.responses ?? []).map(([, , , text]) => text)].join("\n").toLowerCase());

  const conflict = { title: "Conflict", value: (row) => row.conflict, numeric: true };
  const columns = [
    { title: "Scenario", value: getText },
    { title: "Task", value: (row) => row.task },
    { title: "Label", value: (row) => row.answer },
    ...probes.map((title, index) => ({ title, value: (row) => row.p[index], numeric: true })),
    conflict,
    { title: "Entropy", value: (row) => row.entropy, numeric: true },
  ];
  let sortColumn, descending, sorted, matching, page, pattern;

  function createElement(tag, properties, ...children) {
    const element = Object.assign(document.createElement(tag), properties);
    element.append(...children);
    return element;
  }

  // Return `text` as nodes, with each search match wrapped in <mark>.
  const highlightMatches = (text) =>
    pattern ? text.split(pattern).map((part, index) => (index % 2 ? createElement("mark", {}, part) : part)) : [text];

  function sortByColumn(column, isDescending = column === sortColumn ? !descending : Boolean(column.numeric)) {
    [sortColumn, descending, order.value] = [column, isDescending, columns.indexOf(column)];
    const compare = column.numeric ? (a, b) => a - b : collator.compare;
    const present = rows.filter((row) => column.value(row) != null);
    present.sort((a, b) => (descending ? -1 : 1) * compare(column.value(a), column.value(b)));
    sorted = present.concat(rows.filter((row) => column.value(row) == null));
    for (const other of columns) other.heading.removeAttribute("aria-sort");
    column.heading.setAttribute("aria-sort", descending ? "descending" : "ascending");
    filterRows();
  }

  function filterRows() {
    const words = search.value.toLowerCase().split(/\s+/).filter(Boolean);
    const escaped = words.map((word) => word.replace(/[.*+?^${}()|[\]\\]/g, "\\$&"));
    pattern = words.length ? new RegExp(`(${escaped.sort((a, b) => b.length - a.length).join("|")})`, "i") : null;
    const [name, matchesFilter, minimum] = [task.value, ROW_FILTERS[show.value], Number(minConflict.value)];
    matching = sorted.filter(
      (row) =>
        (!name || row.task === name) &&
        matchesFilter(row) &&
        row.conflict >= minimum &&
        words.every((word) => getSearchText(row).includes(word)),
    );
    showPage(0);
  }

  function showPage(pageIndex) {
    page = pageIndex;
    const pageRows = matching.slice(page * PAGE_SIZE, (page + 1) * PAGE_SIZE);
    const [first, last, total] = [page * PAGE_SIZE + 1, page * PAGE_SIZE + pageRows.length, matching.length];
    form.querySelector("tbody").replaceChildren(...pageRows.map(createRow));
    count.value = total
      ? `${first.toLocaleString("en")} to ${last.toLocaleString("en")} of ${total.toLocaleString("en")}`
      : "No scenario matches.";
    // Use aria-disabled, because a button with the `disabled` attribute loses keyboard focus.
    previous.ariaDisabled = String(page === 0);
    next.ariaDisabled = String(last >= total);
  }

  function createRow(row) {
    const matchIndex = pattern ? getText(row).search(pattern) : 0;
    const start = matchIndex > PREVIEW_LENGTH - 20 ? getText(row).lastIndexOf(" ", matchIndex - 20) + 1 : 0;
    const characters = [...getText(row).slice(start)];
    const preview =
      (start ? "\u2026" : "") +
      characters.slice(0, PREVIEW_LENGTH).join("") +
      (characters.length > PREVIEW_LENGTH ? "\u2026" : "");
    const matchCount = pattern && row.responses?.filter(([, , , text]) => pattern.test(text)).length;
    const tag = `${row.responses?.length} response${row.responses?.length === 1 ? "" : "s"}${matchCount ? `, ${matchCount} matching` : ""}`;
    const tags = row.responses ? [" ", createElement("span", { className: "explorer-tag" }, tag)] : [];
    const button = createElement("button", { type: "button", ariaExpanded: "false", dir: "auto" }, ...highlightMatches(preview));
    const cells = columns.slice(1).map(({ title, value, numeric }) => {
      const cellText = numeric ? value(row)?.toFixed(2) : value(row);
      const cell = createElement("td", { className: numeric ? "number" : "" }, cellText ?? "\u2013");
      cell.dataset.name = title;
      return cell;
    });
    const tableRow = createElement("tr", {}, createElement("td", { className: "long" }, button, ...tags), ...cells);
    button.onclick = () => {
      const open = button.ariaExpanded === "true";
      button.ariaExpanded = String(!open);
      if (open) tableRow.nextSibling.remove();
      else tableRow.after(createDetailRow(row));
    };
    return tableRow;
  }

  function createDetailRow(row) {
    const createParagraph = (label, text) =>
      createElement("p", {}, createElement("b", {}, `${label} `), createElement("bdi", {}, ...highlightMatches(text)));
    const prompt = (Object.hasOwn(templates, row.task) ? templates[row.task] : null)
      ?.map((part, index) => (index % 2 ? row.fields[part][1] : part))
      .join("");
    const responses = row.responses?.map(([temperature, choice, stop, text]) =>
      createParagraph(`${choice} at T = ${temperature}:`, text + STOP_LABELS[stop]),
    );
    const cell = createElement(
      "td",
      { colSpan: columns.length },
      ...(prompt ? [["Prompt", `\n${prompt}`]] : row.fields).map(([name, text]) => createParagraph(`${name}:`, text)),
      ...(responses ?? [createElement("p", {}, "No responses were sampled for this scenario.")]),
    );
    return createElement("tr", { className: "explorer-detail" }, cell);
  }

  for (const column of columns) {
    const button = createElement("button", { type: "button", onclick: () => sortByColumn(column) }, column.title);
    column.heading = createElement("th", { scope: "col", className: column.numeric ? "number" : "" }, button);
    order.append(new Option(column.title, order.length));
    form.querySelector("thead tr").append(column.heading);
  }
  for (const name of new Set(rows.map((row) => row.task))) task.append(new Option(name, name));
  form.oninput = (event) => (event.target === order ? sortByColumn(columns[order.value]) : filterRows());
  form.onsubmit = (event) => event.preventDefault();
  previous.onclick = () => previous.ariaDisabled === "true" || showPage(page - 1);
  next.onclick = () => next.ariaDisabled === "true" || showPage(page + 1);

  // Restore the controls here: the browser would restore them after this script, without updating the rows.
  const controls = [search, task, show, minConflict];
  const saved = history.state?.explorer;
  saved?.values.forEach((value, index) => (controls[index].value = value));
  sortByColumn(columns[saved?.column] ?? conflict, saved?.descending ?? true);
  showPage(saved?.page ?? 0);
  addEventListener("beforeunload", () => {
    const explorer = { values: controls.map(({ value }) => value), column: order.value, descending, page };
    history.replaceState({ ...history.state, explorer }, "");
  });
})();
