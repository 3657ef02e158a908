// Sorting, explaining and copying the table.
const rankedRows = new Map(all(".ranking tbody").map((body) => [body, [...body.rows]]));

function compareCells(a, b, sign) {
  const lacking = a.classList.contains("empty") - b.classList.contains("empty");
  if (lacking) return lacking;
  if ("value" in a.dataset) return sign * (a.dataset.value - b.dataset.value);
  return sign * a.textContent.localeCompare(b.textContent, "en", { numeric: true });
}

renderers.push((section) => {
  const body = section.querySelector("tbody");
  const rows = [...rankedRows.get(body)];
  const isDescending = choices().get("order") === "descending";
  for (const heading of all("th[scope=col]", section)) {
    heading.removeAttribute("aria-sort");
    if (heading.dataset.column !== choices().get("sort")) continue;
    heading.setAttribute("aria-sort", isDescending ? "descending" : "ascending");
    const column = heading.cellIndex;
    // A flagged 0.00 must not come first under any heading of numbers.
    const forfeits = (row) => heading.matches(".number, .rank") && row.classList.contains("forfeits");
    rows.sort((a, b) => forfeits(a) - forfeits(b) || compareCells(a.cells[column], b.cells[column], isDescending ? -1 : 1));
  }
  body.append(...rows);
});

for (const heading of all(".ranking th[scope=col]")) {
  heading.onclick = () => {
    const order = heading.getAttribute("aria-sort") === "ascending" ? "descending" : "ascending";
    choose({ sort: heading.dataset.column, order });
  };
}

for (const name of all(".ranking .method a")) {
  name.onclick = () => {
    choose({ method: name.textContent });
    name.closest("section").querySelector(".worst-title").scrollIntoView({ behavior: "smooth" });
  };
}

for (const control of all(".ranking [tabindex]")) control.onkeydown = (event) => event.key === "Enter" && control.click();

for (const term of all("[data-explains]")) {
  for (const place of all(term.dataset.explains, term.closest("section"))) place.title = term.textContent;
}

// A table that fits keeps its headings in view. One that does not scrolls sideways, and says so.
const fitting = new ResizeObserver((changes) => {
  for (const { target } of changes) target.classList.toggle("too-wide", target.firstChild.offsetWidth > target.offsetWidth);
});
for (const frame of all(".scroll")) fitting.observe(frame);

// Tab-separated, with a quote before a name that a spreadsheet would run as a formula.
function asText(table) {
  const text = (cell) => (cell.matches("th") ? cell.textContent.replace(/^[=+\-@"]/, "'$&") : cell.textContent);
  return [...table.rows].map((row) => [...row.cells].map(text).join("\t") + "\n").join("");
}

for (const button of all("button.copy")) {
  button.onclick = () => {
    const fill = (event) => {
      event.clipboardData.setData("text/plain", asText(button.closest("section").querySelector("table")));
      event.preventDefault();
    };
    // navigator.clipboard is absent from a page that is served over plain HTTP.
    document.addEventListener("copy", fill);
    button.textContent = document.execCommand("copy") ? "Copied" : "Select the table to copy it";
    document.removeEventListener("copy", fill);
    setTimeout(() => (button.textContent = "Copy"), 2000);
  };
}
