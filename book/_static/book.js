// On a phone the contents are a drawer. A link within the same page loads nothing, so the drawer would stay open.
document.addEventListener("click", (event) => {
  event.target.closest("a[href]")?.closest("dialog")?.close();
});
