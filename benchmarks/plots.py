"""Draws the records of `table.py`."""

from operator import itemgetter

from matplotlib.figure import Figure

from targets import medians, over

NAMES = {
    "openmpi": "Open MPI (system)",
    "openmpi5": "Open MPI 5",
    "mpich": "MPICH",
    "intel": "Intel MPI",
}


def size_label(size, _=None):
    unit = min(2, (int(size).bit_length() - 1) // 10)
    return f"{size / 1024**unit:g} {('B', 'KiB', 'MiB')[unit]}"


def draw(path, title, measure, lines):
    lines = {label: points for label, points in lines.items() if points}
    if not lines:
        return
    figure = Figure(figsize=(8, 4.2), layout="constrained")
    axes = figure.add_subplot(title=title, ylabel=measure, yscale="log")
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(size_label)
    for label, points in lines.items():
        axes.plot(*zip(*sorted((size, y) for (_, size), y in points.items())), ".-", label=label)
    if "Ringfuse's" in measure:
        axes.axhline(1, color="black", linewidth=1)
        axes.set_yticks([0.5, 1, 1.5, 2, 3, 5, 10], ["0.5", "1", "1.5", "2", "3", "5", "10"])
        axes.minorticks_off()
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=110)


def draw_losses(path, curves):
    figure = Figure(figsize=(8, 4.2), layout="constrained")
    title = "A byte-level transformer on two hosts at 100 Mbit/s"
    axes = figure.add_subplot(title=title, xlabel="seconds of training", ylabel="validation loss")
    rivals = {"gloo_fp16": "DDP on Gloo, fp16", "gloo_powersgd": "DDP on Gloo, PowerSGD"}
    for name, curve in curves.items():
        axes.plot(*zip(*curve), ".-", label=rivals.get(name, f"Ringfuse, {name}"))
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=110)


def draw_all(records, directory):
    for record in records:
        if "curves" in record:
            draw_losses(directory / "loss.png", record["curves"])

    speedup = "MPI's time over Ringfuse's"
    lines = {name: medians(records, job, "staged", over("mpi")) for job, name in NAMES.items()}
    draw(directory / "allreduce.png", "Allreduce, two ranks on one host", speedup, lines)

    others = ("broadcast", "allgather", "reducescatter", "alltoall")
    lines = {name: medians(records, "openmpi", name, over("mpi")) for name in others}
    for ranks in (4, 8):
        points = medians(records, f"crowded/{ranks}", "allreduce", over("mpi"))
        lines[f"allreduce, {ranks} ranks"] = points
    draw(directory / "collectives.png", "Beside Open MPI, on one host", speedup, lines)

    libraries = ("ringfuse", "mpi4py", "gloo", "horovod")
    lines = {name: medians(records, "python", "blocking", itemgetter(name)) for name in libraries}
    draw(directory / "python.png", "Allreduce of a torch tensor, two ranks", "microseconds", lines)
