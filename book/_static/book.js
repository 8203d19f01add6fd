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
// So does each flag, which would otherwise break between its dashes.
function markLinesOfCommands() {
  for (const listing of document.querySelectorAll(".highlight-sh pre")) {
    const marked = listing.innerHTML.replace(/([\s>])(--[\w-]+)/g, '$1<span class="lab-flag">$2</span>');
    const lines = marked.trimEnd().split("\n");
    listing.innerHTML = lines.map((line) => `<span class="lab-line">${line}</span>`).join("\n");
  }
}

// A word of code is one box, so that it does not break at a hyphen. If the box itself has to wrap, the text around it
// reads out of order. So such a word goes back to flowing as other text does.
function letLongWordsFlow() {
  const words = [...document.querySelectorAll("article code.literal span.pre:not(.lab-long)")];
  const wraps = (word) => word.clientHeight > 2 * parseFloat(getComputedStyle(word).fontSize) + 2;
  for (const word of words.filter(wraps)) word.classList.add("lab-long");
}

function fitToScreen() {
  showWideTablesAsCards();
  letLongWordsFlow();
}

document.addEventListener("DOMContentLoaded", markLinesOfCommands);
window.addEventListener("load", fitToScreen);
window.addEventListener("resize", fitToScreen);
document.addEventListener("toggle", fitToScreen, true); // a folded table has no width until it is opened
