"""`ringfuse run`, which is also `horovodrun`."""

from __future__ import annotations

import argparse
import contextlib
import functools
import shlex
import signal
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn

from .._base.environment import COMPRESSION_VARIABLE, COMPRESSIONS, REPLACE_VARIABLE, is_replaced
from .._core import __version__
from .._launch import slurm
from .._launch.choice import launcher_for
from .._launch.elasticity import choose_elasticity
from .._launch.grace import ENDING_SIGNALS, SECONDS_TO_END, WARNING_SIGNALS, grace_seconds
from .._launch.launcher import JobFailed, Terminated
from .._launch.mpi.finding import choose_mpi
from .._launch.plan import Plan, choose_hosts, split_interfaces
from .._launch.tuning import MEANINGS, SETTINGS, read_config, value_of
from .doctor.build import HOROVOD_VERSION, format_build


class _Refuse(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *details: object) -> NoReturn:
        parser.error(f"{details[-1]} {self.const}")


def _make_parser(program: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        program,
        usage="%(prog)s -np N [-H HOSTS | --hostfile FILE] [options] COMMAND ...",
        description="Runs COMMAND as the ranks of one job.",
    )
    add = parser.add_argument
    version = HOROVOD_VERSION if program == "horovodrun" else f"ringfuse {__version__}"
    add("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    add(
        "-np", "--num-proc", type=int, metavar="N", help="the number of ranks; in Slurm, one a task"
    )
    add("-H", "--hosts", help="such as host1:2,host2:2; the default is this host, or Slurm's nodes")
    add("-hostfile", "--hostfile", metavar="FILE", help="lines such as: host1 slots=2")
    add("-p", "--ssh-port", type=int, metavar="PORT", help="the port of ssh on the other hosts")
    add("-i", "--ssh-identity-file", metavar="FILE", help="the private key for ssh")
    add(
        *("--network-interfaces", "--network-interface"),
        action="append",
        default=[],
        metavar="A,B",
        help="the interfaces that carry the ranks' traffic",
    )
    add("--start-timeout", type=int, metavar="SECONDS", help="for all ranks to start (30)")
    add("--stop-grace-seconds", metavar="SECONDS", help="between a signal and SIGKILL (5)")
    add("--output-filename", metavar="DIR", help="also write DIR/rank.N/stdout and stderr")
    add(
        "-prefix-timestamp",
        "--prefix-output-with-timestamp",
        action="store_true",
        help="put the time before each line of output",
    )
    add("--config-file", metavar="FILE", help="settings in YAML; flags win")
    add("--debug", metavar="DIR", help="save loss, weights and gradients for `ringfuse debug`")
    add("--debug-config", metavar="FILE", help="what else to save: a DebugHookConfig in JSON")
    add("--profile", metavar="DIR", help="record where the time goes, for `ringfuse report`")
    add("--profile-config", metavar="FILE", help="a ProfilerConfig in JSON; it may change later")
    add(
        "--replace",
        type=str.lower,
        choices=["gloo"],
        help="serve every group of torch.distributed that asks for Gloo",
    )
    add(
        "--compression",
        type=str.lower,
        choices=COMPRESSIONS,
        help="for the gradients of DistributedOptimizer, tapes and DDP; the integers apply only "
        "between hosts",
    )
    add("--mpi-args", default="", metavar="ARGS", help="more for mpirun")
    add("--binding-args", default="", metavar="ARGS", help="for mpirun, in place of --bind-to none")
    add("--tcp", action="store_true", help="keep NCCL off InfiniBand")
    add("--verbose", action="store_true", help="show the commands that start the ranks")
    add("--disable-cache", action="store_true", help="accepted: nothing is cached")
    add("-cb", "--check-build", action="store_true", help="list what is available, and exit")
    add("-v", "--version", action="version", version=version)
    controller = parser.add_mutually_exclusive_group()
    for name, meaning in (("mpi", "use MPI: the default, if found"), ("gloo", "use plain TCP")):
        controller.add_argument(
            f"--{name}", dest="controller", action="store_const", const=name, help=meaning
        )
    add(
        "--jsrun",
        action=_Refuse,
        nargs=0,
        const="is not supported; use --mpi",
        help=argparse.SUPPRESS,
    )

    add = parser.add_argument_group("elastic training, which the first two turn on").add_argument
    add("--min-np", "--min-num-proc", type=int, metavar="N", help="the fewest ranks to go on with")
    add("--host-discovery-script", metavar="COMMAND", help="prints HOST:SLOTS lines each second")
    add("--max-np", "--max-num-proc", type=int, metavar="N", help="the most ranks to grow to")
    add("--slots-per-host", type=int, metavar="N", help="where the script prints none (1)")
    add("--reset-limit", type=int, metavar="N", help="the most changes of the ranks")
    add("--elastic-timeout", type=int, metavar="SECONDS", help="to wait for enough ranks (600)")
    add(
        "--blacklist-cooldown-range",
        type=int,
        nargs=2,
        metavar=("LO", "HI"),
        help="seconds until a lost slot is used again (never)",
    )

    add = parser.add_argument_group("settings, which become HOROVOD_ variables").add_argument
    for setting in SETTINGS:
        meaning = MEANINGS.get(setting.variable, "accepted for Horovod's scripts; has no effect")
        if setting.opposite:
            switch = functools.partial(add, dest=setting.key, action="store_const")
            switch(setting.flag, const="true", help=meaning)
            switch(setting.opposite, const="false", help=f"the opposite of {setting.flag}")
        elif setting.flag:
            add(setting.flag, dest=setting.key, metavar="VALUE", help=meaning)
    return parser


