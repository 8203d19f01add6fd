// On a phone the contents are a drawer. A link within the same page loads nothing, so the drawer would stay open.
document.addEventListener("click", (event) => {
  event.target.closest("a[href]")?.closest("dialog")?.close();
});

// On a phone, a table that is wider than the screen shows each row as a card, so that no column is out of sight.
const PHONE = window.matchMedia("screen and (max-width: 540px)");

function showWideTablesAsCards() {
  if (!PHONE.matches) return;
  for (const table of document.querySelectorAll("article table:has(thead):not(.lab-wordy)")) {
    const room = table.parentElement.clientWidth;
    if (!room || table.scrollWidth <= room + 1) continue;
    const headers = [...table.tHead.rows[0].cells].map((cell) => cell.textContent.trim());
    for (const cell of table.querySelectorAll("tbody td")) cell.dataset.label = headers[cell.cellIndex];
    table.classList.add("lab-wordy");
  }
}

// Each line of a listing gets a box of its own, so that the part of a command that wraps can be indented.
function markLinesOfCommands() {
  for (const listing of document.querySelectorAll(".highlight-sh pre")) {
    const lines = listing.innerHTML.trimEnd().split("\n");
    listing.innerHTML = lines.map((line) => `<span class="lab-line">${line}</span>`).join("\n");
  }
}

document.addEventListener("DOMContentLoaded", markLinesOfCommands);
window.addEventListener("load", showWideTablesAsCards);
window.addEventListener("resize", showWideTablesAsCards);
document.addEventListener("toggle", showWideTablesAsCards, true); // a folded table has no width until it is opened
