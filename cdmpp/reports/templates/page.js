"use strict";
const collator = new Intl.Collator("en", { numeric: true });

function sortBy(header) {
  const body = header.closest("table").tBodies[0];
  const numeric = header.classList.contains("number");
  const sign = header.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  const compare = numeric ? (a, b) => parseFloat(a) - parseFloat(b) : collator.compare;
  const keyed = [...body.rows].map((row) => {
    const text = row.cells[header.cellIndex].textContent;
    return [numeric ? text.replaceAll(",", "") : text, row];
  });
  // Empty cells come last in either direction.
  keyed.sort(([a], [b]) => (a && b ? sign * compare(a, b) : !a - !b));
  for (const [, row] of keyed) body.append(row);
  for (const other of header.parentElement.cells) other.removeAttribute("aria-sort");
  header.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
}

document.addEventListener("click", ({ target }) => {
  if (target.closest("th")) sortBy(target.closest("th"));
});

document.addEventListener("input", ({ target }) => {
  if (target.type === "range") {
    target.closest(".timeline").querySelector(".lanes").style.width = `${100 * 2 ** target.value}%`;
    return;
  }
  const wanted = target.value.toLowerCase();
  for (const row of target.closest(".sortable").querySelectorAll("tbody tr")) {
    row.hidden = ![...row.cells].some((cell) => cell.textContent.toLowerCase().includes(wanted));
  }
});
