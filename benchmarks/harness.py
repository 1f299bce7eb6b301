"""The one way that speed and memory are measured.

The sides of a comparison run in one process, in alternating order, for many short rounds. The
result is the median of the rounds' ratios, so drift in the machine's speed cancels. The first
call, which traces and compiles, is timed apart.
"""

import gc
import os
import re
import statistics
import sys
import time
from dataclasses import dataclass

import tensorflow as tf

ROUND_SECONDS = 0.03
# Only this allocator counts every byte. It isn't the default one, so times are taken without it.
MEMORY = os.environ.get("TF_CPU_ALLOCATOR_USE_BFC") == "true"


@dataclass
class Side:
    first_call: float
    times: list
    peak_bytes: int

    @property
    def time(self):
        return statistics.median(self.times)


def _seconds(function, calls=1):
    start = time.perf_counter()
    for _ in range(calls):
        function()
    return (time.perf_counter() - start) / calls


def _peak_bytes(function):
    """The most that one call adds to what TensorFlow has allocated."""
    if not MEMORY:
        return 0
    tf.config.experimental.reset_memory_stats("CPU:0")
    before = tf.config.experimental.get_memory_info("CPU:0")["current"]
    function()
    return max(tf.config.experimental.get_memory_info("CPU:0")["peak"] - before, 0)


def measure(functions, rounds=21):
    """A `Side` for each function. They must have finished their work when they return.

    If the last side seems to lose, up to four times as many rounds are run, and all count.
    """
    gc.collect()
    sides = [Side(_seconds(function), [], _peak_bytes(function)) for function in functions]
    calls = [max(int(ROUND_SECONDS / _seconds(function, 2)), 1) for function in functions]
    turns = list(zip(functions, calls, sides, strict=True))
    for done in range(1 if MEMORY else 4 * rounds):
        if done >= rounds and speedup(sides[0], sides[-1]) > 1:
            break
        for function, count, side in turns:
            side.times.append(_seconds(function, count))
        turns.reverse()
    return sides


def speedup(stock, ours):
    return statistics.median(a / b for a, b in zip(stock.times, ours.times, strict=True))


class Table:
    """Prints comparisons as Markdown. A pattern on the command line selects rows."""

    def __init__(self, title):
        self._head = (
            f"\n| {title} | Stock ms | Ours ms | Speed | First call s |{' Peak MB |' * MEMORY}\n"
            f"|---|--:|--:|--:|--:|{'--:|' * MEMORY}\n"
        )

    def compare(self, name, make_stock, make_ours, rounds=21, steps=1):
        """Each `make_…` returns the function to time, or a list of them; the fastest counts.

        The first call is marked if it takes over 1.5 times stock's, and 200 steps don't make up
        for that. One call takes `steps` steps.
        """
        if not re.search(" ".join(sys.argv[1:]), name):
            return None
        rivals = make_stock()
        rivals = rivals if isinstance(rivals, list) else [rivals]
        *others, ours = measure([*rivals, make_ours()], rounds)
        stock = min(others, key=lambda side: side.time)
        lead, gain = ours.first_call - stock.first_call, (stock.time - ours.time) / steps
        late = "!" * (lead > max(0.5 * stock.first_call, 200 * gain))
        print(
            f"{self._head}| {name} | {_ms(stock.time)} | {_ms(ours.time)} "
            f"| {speedup(stock, ours):.2f}× "
            f"| {stock.first_call:.2f} → {ours.first_call:.2f}{late} |"
            + f" {stock.peak_bytes / 1e6:.0f} → {ours.peak_bytes / 1e6:.0f} |"
            * MEMORY,
            flush=True,
        )
        self._head = ""
        return ours


def _ms(seconds):
    return f"{seconds * 1e3:.0f}" if seconds >= 0.1 else f"{seconds * 1e3:.3g}"


def epoch_runner(model, dataset, **options):
    """A function that runs one more epoch of `fit`."""
    return lambda: model.fit(dataset, verbose=0, shuffle=False, **options)


def without_autotuning(dataset):
    """Autotuning stalls the first step of some epochs, which would drown the difference."""
    options = tf.data.Options()
    options.autotune.enabled = False
    return dataset.with_options(options)
