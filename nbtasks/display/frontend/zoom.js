// Pans and zooms a run's drawing. The zoom is kept on the root, which the kernel's updates leave alone.

const STEP = 1.25;
const SMALLEST = 0.3;
const LARGEST = 4;
const DRAG = 4; // pixels, below which it is a click
const KEYS = { "+": "in", "=": "in", "-": "out", 0: "fit" };

export function enablePanAndZoom(root) {
  root.addEventListener("click", ({ target }) => {
    const button = target.closest("[data-zoom]");
    if (button) zoom(root, button.dataset.zoom);
  });
  root.addEventListener("keydown", (event) => {
    if (!event.target.closest(".nbt-canvas") || !(event.key in KEYS) || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    zoom(root, KEYS[event.key]);
  });
  root.addEventListener(
    "wheel",
    (event) => {
      if (!event.ctrlKey || !event.target.closest(".nbt-viewport")) return; // a pinch comes as this too
      event.preventDefault();
      zoomBy(root, Math.exp(-event.deltaY / 300));
    },
    { passive: false },
  );
  root.addEventListener("pointerdown", (event) => {
    const viewport = event.target.closest(".nbt-viewport");
    if (viewport && event.button === 0 && event.pointerType === "mouse") drag(viewport, event);
  });
}

function zoom(root, how) {
  if (how === "fit") root.classList.remove("nbt-zoomed");
  else zoomBy(root, how === "in" ? STEP : 1 / STEP);
}

// The middle of what is on show stays in the middle.
function zoomBy(root, factor) {
  const viewport = root.querySelector(".nbt-viewport");
  const drawing = viewport.querySelector("svg");
  const naturalWidth = drawing.viewBox.baseVal.width;
  const before = drawing.getBoundingClientRect().width / naturalWidth;
  const after = Math.min(Math.max(before * factor, SMALLEST), LARGEST);
  const middleX = viewport.scrollLeft + viewport.clientWidth / 2;
  const middleY = viewport.scrollTop + viewport.clientHeight / 2;
  root.style.setProperty("--nbt-zoomed-width", `${naturalWidth * after}px`);
  root.classList.add("nbt-zoomed");
  viewport.scrollLeft = (middleX * after) / before - viewport.clientWidth / 2;
  viewport.scrollTop = (middleY * after) / before - viewport.clientHeight / 2;
}

function drag(viewport, start) {
  const { scrollLeft, scrollTop } = viewport;
  const untilReleased = new AbortController();
  const options = { signal: untilReleased.signal };
  function move(event) {
    const x = event.clientX - start.clientX;
    const y = event.clientY - start.clientY;
    if (Math.hypot(x, y) < DRAG) return;
    viewport.setPointerCapture(start.pointerId); // which also keeps the release from clicking a box
    viewport.scrollTo(scrollLeft - x, scrollTop - y);
  }
  window.addEventListener("pointermove", move, options);
  window.addEventListener("pointerup", () => untilReleased.abort(), options);
}
