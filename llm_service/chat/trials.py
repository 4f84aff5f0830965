"""Grammars that wait for their trial, and the verdicts on recent ones."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from llm_service.chat.grammar_trial import find_fault
from protocol.errors import RequestError

_NUM_AT_ONCE = 4
_NUM_VERDICTS = 128


@dataclass(frozen=True)
class Trial:
    grammar: str
    param: str  # the request's field that it was written from


class Trials:
    """Trials have threads of their own, so only a request with a new grammar can wait behind a slow one."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(_NUM_AT_ONCE, "trial")
        self._faults: dict[str, str] = {}  # by grammar, oldest first; empty for one that passed
        self._lock = threading.Lock()

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def wait_for(self, trial: Trial) -> None:
        """A cancelled request gives up its turn."""
        if (fault := self._faults.get(trial.grammar)) is None:
            return await asyncio.get_running_loop().run_in_executor(self._threads, self.run, trial)
        _judge(trial, fault)

    def run(self, trial: Trial) -> None:
        """Blocking."""
        if (fault := self._faults.get(trial.grammar)) is None:
            fault = find_fault(trial.grammar)
            with self._lock:
                self._faults[trial.grammar] = fault
                if len(self._faults) > _NUM_VERDICTS:
                    del self._faults[next(iter(self._faults))]
        _judge(trial, fault)


def _judge(trial: Trial, fault: str) -> None:
    if fault:
        subject = "format" if trial.param == "structured_outputs" else "JSON schema"
        raise RequestError(f"The {subject} in {trial.param} cannot be enforced: {fault}.", trial.param)
