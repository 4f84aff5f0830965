"""Runs the checks in order, and prints a line for each."""

import textwrap
from collections.abc import Callable
from functools import partial

from epd.doctor import machine, trial
from epd.doctor.finding import Finding
from epd.doctor.model import ModelChecks
from epd.settings import Settings
from llm_service.engine.options import EngineOptions
from protocol.errors import SetupError


def run(settings: Settings) -> int:
    failures = []

    def passes(name: str, check: Callable[[], Finding]) -> bool:
        try:
            finding = check()
        except SetupError as error:
            failures.append(name)
            _show("FAIL", name, str(error))
            return False
        _show("warn" if finding.is_warning else "ok", name, finding.text)
        return True

    passes("Software", machine.check_software)
    passes("CPU", machine.check_cpu)
    has_devices = passes("GPUs", partial(machine.check_gpus, settings))
    can_compute = has_devices and passes("Compiler", partial(machine.check_compiler, settings))
    passes("Shared memory", partial(machine.check_shared_memory, settings))
    has_folder = passes("Temporary folder", machine.check_temporary_folder)
    passes("Network", partial(machine.check_network, settings))
    model = ModelChecks(settings)
    if passes("Model", model.check_files):
        passes("Disk", model.check_disk)
        if has_devices:
            passes("Memory", model.check_fit)
    has_ranks = can_compute and has_folder and settings[EngineOptions].num_ranks > 1
    if has_ranks and passes("Collectives", partial(trial.check_collectives, settings)):
        passes("Layout", partial(trial.check_layout, settings))
    print(f"\nFailed: {', '.join(failures)}." if failures else "\nNothing stands in the way of `epd serve`.")
    return int(bool(failures))


def _show(verdict: str, name: str, text: str) -> None:
    heading = f"{verdict:<6}{name:<18}"
    print(heading + textwrap.indent(text, " " * len(heading)).lstrip(), flush=True)
