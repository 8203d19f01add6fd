// Filters the look-up table as the reader types. `this` is the text box.
const box = this.closest("figure");
const rows = [...box.querySelectorAll("tbody tr")];
// Case and punctuation do not count, so that "deepseek v3" finds "DeepSeek-V3".
const bare = (text) => text.toLowerCase().replace(/[^a-z0-9|]/g, "");
const containing = (text) => rows.filter((row) => bare(row.dataset.names + "|" + row.dataset.words).includes(bare(text)));
const named = (text) => rows.filter((row) => bare("|" + row.dataset.names).includes("|" + bare(text)));

// A name on the Hub has an owner, a size and more. We take its first run of words that starts a known name.
const words = this.value.split("/").filter(Boolean).pop()?.match(/[a-z]+|[0-9]+/gi) ?? [];
const SHORTEST_NAME = 3;
let found = containing(this.value);
let nearest = "";
for (let start = 0; start < words.length && !found.length; start++) {
  for (let end = words.length; end > start && !found.length; end--) {
    nearest = words.slice(start, end).join(" ");
    found = bare(nearest).length >= SHORTEST_NAME ? named(nearest) : [];
  }
}

rows.forEach((row) => (row.hidden = !found.includes(row)));
const guess = nearest && found.length ? `, for “${nearest}”. The class in config.json tells which is yours.` : "";
box.querySelector("output").value = `${found.length} of ${rows.length}${guess}`;
