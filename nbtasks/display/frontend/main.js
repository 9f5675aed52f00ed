// A view's front end. The kernel sends escaped HTML, and this keeps the page in step with it and sends clicks back.

import { Connection } from "./connection.js";
import { listenForInput } from "./input.js";
import { patch } from "./patch.js";
import { enablePanAndZoom } from "./zoom.js";

const PARTS = ["styles", "notices", "summary", "curves", "results", "tabs", "details"];

function addPart(root, name) {
  const element = document.createElement("div");
  element.className = `nbt-part nbt-part-${name}`;
  return root.appendChild(element);
}

// Tells the kernel that the widget works here, also where its cell is out of sight and so not rendered.
function initialize({ model }) {
  model.send({ id: `greeting-${Math.random()}` });
}

function render({ model, el }) {
  const root = el.appendChild(document.createElement("div"));
  root.className = "nbt nbt-live tex2jax_ignore mathjax_ignore";
  root.dataset.lmSuppressShortcuts = "true"; // or Jupyter takes Enter, the arrows and letters for its own commands

  const connection = new Connection(model, root, addPart(root, "connection"));
  const parts = {};
  for (const name of PARTS) {
    const update = () => patch(parts[name], model.get(name));
    parts[name] = addPart(root, name);
    model.on(`change:${name}`, update);
    update();
  }
  // Output is held still while it is being read, and catches up at its end.
  const catchUp = () => {
    patch(parts.results, model.get("results"));
    patch(parts.details, model.get("details"));
  };
  root.addEventListener("scrollend", catchUp, true);
  root.addEventListener("click", catchUp);

  listenForInput(root, model, connection);
  enablePanAndZoom(root);
  return () => connection.close();
}

export default { initialize, render };
