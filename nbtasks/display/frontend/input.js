// Turns clicks and keys into requests. An element's `data-send` is its request, as the kernel wrote it.

const TYPING_PAUSE = 150; // ms

export function listenForInput(root, model, connection) {
  async function activate(element) {
    if (element.getAttribute("aria-disabled") === "true") return;
    const request = JSON.parse(element.dataset.send);
    if (request.do === "run") request.values = await valuesOnShow(model);
    connection.send(request, () => reveal(root, request));
  }

  root.addEventListener("click", (event) => {
    const element = event.target.closest("[data-send]");
    if (!element) return;
    // By the second click of a double click, another button may have come under the pointer.
    if (event.detail > 1 && "do" in JSON.parse(element.dataset.send)) return;
    activate(element);
  });

  root.addEventListener("keydown", (event) => {
    const element = event.target;
    if (element.matches("[data-send]:not(button)") && ["Enter", " "].includes(event.key)) {
      activate(element);
    } else if (element.matches("tr") && event.key === "ArrowDown") {
      element.nextElementSibling?.focus();
    } else if (element.matches("tr") && event.key === "ArrowUp") {
      element.previousElementSibling?.focus();
    } else {
      return;
    }
    event.preventDefault();
    event.stopPropagation();
  });

  let typing;
  root.addEventListener("input", ({ target }) => {
    if (!target.matches(".nbt-search")) return;
    clearTimeout(typing);
    typing = setTimeout(() => connection.send({ text: target.value }), TYPING_PAUSE);
  });
}

// While the kernel is busy ipywidgets holds back a control's changes, so Run brings the values along.
async function valuesOnShow(model) {
  const values = {};
  for (const [id, name] of Object.entries(model.get("controls"))) {
    if (!name) continue;
    const control = await model.widget_manager.get_model(id);
    values[id] = control.serialize({ [name]: control.get(name) });
  }
  return values;
}

function reveal(root, request) {
  let selector;
  if (Number.isInteger(request.step)) selector = ".nbt-part-details .nbt-heading";
  else if (request.steps) selector = ".nbt-part-tabs .nbt-toolbar";
  if (request.do) selector = ".nbt-part-notices > *";
  if (selector) root.querySelector(selector)?.scrollIntoView({ block: "nearest" });
}
