import base64
import io
import json
import re
from collections import Counter

import av
import numpy as np
import pytest

from epd.bench.options import BenchOptions, WorkloadOptions
from epd.bench.workload import Dialect, Workload
from protocol.errors import SetupError


def workload(seed=0, **options):
    small = {"image_size": "50x30", "video_size": "48x32", "media_seconds": 0.5}
    return Workload(WorkloadOptions(**small | options), Dialect("m", (32, 255)), seed)


def files(requests):
    found = (re.findall(rb'(?:base64,|"data":")([^"]+)', request.body) for request in requests)
    return [base64.b64decode(text) for texts in found for text in texts]


def test_a_seed_gives_one_run_in_the_shares_asked_and_nothing_repeats():
    options = {"mix": "text:3,image,video,audio", "num_prompts": 12, "media_per_request": 2}
    requests = workload(**options).requests()
    assert requests == workload(**options).requests()
    assert Counter(request.kind for request in requests) == {"text": 6, "image": 2, "video": 2, "audio": 2}
    everything = requests + workload(**options).warmups(1) + workload(seed=1, **options).requests()
    assert len(set(everything)) == 12 + 4 + 12
    assert len(set(files(everything))) == 12 + 6 + 12


def test_files_repeat_when_asked():
    requests = workload(mix="image", num_prompts=6, distinct_media=2).requests()
    assert list(Counter(files(requests)).values()) == [3, 3]
    assert len(set(requests)) == 6


def test_files_have_the_size_and_length_asked():
    image, video, audio = (av.open(io.BytesIO(data)) for data in files(workload(mix="image,video,audio").warmups(1)))
    assert [(frame.width, frame.height) for frame in image.decode()] == [(50, 30)]
    assert [(frame.width, frame.height) for frame in video.decode()] == [(48, 32)] * 5
    assert video.duration == audio.duration == av.time_base // 2


def test_extra_body_wins():
    (request,) = workload(num_prompts=1, extra_body='{"temperature": 0.7}').requests()
    assert json.loads(request.body)["temperature"] == 0.7


def test_arrivals_are_poisson_at_the_rate():
    gaps = np.diff(workload(num_prompts=5000).arrivals(20))
    assert gaps.mean() == pytest.approx(0.05, rel=0.002)
    assert gaps.std() == pytest.approx(0.05, rel=0.05)


@pytest.mark.parametrize(
    ("group", "name", "value"),
    [
        *((WorkloadOptions, "mix", mix) for mix in ("", "photo", "text:0", "text:x")),
        (WorkloadOptions, "image_size", "512"),
        (WorkloadOptions, "video_size", "33x32"),
        (WorkloadOptions, "extra_body", "[]"),
        (WorkloadOptions, "num_prompts", 0),
        (BenchOptions, "goodput", "ttft"),
        (BenchOptions, "plot", "run.doc"),
    ],
)
def test_a_bad_setting_is_named(group, name, value):
    with pytest.raises(SetupError, match="--" + name.replace("_", "-")):
        group(**{name: value})
