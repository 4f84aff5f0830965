import asyncio
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import pytest

from llm_service.front.ahead import Ahead
from llm_service.front.files import FileGone, FileStore
from protocol.errors import RequestError, Unavailable

MEGABYTE = bytes(1_000_000)


@pytest.fixture
def store(tmp_path):
    with closing(FileStore(max_bytes=3_000_000, max_seconds=100, folder=str(tmp_path))) as store:
        yield store


def add(store, data=MEGABYTE, **options):
    return store.add(data, "", filename="a", purpose="user_data", **options)


def test_the_file_used_longest_ago_makes_room(store, tmp_path):
    first, second, third = (add(store) for _ in range(3))
    store.find_upload(first.id)
    fourth = add(store)
    assert store.uploads("") == [first, third, fourth]
    assert sum(path.stat().st_size for path in tmp_path.glob("*/file-*")) == 3_000_000
    with pytest.raises(FileGone):
        store.read(second)
    with pytest.raises(RequestError, match="--file-cache-bytes"):
        add(store, MEGABYTE * 4)


def test_tiny_files_are_bounded_in_number(store):
    for _ in range(100):
        add(store, b"?")
    assert len(store.uploads("")) < 50


def test_expired_files_leave_the_disk_and_none_outlasts_the_limit(store):
    brief = add(store, seconds=1e-6)
    long = add(store, seconds=10**6)
    store.delete_expired()
    assert not store.path(brief).exists() and store.path(long).exists()
    assert long.expires_at - long.created_at == pytest.approx(100)


def test_media_under_a_uuid_cannot_be_reached_as_an_upload(store):
    store.add_under_uuid(b"?", "a", "salt")
    store.add_under_uuid(MEGABYTE * 4, "large", "salt")  # which is not kept, and no failure
    assert not store.uploads("salt")
    with pytest.raises(FileGone):
        store.find_upload(store.find_under_uuid("a", "salt").id)


def test_stores_that_share_a_folder_share_its_files_and_its_bound(store, tmp_path):
    with closing(FileStore(3_000_000, 100, str(tmp_path))) as other, ThreadPoolExecutor(4) as threads:
        assert other.read(other.find_upload(add(store, b"shared").id)) == b"shared"
        list(threads.map(add, [store, other] * 10))
        assert len(other.uploads("")) == len(list(tmp_path.glob("*/file-*"))) == 3


def test_a_cleaned_folder_loses_its_files_and_no_more(store, tmp_path):
    lost = add(store)
    shutil.rmtree(tmp_path)
    with pytest.raises(FileGone):
        store.find_upload(lost.id)
    kept = add(store, b"new")
    assert store.read(kept) == b"new"
    with closing(FileStore(10**7, 100, str(store.path(kept)))) as broken, pytest.raises(Unavailable, match="-dir"):
        add(broken)


def test_a_temporary_folder_goes_with_its_store_or_with_the_next(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    (tmp_path / "epd-files-killed/files-v1").mkdir(parents=True)
    with closing(FileStore(10**7, 100)) as first, closing(FileStore(10**7, 100)) as second:
        file = add(first)
        add(second)
        assert first.read(file) == MEGABYTE
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("num_encoders", "expected"), [(1, [0, 1, 2]), (0, [])])
def test_uploads_wait_for_live_units_and_on_the_model_s_own_machine_for_its_answers(num_encoders, expected):
    encoded = []
    generating = [True]

    async def encode(work, owner):
        encoded.append(work)

    async def run():
        ahead = Ahead(SimpleNamespace(num_encoders=num_encoders, encode=encode), is_generating=lambda: generating[0])
        with ahead.giving_way():
            encoding = asyncio.create_task(ahead.encode(range(3)))
            await asyncio.sleep(0.1)
            assert not encoded
        await asyncio.wait([encoding], timeout=5 if expected else 0.1)
        assert sorted(encoded) == expected
        generating[0] = False
        await encoding
        assert sorted(encoded) == [0, 1, 2]

    asyncio.run(run())
