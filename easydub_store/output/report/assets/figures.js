// Choosing the cost plot, finding a method in it, and downloading any figure.
const LEGEND = { fontSize: 7.5, lineHeight: 10, indent: 30, letterWidth: 5 };
const PIXELS_PER_POINT = 4;

renderers.push((section) => {
  const chosen = press("plot", section);
  for (const plot of all("div[data-plot]", section)) plot.hidden = plot.dataset.plot !== chosen;
});

// Pointing at a tag, in the plot or in its legend, picks that method out in both.
for (const plot of all("div[data-plot]")) {
  const tagOf = (item) => item.textContent.match(/^([A-Z]+): /)?.[1];
  const marks = all("svg [data-tag]", plot);
  const items = all(".legend li", plot).filter((item) => marks.some((mark) => mark.dataset.tag === tagOf(item)));
  plot.closest("section").classList.toggle("tagged", items.length > 0);
  const light = (tag) => {
    for (const mark of marks) mark.classList.toggle("dim", Boolean(tag) && mark.dataset.tag !== tag);
    for (const item of items) item.classList.toggle("lit", tagOf(item) === tag);
  };
  for (const item of items) {
    const own = marks.filter((mark) => mark.dataset.tag === tagOf(item));
    for (const mark of own) {
      mark.prepend(shape("title", {}, item.textContent));
      mark.addEventListener("pointerenter", () => (item.parentNode.scrollTop = item.offsetTop));
    }
    for (const each of [item, ...own]) {
      each.onpointerenter = () => light(tagOf(item));
      each.onmouseleave = () => light(null);
    }
  }
}

// The figure as a file of its own: black on white, with its legend drawn under it.
function standalone(figure) {
  const svg = figure.querySelector("svg").cloneNode(true);
  const { width, height } = svg.viewBox.baseVal;
  const lineLength = Math.floor((width - LEGEND.indent) / LEGEND.letterWidth);
  let y = height + 4;
  for (const item of all(".legend li", figure.parentNode)) {
    const sample = item.querySelector("svg").cloneNode(true).childNodes;
    svg.append(shape("g", { transform: `translate(8 ${y + 1}) scale(.7)` }, ...sample));
    for (const line of item.textContent.match(new RegExp(`.{1,${lineLength}}([ _(/-]|$)|.{1,${lineLength}}`, "gu"))) {
      y += LEGEND.lineHeight;
      svg.append(text(LEGEND.indent, y - 2, line, { "font-size": LEGEND.fontSize }));
    }
  }
  y += 6;
  svg.prepend(shape("rect", { width, height: y, fill: "white" }));
  const attributes = { viewBox: `0 0 ${width} ${y}`, width: `${width}pt`, height: `${y}pt`, color: "black", "font-family": "sans-serif", "text-rendering": "geometricPrecision" };
  for (const [name, value] of Object.entries(attributes)) svg.setAttribute(name, value);
  const url = "data:image/svg+xml," + encodeURIComponent(new XMLSerializer().serializeToString(svg));
  return { url, width, height: y };
}

async function asPng({ url, width, height }) {
  const image = element("img", { src: url });
  await image.decode();
  const canvas = element("canvas", { width: width * PIXELS_PER_POINT, height: height * PIXELS_PER_POINT });
  canvas.getContext("2d").drawImage(image, 0, 0, canvas.width, canvas.height);
  return canvas.toDataURL();
}

function addDownloads(figure) {
  const save = (href, suffix) => element("a", { href, download: `${figure.dataset.name}.${suffix}` }).click();
  const svg = element("button", { onclick: () => save(standalone(figure).url, "svg") }, "SVG");
  const png = element("button", { onclick: async () => save(await asPng(standalone(figure)), "png") }, "PNG");
  figure.append(element("div", { className: "tools" }, element("span", {}, "Download"), svg, png));
}

all("figure").forEach(addDownloads);
