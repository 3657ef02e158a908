// The reader's choices live in the URL's fragment, so a link or a reload gives the same view.
const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const choices = () => new URLSearchParams(location.hash.slice(1));
const sections = all("section");
const openingSection = sections.find((section) => !section.hidden);
const renderers = []; // each is called with the visible section, after every choice

function choose(changes) {
  location.replace("#" + new URLSearchParams({ ...Object.fromEntries(choices()), ...changes }));
  render();
}

// Presses the button for the URL's choice, or else for the fallback, and returns its value.
function press(name, root, fallback) {
  const buttons = all(`button[data-${name}]`, root);
  const values = buttons.map((button) => button.dataset[name]);
  const chosen = [choices().get(name), fallback, values[0]].find((value) => values.includes(value));
  for (const button of buttons) button.setAttribute("aria-pressed", button.dataset[name] === chosen);
  return chosen;
}

function render() {
  const number = press("set", document, openingSection.dataset.set);
  for (const section of sections) section.hidden = section.dataset.set !== number;
  for (const renderer of renderers) renderer(sections.find((section) => !section.hidden));
}

for (const button of all(".choices button")) button.onclick = () => choose(button.dataset);
addEventListener("hashchange", render);
