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

const DOUBLE_CLICK_MS = 600;
let lastPress = { timeStamp: -Infinity };

/** A button for a row of a list. The next row moves under the pointer, so a double click must count once. */
export function removeButton(name, remove) {
  const button = element("button", { type: "button", ariaLabel: `Remove ${name}` }, "Remove");
  button.onclick = async (press) => {
    const near = Math.hypot(press.clientX - lastPress.clientX, press.clientY - lastPress.clientY) < 16;
    const repeats = press.detail > 1 || (press.detail && near && press.timeStamp - lastPress.timeStamp < DOUBLE_CLICK_MS);
    if (repeats || button.ariaDisabled === "true") return;
    lastPress = press;
    button.ariaDisabled = "true";
    await remove();
    button.ariaDisabled = "false";
  };
  return button;
}

/** Scrolls to it unless it is in view with room to grow, since an answer is about to be written in it. */
export function reveal(node) {
  const { top, bottom } = node.getBoundingClientRect();
  if (top < 0 || top > innerHeight / 3 || bottom > innerHeight) node.scrollIntoView({ block: "start" });
}
