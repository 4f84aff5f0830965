from unittest import mock

import numpy as np
import psutil
import pytest
from PIL import Image, TiffImagePlugin

from processors.media import pages, pdf_drawers
from processors.options import MediaLimits, MediaOptions
from protocol.units import MediaError
from tests.processors.media.documents import make_endless_pdf, make_locked_pdf, make_pdf
from tests.processors.media.files import MODELS, load_all, make_processor, plan, save, units_of

LIMITS = MediaLimits()
PAGES = pages.Pages(LIMITS)


def ink(frame):
    return int((np.asarray(frame) < 128).all(axis=-1).sum())


@pytest.mark.parametrize("family", MODELS)
def test_each_page_of_a_pdf_is_a_unit_in_its_place(family):
    processor = make_processor(family)
    layout = processor.plan_document(make_pdf(["WW", "", "WWWWWWWW"]), MediaOptions(detail="low"))
    first, second, third = (ink(pixels.frames[0]) for pixels in load_all(processor, layout))
    assert second == 0 and third == pytest.approx(4 * first, rel=0.3)
    assert [piece for piece in layout.pieces if "Page" in str(piece)] == [f"\nPage {n}:\n" for n in (1, 2, 3)]


def test_planning_draws_nothing(monkeypatch):
    monkeypatch.delattr("pypdfium2.PdfPage.render")
    monkeypatch.delattr(pdf_drawers.PdfDrawers, "draw")
    assert len(units_of(make_processor("kimi").plan_document(make_pdf(["a"] * 200), MediaOptions()))) == 200


def test_a_page_that_never_ends_is_refused_and_the_next_is_drawn():
    drawn = pages.Pages(MediaLimits(max_page_seconds=0.3))
    with pytest.raises(MediaError, match=r"Page 1 .* 0.3 seconds .*--max-page-seconds"):
        drawn.draw(b"endless", make_endless_pdf(), 0, "white")
    assert ink(drawn.draw(b"plain", make_pdf(["WWW"]), 0, "white"))


def test_pdfs_that_take_turns_are_each_opened_once_and_leave_no_process():
    before = set(psutil.Process().children())
    drawn = pages.Pages(LIMITS)
    for name in (b"first", b"second"):
        assert not ink(drawn.draw(name, make_pdf(["", name.decode()]), 0, "white"))
    for name in (b"first", b"second"):
        assert ink(drawn.draw(name, b"%PDF- and no more", 1, "white"))
    del drawn
    assert set(psutil.Process().children()) <= before


@pytest.mark.parametrize(
    ("mode", "options"), [("L", {}), ("L", {"big_tiff": True}), ("L", {"compression": "tiff_lzw"}), ("I;16B", {})]
)
def test_the_pages_of_a_tiff_cost_reading_each_one_s_tags_a_few_times(mode, options):
    white = 257 if mode == "I;16B" else 1
    sheets = [Image.new(mode, (8, 8), level * white) for level in range(40)]
    data = save(sheets[0], "TIFF", save_all=True, append_images=sheets[1:], **options)
    drawn = pages.Pages(LIMITS)
    tags = TiffImagePlugin.ImageFileDirectory_v2
    with mock.patch.object(tags, "load", autospec=True, side_effect=tags.load) as load:
        levels = [drawn.draw(b"", data, index, "white").getpixel((0, 0))[0] for index in range(40)]
    assert levels == list(range(40))
    assert load.call_count <= 8 * 40


@pytest.mark.parametrize(
    ("entries", "size", "expected"),
    [
        (b"", (288, 144), (576, 288)),
        (b"/Rotate 90", (288, 144), (288, 576)),
        (b"/CropBox [0 44 100 144]", (288, 144), (200, 200)),
        (b"", (8000, 2000), (4000, 1000)),
    ],
)
def test_a_page_is_drawn_as_a_viewer_shows_it(entries, size, expected):
    data = make_pdf(["WWW"], size, entries)
    page = PAGES.draw(data, data, 0, "white")
    assert pages.probe_pages(data, LIMITS) == {0: expected} and page.size == expected and ink(page)


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (make_locked_pdf(), "password"),
        (make_pdf(["a"] * 3)[:400], "damaged or cut short"),
        (make_pdf([]), "no pages"),
        (make_pdf(["a"] * 4), "--max-document-pages"),
        (save(Image.new("L", (8, 8)), "TIFF", save_all=True, append_images=[Image.new("L", (8, 8))] * 3), "3 pages"),
    ],
    ids=["locked", "cut", "empty", "long", "long TIFF"],
)
def test_a_refusal_names_its_cause(data, reason):
    with pytest.raises(MediaError, match=reason):
        pages.probe_pages(data, MediaLimits(max_document_pages=3))


def test_a_tiff_gives_every_page_at_its_own_size():
    sheets = [Image.new("RGB", (64, 96), "red"), Image.new("1", (96, 64), 1), Image.new("L", (32, 32), 9)]
    processor = make_processor("mimo")
    layout = plan(processor, "image", save(sheets[0], "TIFF", save_all=True, append_images=sheets[1:]))
    for pixels, sheet in zip(load_all(processor, layout), sheets, strict=True):
        np.testing.assert_array_equal(pixels.frames[0], sheet.convert("RGB"))
