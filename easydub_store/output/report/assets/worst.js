// Draws the worst samples of the method and the split that the reader picks.
const ORACLE_COLOUR = "#8b929c";
const PLOT = { left: 38, top: 34, width: 200, height: 120 };

function element(tag, attributes = {}, ...children) {
  const node = document.createElement(tag);
  Object.assign(node, attributes).append(...children);
  return node;
}

function shape(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

const text = (x, y, words, more = {}) => shape("text", { x, y, fill: "currentColor", "font-size": 9, ...more }, words);
const sum = (counts) => counts.reduce((a, b) => a + b);
const sharesOf = (counts) => counts.map((count) => count / sum(counts));

// Three to seven round numbers between low and high.
function ticksBetween(low, high) {
  const power = 10 ** Math.floor(Math.log10((high - low) / 3));
  const step = power * [5, 2, 1].find((factor) => factor === 1 || (high - low) / (factor * power) >= 3);
  const first = Math.ceil(low / step);
  const count = Math.floor(high / step) - first + 1;
  return Array.from({ length: count }, (_, k) => Number(((first + k) * step).toPrecision(8)));
}

function histogram(sample, colour) {
  const [low, high] = sample.range;
  const sides = { oracles: [sharesOf(sample.oracles), ORACLE_COLOUR], method: [sharesOf(sample.method), colour] };
  const tallest = 1.05 * Math.max(...Object.values(sides).flatMap(([shares]) => shares));
  const bottom = PLOT.top + PLOT.height;
  const x = (margin) => PLOT.left + (PLOT.width * (margin - low)) / (high - low);
  const y = (share) => bottom - (PLOT.height * share) / tallest;
  const bars = Object.entries(sides).map(([side, [shares, fill]]) => {
    const steps = shares.map((share) => `V${y(share)}h${PLOT.width / shares.length}`).join("");
    return shape("path", { d: `M${PLOT.left} ${bottom}${steps}V${bottom}z`, fill, opacity: 0.7, "data-side": side });
  });
  const centred = { "text-anchor": "middle" };
  const upright = { ...centred, transform: "rotate(-90)" };
  return shape(
    "svg",
    { viewBox: "0 0 250 186", role: "img", "aria-label": sample.title },
    text(PLOT.left, 11, sample.title, { "font-weight": "bold" }),
    text(PLOT.left, 24, sample.score),
    ...bars,
    shape("path", { d: `M${PLOT.left} ${PLOT.top}V${bottom}h${PLOT.width}`, fill: "none", stroke: "currentColor", "stroke-width": 0.8 }),
    ...ticksBetween(low, high).map((margin) => text(x(margin), bottom + 12, margin, centred)),
    ...ticksBetween(0, tallest).map((share) => text(PLOT.left - 4, y(share) + 3, share, { "text-anchor": "end" })),
    text(PLOT.left + PLOT.width / 2, bottom + 27, "margin", centred),
    text(-PLOT.top - PLOT.height / 2, 8, "share of models", upright),
  );
}

function legendItem(name, fill) {
  const swatch = shape("svg", { viewBox: "0 0 24 12" }, shape("rect", { x: 4, y: 1, width: 16, height: 10, fill, opacity: 0.7 }));
  return element("li", {}, swatch, element("span", {}, name));
}

renderers.push((section) => {
  const methods = JSON.parse(section.querySelector("template").content.textContent);
  const method = methods.find((each) => each.name === choices().get("method")) ?? methods[0];
  const select = section.querySelector("select");
  select.replaceChildren(...methods.map((each) => new Option(each.name, each.name, false, each === method)));
  select.onchange = () => choose({ method: select.value });

  const split = press("split", section, "forget");
  const panels = section.querySelector(".worst");
  if (!(split in method.splits)) return panels.replaceChildren(element("p", {}, `This method has no ${split} split.`));
  const figures = method.splits[split].map((sample) => {
    const figure = element("figure", {}, histogram(sample, method.colour));
    figure.dataset.name = `margins-set-${section.dataset.set}-sample-${sample.id}`;
    return figure;
  });
  const name = method.warnings ? `${method.name} (${method.warnings})` : method.name;
  const legend = [legendItem(name, method.colour), legendItem("oracles", ORACLE_COLOUR)];
  panels.replaceChildren(...figures, element("ul", { className: "legend" }, ...legend));
  figures.forEach(addDownloads);
});
