// Sends requests to the kernel, and says so when it is slow to answer or has gone.

const SLOW_ANSWER = 600; // ms
const SILENCE = 10_000; // ms; while a run goes on, the kernel sends a heartbeat every two seconds
const ENDS = ["restarting", "autorestarting", "dead"];

export class Connection {
  #model;
  #root;
  #lost;
  #waiting;
  #timer;
  #kernel;
  #kernelHasEnded = false;
  #client = Math.random().toString(36).slice(2);
  #count = 0;
  #pending = new Map();
  #heardAt = Date.now();

  constructor(model, root, part) {
    this.#model = model;
    this.#root = root;
    this.#lost = addStatus(part, "nbt-notice");
    this.#waiting = addStatus(part, "nbt-waiting-note");
    model.on("change:status", () => this.#onStatus());
    this.#kernel = model.widget_manager?.kernel; // JupyterLab and Notebook have it; elsewhere silence has to tell
    this.#kernel?.statusChanged?.connect(this.#onKernelStatus, this);
    this.#timer = setInterval(() => this.#show(), 300);
  }

  send(request, onAnswer) {
    this.#count += 1;
    const id = `${this.#client}-${this.#count}`;
    this.#pending.set(id, { sentAt: Date.now(), onAnswer });
    this.#model.send({ ...request, id });
  }

  close() {
    clearInterval(this.#timer);
    this.#kernel?.statusChanged?.disconnect(this.#onKernelStatus, this);
  }

  #onKernelStatus(_kernel, status) {
    if (ENDS.includes(status)) this.#kernelHasEnded = true;
  }

  #onStatus() {
    this.#heardAt = Date.now();
    const answered = this.#model.get("status").answered;
    const ids = [...this.#pending.keys()];
    // The kernel names only its latest answers, and it takes requests in order.
    for (const id of ids.slice(0, ids.findLastIndex((one) => answered.includes(one)) + 1)) {
      const { onAnswer } = this.#pending.get(id);
      this.#pending.delete(id);
      if (onAnswer) requestAnimationFrame(onAnswer);
    }
    this.#show();
  }

  #show() {
    const status = this.#model.get("status");
    const lost = this.#lostText(status);
    setText(this.#lost, lost);
    setText(this.#waiting, lost ? "" : this.#waitingText(status));
    this.#root.classList.toggle("nbt-out-of-date", Boolean(lost || status.inTrouble));
  }

  #lostText(status) {
    const time = new Date(this.#heardAt).toLocaleString();
    const advice = status.fetchLine ? ` For how it stands now, run: ${status.fetchLine}` : "";
    if (this.#kernelHasEnded || this.#kernel?.isDisposed || this.#root.closest(".jupyter-widgets-disconnected")) {
      return `This view has lost its kernel, and shows how things stood at ${time}.${advice}`;
    }
    if (!status.atRest && !status.inTrouble && Date.now() - this.#heardAt > SILENCE) {
      return `This view has not heard from its kernel since ${time}, and shows how things stood then.${advice}`;
    }
    return "";
  }

  #waitingText(status) {
    const [oldest] = this.#pending.values();
    if (!oldest || Date.now() - oldest.sentAt < SLOW_ANSWER) return status.doing ?? "";
    if (status.hearsWhileBusy) return "Waiting for the kernel…";
    return "Waiting for the kernel, which takes clicks once the running cell has ended…";
  }
}

function addStatus(part, className) {
  const element = part.appendChild(document.createElement("div"));
  element.className = className;
  element.setAttribute("role", "status");
  element.hidden = true;
  return element;
}

function setText(element, text) {
  if (element.textContent === text) return;
  element.textContent = text;
  element.hidden = !text;
}