def _parse(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> argparse.Namespace:
    # argparse never sees the command's own arguments, since it would reject or drop some.
    for index, argument in enumerate(arguments):
        if argument == "--":
            options = parser.parse_args(arguments[:index])
            options.command = arguments[index + 1 :]
            return options
        if argument[:1] == "-" or (index and arguments[index - 1].startswith("--bl")):
            continue  # After --blacklist-cooldown-range, one value is not enough to parse.
        if (options := parser.parse_args(arguments[: index + 1])).command:
            options.command = arguments[index:]
            return options
    return parser.parse_args(arguments)


def _debugging(options: argparse.Namespace) -> contextlib.AbstractContextManager[dict[str, str]]:
    if options.debug is None:
        if options.debug_config:
            raise ValueError("--debug-config needs --debug DIR")
        return contextlib.nullcontext({})
    from ..debugger._record.launching import capturing

    return capturing(options.debug, options.debug_config)


def _profiling(options: argparse.Namespace, plan: Plan) -> contextlib.AbstractContextManager[Plan]:
    if options.profile is None:
        if options.profile_config:
            raise ValueError("--profile-config needs --profile DIR")
        return contextlib.nullcontext(plan)
    from ..profiler._record.launching import profiling

    return profiling(plan, options.profile, options.profile_config, options.debug)


def _allocated_tasks(options: argparse.Namespace) -> dict[str, int]:
    has_hosts = options.hosts or options.hostfile or options.host_discovery_script
    return {} if has_hosts else slurm.allocated_tasks()


def _make_plan(options: argparse.Namespace, more: dict[str, str]) -> Plan:
    settings = read_config(options.config_file) if options.config_file else {}
    for setting in SETTINGS:
        if (text := getattr(options, setting.key)) is not None:
            settings[setting.variable] = value_of(setting, text, setting.flag)
    variables = {f"HOROVOD_{name}": value for name, value in settings.items()} | more
    if options.replace:
        kept = ["sagemaker"] * is_replaced("sagemaker")
        variables[REPLACE_VARIABLE] = ",".join([options.replace, *kept])
    if options.compression:
        variables[COMPRESSION_VARIABLE] = options.compression
    if options.tcp:
        variables["NCCL_IB_DISABLE"] = "1"
    tasks = _allocated_tasks(options)
    if options.num_proc is None and not tasks:
        raise ValueError("-np is required, unless Slurm's tasks give the hosts")
    size = sum(tasks.values()) if options.num_proc is None else options.num_proc
    allocation = slurm.spread(max(size, options.max_np or 0), tasks) if tasks else []
    elastic = choose_elasticity(
        size,
        min_size=options.min_np,
        max_size=options.max_np,
        discovery_script=options.host_discovery_script,
        slots_per_host=options.slots_per_host,
        reset_limit=options.reset_limit,
        cooldown_range=options.blacklist_cooldown_range,
        timeout=options.elastic_timeout,
    )
    return Plan(
        options.command,
        choose_hosts(size, options.hosts, options.hostfile, elastic, allocation),
        choose_mpi(settings.get("CONTROLLER"), elastic is not None),
        variables,
        interfaces=split_interfaces(options.network_interfaces),
        mpi_arguments=shlex.split(options.binding_args) + shlex.split(options.mpi_args),
        ssh_port=options.ssh_port,
        ssh_identity_file=options.ssh_identity_file,
        start_timeout=options.start_timeout,
        grace_seconds=grace_seconds(SECONDS_TO_END, options.stop_grace_seconds),
        output_directory=options.output_filename,
        timestamps=options.prefix_output_with_timestamp,
        verbose=options.verbose,
        elastic=elastic,
    )


def _terminate(number: int) -> NoReturn:
    raise Terminated(number)


def _on_signals(end: Callable[[int], object], warn: Callable[[int], object]) -> None:
    for numbers, handler in (ENDING_SIGNALS, end), (WARNING_SIGNALS, warn):
        for number in numbers:
            if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
                signal.signal(number, lambda number, _, handler=handler: handler(number))  # type: ignore[misc]


def main(arguments: Sequence[str] | None = None, program: str = "horovodrun") -> int:
    parser = _make_parser(program)
    options = _parse(parser, sys.argv[1:] if arguments is None else arguments)
    if options.check_build:
        print(format_build())
        return 0
    if not options.command or (options.num_proc is None and not slurm.in_slurm()):
        parser.error("both -np and a command are required")
    is_elastic = options.min_np is not None or options.host_discovery_script is not None
    if is_elastic and (options.debug or options.profile):
        parser.error("--debug and --profile keep files by rank, which an elastic job changes")
    _on_signals(_terminate, lambda _: None)
    try:
        with (
            _debugging(options) as variables,
            _profiling(options, _make_plan(options, variables)) as plan,
        ):
            launcher = launcher_for(plan)
            _on_signals(launcher.terminate, launcher.forward)
            try:
                launcher.run()
            finally:
                _on_signals(_terminate, lambda _: None)
    except Terminated as termination:
        return 128 + termination.number
    except (ImportError, JobFailed, OSError, ValueError) as error:
        sys.stderr.write(f"{program}: {error}\n")
        return error.status if isinstance(error, JobFailed) else 1
    return 0
