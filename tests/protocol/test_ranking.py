from collections import Counter
from types import SimpleNamespace

from protocol.fleet import rank
from protocol.messages import Status

KEYS = [b"%d" % number for number in range(600)]


class Worker:
    def __init__(self, name, **status):
        self.link, self.owed = SimpleNamespace(address=name, round_trip=0.0, status=Status(**status)), Counter()


def place_all(workers):
    for key in KEYS:
        rank(workers, key, "vision", 1).owed["vision"] += 1
    return [worker.owed["vision"] for worker in workers]


def test_losing_a_worker_moves_only_its_keys():
    workers = [Worker(name) for name in "abc"]
    homes = {key: rank(workers, key, "vision", 1) for key in KEYS}
    assert min(Counter(homes.values()).values()) > 150
    assert all(rank(workers[1:], key, "vision", 1) is home for key, home in homes.items() if home is not workers[0])


def test_a_burst_is_shared_by_pace_and_backlog():
    assert place_all([Worker(name) for name in "abc"]) == [200, 200, 200]
    fast, slow = place_all([Worker("a", pace={"vision": 1.0}), Worker("b", pace={"vision": 3.0})])
    assert abs(fast - 450) <= 1 and abs(slow - 150) <= 1
    assert place_all([Worker("a", pace={"vision": 1.0}, backlog=100.0), Worker("new")]) == [250, 350]


def test_noise_in_the_measured_pace_does_not_skew_a_request():
    for start in range(0, 600, 12):
        workers = [Worker(name, pace={"vision": pace}) for name, pace in zip("abc", (1.0, 1.1, 1.25), strict=True)]
        for count, key in enumerate(KEYS[start : start + 12], 1):
            rank(workers, key, "vision", 1).owed["vision"] += 1
            shares = [worker.owed["vision"] for worker in workers]
            assert max(shares) == -(-count // 3) and min(shares) == count // 3
