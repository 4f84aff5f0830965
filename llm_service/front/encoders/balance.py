"""Takes queued units back from an encoder that has fallen behind: one that slowed down, or was alone in a burst."""

from collections.abc import Callable, Sequence

from llm_service.front.encoders.remote import RemoteEncoder
from protocol.fleet import Forecast
from protocol.units import Unit

# A move sends the source again and may waste a decode, so it must halve the wait and save this many seconds.
MIN_GAIN_SECONDS = 0.5


def recall_misplaced(encoders: Sequence[RemoteEncoder], can_take: Callable[[RemoteEncoder, Unit], bool]) -> None:
    forecast = Forecast(encoders)
    finish = {encoder: forecast.finish(encoder) for encoder in encoders}
    for behind in sorted(encoders, key=finish.__getitem__, reverse=True):
        ahead = [other for other in encoders if 2 * finish[other] < finish[behind]]
        if not ahead:
            return
        for number, unit in behind.queued():
            takers = [other for other in ahead if can_take(other, unit)]
            if not takers or not forecast.is_measured(unit.tower):
                continue
            cost = max(unit.cost, 1)
            offers = {other: finish[other] + forecast.seconds(other, unit.tower, cost) for other in takers}
            best = min(offers, key=offers.__getitem__)
            if finish[behind] < offers[best] + max(offers[best], MIN_GAIN_SECONDS):
                break
            behind.recall(number)
            finish[behind] -= forecast.seconds(behind, unit.tower, cost)
            finish[best] = offers[best]
