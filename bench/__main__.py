"""Measure the relay beside its baselines, in one run, and print Markdown tables."""

import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import click

from bench import contenders, offline
from bench.tables import table
from bench.threads import Thread

KB, MB = 1000, 1_000_000


def race(field, size, turns, gpt=False, **answer):
    """All take each turn in rotation. Gives the medians to first delta and end, the mean CPU and the first turn."""
    thread, name = Thread(size, gpt), str(time.time())
    cold = {who: contender.turn(thread, name, **answer)[1] for who, contender in field.items()}
    time.sleep(size / 10 / MB)  # The log stores a history that it has never seen.
    samples, cpu = {who: [] for who in field}, {who: contender.cpu() for who, contender in field.items()}
    for _ in range(turns):
        if not size:
            thread.rewind()
        thread.grow()
        for who, contender in field.items():
            samples[who].append(contender.turn(thread, name, **answer))
            time.sleep(0.005)  # The relay's writer threads finish on their own time, not the next contender's.
    return {
        who: {
            "first": median(first for first, _ in samples[who]),
            "end": median(end for _, end in samples[who]),
            "cpu": (contender.cpu() - cpu[who]) / turns,
            "cold": cold[who],
        }
        for who, contender in field.items()
    }


def memory(relay, size, turns):
    """Resident megabytes after a quarter of the turns, at the end, and the most seen after any turn."""
    thread, readings = Thread(size), []
    for number in range(turns):
        if number % 20 == 0:
            thread.rewind()
        thread.grow()
        relay.turn(thread, "memory")
        readings.append(relay.megabytes())
    return readings[turns // 4], readings[-1], max(readings)


@click.command()
@click.option("--peers", is_flag=True, help="Also install and measure codex-relay and LiteLLM.")
@click.option("--quick", is_flag=True, help="A tenth of the turns: enough to see that it runs.")
def main(peers, quick):
    scale = 10 if quick else 1
    with ExitStack() as stack:
        folder, port = Path(stack.enter_context(tempfile.TemporaryDirectory())), contenders.free_port()
        field = {
            "direct": stack.enter_context(
                contenders.running([sys.executable, "-m", "bench.upstream", str(port)], port, folder)
            )
        }
        for name in ("bare", "floor", "relaycore", *(contenders.PEERS if peers else ())):
            field[name] = stack.enter_context(contenders.start(name, port, folder))
        ours = {name: field[name] for name in ("bare", "floor", "relaycore")}

        sizes = {"100 KB": (100 * KB, 30), "1 MB": (MB, 30), "10 MB": (10 * MB, 30)}
        turns = {label: race(field, size, count // scale) for label, (size, count) in sizes.items()}
        turns |= {f"{label}, GPT": race(ours, sizes[label][0], 30 // scale, gpt=True) for label in ("1 MB", "10 MB")}
        rows = [
            [label, *(found[who]["end"] if who in found else "" for who in field)] for label, found in turns.items()
        ]
        rows += [
            [f"10 MB, {what}", *("" if who == "direct" else turns["10 MB"][who][key] for who in field)]
            for what, key in (("CPU", "cpu"), ("first turn", "cold"))
        ]
        table(["Milliseconds a turn", *field], rows)

        first = race(ours, 0, 100 // scale)
        few, many = (race(ours, 0, 20 // scale, deltas=count) for count in (500, 5000))
        small, large = (race(ours, 0, 10 // scale, delta_bytes=size) for size in (500 * KB, 5 * MB))
        resident = []
        for size, count in ((MB, 2000), (10 * MB, 200)):
            with contenders.start("relaycore", port, folder) as relay:
                resident.append(memory(relay, size, count // scale))
        rebuild, load, stored, transcript = offline.rebuild(folder / "rebuild", 1000 // scale)

    def versus(found, key, baseline):
        mine, theirs = found["relaycore"][key], found[baseline][key]
        return f"{mine / theirs:.2f} times ({mine:.1f} against {theirs:.1f} ms)"

    def growth(smaller, larger):
        return f"{larger['relaycore']['end'] / smaller['relaycore']['end']:.1f} times"

    delay = first["relaycore"]["first"] - first["bare"]["first"]
    table(
        ["", "Target", "Measured"],
        [
            ["A turn at 1 MB, against the floor", "1.5 times", versus(turns["1 MB"], "end", "floor")],
            ["A turn at 10 MB, against the floor", "1.5 times", versus(turns["10 MB"], "end", "floor")],
            ["CPU for 5,000 events, against bare", "1.25 times", versus(many, "cpu", "bare")],
            ["First text delta, after bare", "2 ms", f"{delay:.2f} ms"],
            ["Ten times the history", "12 times", growth(turns["1 MB"], turns["10 MB"])],
            ["Ten times the events", "12 times", growth(few, many)],
            ["Ten times the size of an event", "12 times", growth(small, large)],
            [
                "A cold rebuild, against an orjson load",
                "4 times",
                f"{rebuild / load:.1f} times ({rebuild:.0f} against {load:.0f} ms)",
            ],
            ["That log on disk", "", f"{stored / MB:.1f} MB for a transcript of {transcript / MB:.1f} MB"],
            [
                "Memory at 1 MB",
                "200 MB, level",
                "{:.0f} MB after a quarter, {:.0f} at the end, {:.0f} at most".format(*resident[0]),
            ],
            ["Memory at 10 MB", "400 MB", f"{resident[1][2]:.0f} MB at most"],
            ["Prompt kept from turn to turn", "100%", f"{offline.cache_kept(50 // scale):.2%}"],
        ],
    )


main()
