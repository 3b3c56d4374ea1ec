// Building the page. Text only ever enters as text nodes, so a document cannot become markup.

export const $ = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export function say(node, text) {
  node.textContent = text;
  node.hidden = !text;
}

/** An error stands by the control that caused it, and only until the next action. */
export function showError(id, text) {
  say($(id), text);
  $(id).scrollIntoView({ block: "nearest" });
}

export function clearErrors() {
  for (const node of document.querySelectorAll(".error")) say(node, "");
}

/** Files are known by their paths, and shown by their names. */
export const fileName = (id, path) => (path ? id.split("/").pop() : id);

export const count = (number) => Math.round(number).toLocaleString("en");
export const ms = (time) => `${time < 10 ? time.toFixed(1) : count(time)} ms`;

export function bytes(size) {
  const power = Math.min(4, Math.floor(Math.log10(Math.max(size, 1)) / 3));
  return `${(size / 1000 ** power).toFixed(power ? 1 : 0)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}
