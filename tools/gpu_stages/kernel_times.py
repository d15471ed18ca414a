"""Where a step's time goes: the device's idle share, and its time by kernel (a CPU's operators)."""

import os
from collections import Counter
from collections.abc import Callable, Iterable

from torch.autograd import DeviceType
from torch.autograd.profiler_util import FunctionEvent
from torch.profiler import ProfilerActivity, profile, schedule

from tools.gpu_stages.stage import Stage

SHOWN = 8  # kernels in the table; the log has all
GPU_STEPS, CPU_STEPS = 16, 1


def busy_us(events: Iterable[FunctionEvent]) -> tuple[Counter[str], Counter[str]]:
    """Time and calls by name. Where events nest or overlap, the time goes to the earlier one."""
    times, calls, covered = Counter(), Counter(), float("-inf")
    for event in sorted(events, key=lambda each: (each.time_range.start, -each.time_range.end)):
        if event.time_range.end > covered:
            times[event.name] += event.time_range.end - max(covered, event.time_range.start)
            calls[event.name] += 1
            covered = event.time_range.end
    return times, calls


def report_kernels(stage: Stage, check: str, step: Callable[[], None]) -> None:
    """The tracer stays attached and slows later launches, so call this after all other timing."""
    # As PyTorch does for its own graphs, which may crash when the tracer is attached a second time.
    os.environ.update(TEARDOWN_CUPTI="0", DISABLE_CUPTI_LAZY_REINIT="1")
    count = GPU_STEPS if stage.on_gpu else CPU_STEPS

    def step_us() -> float:
        started = stage.now()
        for _ in range(count):
            step()
        return (stage.now() - started) * 1e6 / count

    untraced = step_us()
    # Tracing a GPU's host as well would slow it, and so add idle time.
    activity = ProfilerActivity.CUDA if stage.on_gpu else ProfilerActivity.CPU
    with profile(activities=[activity], schedule=schedule(wait=0, warmup=1, active=1)) as tracer:
        step_us()
        tracer.step()
        traced = step_us()
    # A graph's kernels belong to no operator, so they are taken from the device's own events.
    device = DeviceType.CUDA if stage.on_gpu else DeviceType.CPU
    times, calls = busy_us(
        event
        for event in tracer.events()
        if event.device_type == device and not event.is_user_annotation
    )
    if not times:
        raise RuntimeError("the profiler saw nothing run on the device")
    busy = times.total() / count
    stage.report(
        check,
        f"{1 - busy / traced:.0%} idle: {calls.total() / count:.0f} kernels take {busy / 1e3:.2f} "
        f"of {traced / 1e3:.2f} ms ({untraced / 1e3:.2f} untraced)",
    )
    for place, (name, time) in enumerate(times.most_common()):
        figures = f"{time / count:.0f} µs, {time / times.total():.0%}, {calls[name] / count:g} x"
        print(figures, name)
        if place < SHOWN:
            short = name.removeprefix("void ").replace("at::native::", "")
            stage.report(f"  kernel {place + 1}", f"{figures} {short:.70}")
