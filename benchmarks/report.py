"""The figures of one run as tables and a plot, with each held against its target."""

import os
import platform
import re
from importlib import metadata
from pathlib import Path

import matplotlib

DOCS = Path(__file__).parent.parent / "docs"
PEERS = ("Celery", "Dramatiq", "Huey", "Dask")
OURS = ("embedded", "embedded, cell tasks", "Redis")
# Each row's title, and its least ratios to the fastest peer: embedded, and on Redis.
ROWS = {
    "group": ("group of 5,000", 12, 8),
    "chord": ("chord of 2,000", 5, 4),
    "chain": ("chain of 200", 8, 5),
    "one": ("one round trip", 1.6, 1.2),
}


def milliseconds(seconds):
    return "–" if seconds is None else f"{seconds * 1000:,.{2 if seconds < 0.01 else 0}f}"


def table(header, rows):
    return "\n".join("| " + " | ".join(row) + " |" for row in [header, ["---"] * len(header), *rows])


def race_targets(races):
    for row, (title, embedded, on_redis) in ROWS.items():
        fastest = min(races[peer][row] for peer in PEERS if row in races[peer])
        ratios = [fastest / races[ours][row] for ours in OURS]
        met = min(ratios[:2]) >= embedded and ratios[2] >= on_redis
        yield [title, *(f"{ratio:.1f}×" for ratio in ratios), f"{embedded}× embedded, {on_redis}× Redis"], met


def scale_targets(store, scale):
    def micro(*names):
        return ", ".join(f"{scale[name] * 1e6:.0f}" for name in names) + " µs a step"

    sizes = "chord 10000", "chord 100000", "chord 1000000"
    growth = max(scale[sizes[1]] / scale[sizes[0]], scale[sizes[2]] / scale[sizes[1]])
    full, chains = "chord 10000 in a full store", ("chain 1000", "chain 10000")
    yield [f"{store}: chords of 10,000, 100,000 and 1,000,000", micro(*sizes), "under 1.5× a stage"], growth < 1.5
    yield [f"{store}: then 10,000 again", micro(full), "under 1.5× the first"], scale[full] < 1.5 * scale[sizes[0]]
    linear = scale[chains[1]] < 1.5 * scale[chains[0]]
    yield [f"{store}: chains of 1,000 and 10,000", micro(*chains), "under 1.5×"], linear
    sender = scale["sender bytes"]
    yield [f"{store}: the sender's peak memory", f"{sender:.0f} bytes a step", "under 1 kB"], sender < 1000


def other_targets(measures):
    def against(name, peer, label):
        ours, theirs = measures[name]["nbtasks"], measures[name][peer]
        return f"{ours:.2f} s; {label} {theirs:.2f} s", ours / theirs

    text, ratio = against("first_result", "dask", "Dask")
    yield ["from the import to the first result", text, "under a quarter"], ratio < 0.25
    text, ratio = against("sweep", "joblib", "joblib")
    yield ["the tutorial's scikit-learn sweep", text, "at most 10% longer"], ratio <= 1.1
    text, ratio = against("grid_search", "loky", "loky")
    yield ["`GridSearchCV` under the joblib backend", text, "at most 10% longer"], ratio <= 1.1
    few, many = measures["completions"]
    text = f"{few * 1e6:.0f}, {many * 1e6:.0f} µs a run"
    yield ["sending 1,000 and 10,000 runs, and `as_completed`", text, "under 1.5×"], many < 1.5 * few
    text, ratio = against("cpu_bound", "loop", "a plain loop")
    yield ["200 CPU-bound steps of 20 ms", f"{text}: {1 / ratio:.2f}×", "1.85×"], 1 / ratio >= 1.85
    slow = measures["slow_among_tiny"]
    title = "ten 1 s steps that hold the GIL among 2,000 tiny ones"
    yield [title, f"{slow['seconds']:.2f} s", "within 15% of 5 s"], slow["seconds"] <= 1.15 * slow["ideal"]
    wait = slow["longest wait"]
    yield ["there, the longest from a step's end to its result", f"{wait * 1000:.0f} ms", "50 ms"], wait <= 0.05
    yield from scale_targets("embedded", measures["scale"])
    yield from scale_targets("Redis", measures["redis scale"])
    text, ratio = against("large_array", "dask", "Dask")
    yield ["a 200 MB array there and back", text, "faster"], ratio < 1
    array = measures["large_array"]
    text = f"{array['shared seconds']:.2f} s, {array['shared stored'] / 1e6:.0f} MB stored"
    yield ["as a global and an argument of 100 steps", text, "stored once"], array["shared stored"] < 201e6
    text, ratio = against("frame_through_steps", "dask", "Dask")
    floor = f"writing six such files {measures['frame_through_steps']['files']:.2f} s"
    yield ["a 100 MB frame through five steps", f"{text}; {floor}", "twice Dask's time"], ratio <= 2
    views = measures["views"]
    text = f"{views['shown']:.2f} s; with no view {views['plain']:.2f} s"
    yield ["100,000 steps with a live view", text, "under 10% longer"], views["shown"] < 1.1 * views["plain"]
    slowest = max(views["first_sort"], views["sort"], views["search"])
    text = f"{views['first_sort']:.2f} s at first, then {views['sort']:.2f} s; {views['search']:.2f} s"
    yield ["sorting those steps; searching them", text, "1 s"], slowest < 1
    yield ["an idle kernel, workers and views", f"{views['idle']:.2%} of a core", "under 1%"], views["idle"] < 0.01
    before, after = measures["worker_memory"]["before"], measures["worker_memory"]["after"]
    text = f"{before / 1e6:.0f} MB, then {after / 1e6:.0f} MB"
    yield ["both executors' memory over a million steps", text, "within 10%"], after < 1.1 * before
    for kind, seconds in measures["on_dask"].items():
        text = f"{seconds['nbtasks']:.1f} s; Dask alone {seconds['dask']:.1f} s"
        title = f"on Dask, 2,000 steps that each {kind.removesuffix('s')} for 20 ms"
        yield [title, text, "at most 20% longer"], seconds["ratio"] <= 1.2
    text, ratio = against("rabbit", "celery", "Celery")
    yield ["the group of 5,000 through RabbitMQ", text, "as fast"], ratio <= 1


