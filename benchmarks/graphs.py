"""How a graph's cost grows. `python -m benchmarks.graphs` prints microseconds of CPU time for each node, as JSON."""

import functools
import json
import time

from nbtasks import App

SIZES = (3_000, 30_000)


def per_node(action, nodes):
    began = time.process_time()
    action()
    return round((time.process_time() - began) / nodes * 1e6, 1)


def main():
    app = App("graphs")
    call = app.task(lambda *values: 1, name="call")

    def ladder(nodes):
        return functools.reduce(lambda top, _: call.lazy(call.lazy(top), call.lazy(top)), range(nodes // 3), 0)

    def wide(nodes):
        shared = call.lazy()
        return call.lazy([call.lazy(shared, number) for number in range(nodes)])

    sender = app._engine.sender()
    sender.prepare(ladder(3))
    ladder(3)._repr_html_()
    figures = {}
    for build in ladder, wide:
        for nodes in SIZES:
            flow = build(nodes)
            figures[f"{build.__name__} of {nodes}"] = {
                "compile": per_node(functools.partial(sender.prepare, flow), nodes),
                "draw": per_node(flow._repr_html_, nodes),
            }
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
