// Changes a part of the page into new HTML in place, so that scrolling, focus and selection stay where they are.

const applied = new WeakMap(); // the HTML that each part shows in full

export function patch(part, html) {
  if (applied.get(part) === html) return;
  const template = document.createElement("template");
  template.innerHTML = html;
  makeOperable(template.content);
  const result = { isWhole: true };
  patchChildren(part, template.content, result);
  applied.set(part, result.isWhole ? html : null);
}

// The same HTML is saved with the notebook, where nothing can be clicked, so roles are given only here.
function makeOperable(content) {
  for (const element of content.querySelectorAll("[data-send]:not(button)")) {
    element.setAttribute("tabindex", "0");
    if (element.tagName !== "TR") element.setAttribute("role", "button");
  }
  for (const drawing of content.querySelectorAll("svg.nbt-drawing")) drawing.setAttribute("role", "group");
}

// Nodes of one identity stand for each other. A button's is its label, so Cancel never turns into Resume.
function identity(node) {
  if (node.nodeType !== Node.ELEMENT_NODE) return node.nodeName;
  return `${node.nodeName} ${node.classList[0]} ${node.getAttribute("data-key")}`;
}

function patchChildren(parent, wantedParent, result) {
  const unused = new Map();
  for (const child of parent.childNodes) {
    const key = identity(child);
    if (!unused.has(key)) unused.set(key, []);
    unused.get(key).push(child);
  }
  const pairs = [...wantedParent.childNodes].map((wanted) => [unused.get(identity(wanted))?.shift(), wanted]);
  for (const child of [...unused.values()].flat()) child.remove();

  const focused = document.activeElement;
  let next = parent.firstChild;
  for (const [existing, wanted] of pairs) {
    if (existing && existing === next) next = next.nextSibling;
    else parent.insertBefore(existing ?? wanted, next);
    if (existing) patchNode(existing, wanted, result);
  }
  if (focused !== document.activeElement && parent.contains(focused)) focused.focus({ preventScroll: true });
}

function patchNode(node, wanted, result) {
  if (node.isEqualNode(wanted)) return;
  if (node.nodeType !== Node.ELEMENT_NODE) {
    node.nodeValue = wanted.nodeValue;
  } else if (isBeingRead(node)) {
    result.isWhole = false;
  } else {
    patchAttributes(node, wanted);
    patchChildren(node, wanted, result);
  }
}

function patchAttributes(element, wanted) {
  for (const { name } of [...element.attributes]) {
    if (name !== "open" && !wanted.hasAttribute(name)) element.removeAttribute(name);
  }
  for (const { name, value } of wanted.attributes) {
    if (element.getAttribute(name) !== value) element.setAttribute(name, value);
  }
  if (element.matches(".nbt-search") && element !== document.activeElement) element.value = wanted.value;
}

// Output shows only its latest lines, so the one that is being read would slide away.
function isBeingRead(element) {
  if (!element.classList.contains("nbt-tail")) return false;
  const selection = document.getSelection();
  const hasSelection = selection && !selection.isCollapsed && element.contains(selection.anchorNode);
  return element.scrollTop < -4 || hasSelection; // it scrolls from its end, which is 0
}
