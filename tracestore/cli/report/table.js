"use strict";
// Draws one page of the address table. Text from the dataset is only ever set as textContent.
(() => {
  const PAGE = 25, LONG = 60, TALLEST = 35, SVG = "http://www.w3.org/2000/svg";
  const byId = (id) => document.getElementById(id);
  const data = JSON.parse(byId("addresses").textContent);
  if (!data) return;

  const { texts, seen } = data;
  const lowered = texts.map((text) => text.toLowerCase());
  const uses = new Uint32Array(texts.length);
  const all = data.rows.map(([pieces, kind, family, form, name, count, values]) => {
    for (const piece of new Set(pieces)) uses[piece]++;
    return { pieces, kind, family, form, name, count, values, haystack: null };
  });
  const orders = {
    common: (a, b) => b.count - a.count,
    rare: (a, b) => a.count - b.count,
    address: () => 0,
  };
  let shown = all, first = 0;

  function add(parent, tag, text = "", style = "") {
    const child = parent.appendChild(document.createElement(tag));
    child.textContent = text;
    child.className = style;
    return child;
  }

  // Leaves out the frames that most addresses share, and then the start of what is still long.
  function shorten(row, address) {
    if (address.length <= LONG) return address;
    const kept = row.pieces.map((piece) => (uses[piece] > all.length / 2 ? null : texts[piece]));
    if (kept.every((text) => text === null)) return "…" + address.slice(-2 * LONG);
    const text = kept.map((each, at) => each ?? (kept[at - 1] === null ? "" : " … ")).join("").trim();
    return text.length > 2 * LONG ? text.slice(0, LONG) + " … " + text.slice(-LONG) : text;
  }

  function drawAddress(cell, row) {
    const address = row.pieces.map((piece) => texts[piece]).join("");
    const short = shorten(row, address);
    if (short === address) {
      add(cell, "code", address);
    } else {
      const details = add(cell, "details");
      add(add(details, "summary"), "code", short);
      add(details, "code", address, "whole");
    }
    if (texts[row.name]) add(cell, "small", "named " + texts[row.name].slice(-2 * LONG));
  }

  function drawBars(cell, bars) {
    const svg = cell.appendChild(document.createElementNS(SVG, "svg"));
    svg.setAttribute("class", "bars");
    svg.setAttribute("viewBox", `0 0 ${Math.max(bars.length, 8)} ${TALLEST}`);
    svg.setAttribute("preserveAspectRatio", "none");
    const outline = [...bars].map((digit, at) => {
      const height = digit === "0" ? 0 : Math.max(parseInt(digit, 36), 2);
      return `M${at} ${TALLEST}v${-height}h.85v${height}z`;
    });
    svg.appendChild(document.createElementNS(SVG, "path")).setAttribute("d", outline.join(""));
  }

  function draw() {
    const body = byId("rows"), last = Math.min(first + PAGE, shown.length);
    body.replaceChildren();
    for (const row of shown.slice(first, last)) {
      const line = add(body, "tr");
      drawAddress(add(line, "td"), row);
      for (const text of [row.kind, row.family, row.form]) add(line, "td", texts[text]);
      const share = Number(((100 * row.count) / seen).toPrecision(3));
      add(line, "td", row.count ? `${share}%` : "not sampled");
      const [least, median, greatest, bars, odd] = row.values ?? [];
      const cell = add(line, "td");
      if (bars) drawBars(cell, bars);
      if (odd) add(cell, "small", `${odd.toLocaleString("en")} NaN or infinite`, "odd");
      for (const figure of [least, median, greatest]) add(line, "td", figure ?? "");
    }
    const [from, to, of] = [first + 1, last, shown.length].map((n) => n.toLocaleString("en"));
    byId("status").textContent = shown.length ? `${from}–${to} of ${of}` : "no match";
    byId("back").disabled = first === 0;
    byId("on").disabled = last === shown.length;
  }

  function matches(row, words) {
    row.haystack ??= [
      row.pieces.map((piece) => lowered[piece]).join(""),
      ...[row.name, row.kind, row.family, row.form].map((text) => lowered[text]),
    ].join("\n");
    return words.every((word) => row.haystack.includes(word));
  }

  function choose() {
    const words = byId("search").value.toLowerCase().split(/\s+/).filter(Boolean);
    shown = all.filter((row) => !words.length || matches(row, words));
    shown.sort(orders[byId("order").value]);
    first = 0;
    draw();
  }

  byId("search").addEventListener("input", choose);
  byId("order").addEventListener("change", choose);
  for (const [id, step] of [["back", -PAGE], ["on", PAGE]]) {
    byId(id).addEventListener("click", () => {
      first += step;
      draw();
    });
  }
  choose();
})();