def health_targets(measures):
    for name, title, most in (
        ("global_through_helper", "an executor after 100 steps that read a 12 MB global through a helper", 60),
        ("failures_with_large_locals", "an executor after 20 steps that fail holding 50 MB", 100),
        ("changed_string_global", "an executor after a cell with a changed 20 MB string ran 20 times", 130),
        ("tasks_from_a_factory", "the sender after 100 tasks that each close over 2 MB", 20),
    ):
        growth = measures[name]["growth"] / 1e6
        yield [title, f"{growth:.0f} MB more", f"under {most} MB"], growth < most
    for name, store in ("turns", "embedded"), ("redis turns", "Redis"):
        worst = measures[name]["worst"]
        yield [f"{store}: one step behind a run of 50,000 starts after", f"{worst * 1000:.0f} ms", "1 s"], worst < 1
    for name, store in ("concurrency", "embedded"), ("redis concurrency", "Redis"):
        ratio, memory = measures[name]["ratio"], measures[name]["memory"] / 1e6
        title = f"{store}: 20,000 steps that wait 0.3 s, 1,000 at once, against bare asyncio"
        yield [title, f"{ratio:.2f}×, {memory:.0f} MB", "1.2×, under 150 MB"], ratio <= 1.2 and memory < 150
    late, rate = measures["countdown"]["worst"], measures["rate_limit"]["rate"]
    yield ["a countdown ends late by", f"{late * 1000:.0f} ms", "50 ms"], late < 0.05
    yield ["starts a second under a limit of 50", f"{rate:.1f}", "45 to 50"], 45 <= rate <= 50.5
    for name, title in (
        ("replaced_outputs", "the output of each of 250 and 1,000 replaced members"),
        ("grown_iteration", "`iterate()` over 250 and 1,000 members that each add one"),
    ):
        small, large = measures[name]
        yield [title, f"{small * 1e6:.0f}, {large * 1e6:.0f} µs a member", "under 1.5×"], large < 1.5 * small


def plot(races):
    matplotlib.use("agg")
    import matplotlib.pyplot as plt

    figure, panels = plt.subplots(1, len(ROWS), figsize=(11, 2.8), sharey=True, layout="constrained")
    names = [f"nbtasks, {name}" if name in OURS else name for name in races]
    for panel, (row, (title, _, _)) in zip(panels, ROWS.items(), strict=True):
        times = [race.get(row) for race in races.values()]
        colours = ["#1976d2" if name in OURS else "#9e9e9e" for name in races]
        bars = panel.barh(names, [1000 * (time or 0) for time in times], color=colours)
        panel.bar_label(bars, list(map(milliseconds, times)), padding=3, fontsize=9)
        panel.set(title=f"{title}, ms", xticks=[], xmargin=0.3)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.savefig(DOCS / "images/performance.png", dpi=110, metadata={"Software": None})


def write(races, measures, redis_version):
    """Returns a sentence if a target was missed."""
    ratios, others = list(race_targets(races)), [*other_targets(measures), *health_targets(measures)]
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in (*PEERS, "joblib"))

    def judged(targets):
        return [[*row, "met" if met else "**missed**"] for row, met in targets]

    parts = [
        f"{platform.system()} on {platform.machine()} with {os.cpu_count()} cores, Python {platform.python_version()}, "
        f"Redis {redis_version};\n{versions}.",
        "![Each queue's time on the four rows of the table below](images/performance.png)",
        table(
            ["Milliseconds", *(f"nbtasks, {name}" for name in OURS), *PEERS],
            [[title, *(milliseconds(race.get(row)) for race in races.values())] for row, (title, *_) in ROWS.items()],
        ),
        table(["Against the fastest peer", *OURS, "Target", ""], judged(ratios)),
        table(["", "Measured", "Target", ""], judged(others)),
        table(
            ["200 steps share a million items", "as an argument", "as a global", "Dask, with no copies"],
            [
                [f"in a {kind}", *(f"{seconds[way]:.2f} s" for way in ("argument", "variable", "dask"))]
                for kind, seconds in measures["shared_containers"].items()
            ],
        ),
        "Through a 500-line helper module that imports pandas and scikit-learn, a cell's task takes "
        f"{milliseconds(measures['helper']['group'])} ms for\n"
        f"the group, and {milliseconds(measures['helper']['one'])} ms for the round trip.",
        f"joblib, which keeps nothing, maps {measures['tiny_with_joblib']['rate']:,.0f} tiny calls a second; "
        f"the embedded store runs {5000 / races['embedded']['group']:,.0f}.",
    ]
    page, figures = DOCS / "performance.md", "\n\n".join(parts)
    marked = re.compile(r"(?<=<!-- make bench -->\n).*(?=<!-- end -->)", re.DOTALL)
    page.write_text(marked.sub(lambda _: f"\n{figures}\n\n", page.read_text("utf-8")), "utf-8")
    plot(races)
    print(figures)
    missed = [row[0] for row, met in ratios + others if not met]
    return f"Missed: {'; '.join(missed)}" if missed else None
