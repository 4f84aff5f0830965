"""Documents: the pages of a PDF or a TIFF. Any other image is a document of one page."""

import threading
from collections.abc import Iterator
from contextlib import closing
from itertools import count
from typing import cast

from PIL import ExifTags, Image
from PIL.TiffImagePlugin import TiffImageFile

from processors.media.image import check_size, decode_image, open_image, probe_image
from processors.media.pdf import fit_page, is_pdf, open_pdf, reading_pdf
from processors.media.pdf_drawers import PdfDrawers
from processors.media.recipes import Size
from processors.memo import Memo
from processors.options import Alpha, MediaLimits
from protocol.units import MediaError

NOT_A_PAGE = 0b101  # TIFF's subfile types for a smaller copy and for a mask

_pdfium = threading.Lock()


class Pages:
    """Draws a page in a time that does not grow with its document. Thread-safe."""

    def __init__(self, limits: MediaLimits) -> None:
        self._limits = limits
        self._drawers = PdfDrawers(limits.max_page_seconds)
        self._directories = Memo[list[int]](max_items=256, max_bytes=1 << 20, weigh=len)  # of TIFFs, by page

    def draw(self, name: bytes, data: bytes, index: int, alpha: Alpha) -> Image.Image:
        """`name` is the file's."""
        if is_pdf(data):
            page = self._drawers.draw(name, data, index)
            check_size(page.size, self._limits)
            return page
        if index == 0:
            return decode_image(data, alpha, self._limits)
        directories = self._directories.get(name, lambda: self._find_directories(data))
        if index >= len(directories):
            raise MediaError("The unit does not match its source.")
        return decode_image(data, alpha, self._limits, directories[index])

    def _find_directories(self, data: bytes) -> list[int]:
        with open_image(data, self._limits) as image:
            return [frame.tag_v2.offset for frame in _walk_tiff(image, self._limits)]


def probe_pages(data: bytes, limits: MediaLimits) -> dict[int, Size]:
    """The upright size of each page, by its index in the file. Nothing is drawn."""
    if not is_pdf(data):
        return probe_image_pages(data, limits)
    with _pdfium, reading_pdf(), closing(open_pdf(data)) as document:
        _check_count(len(document), limits)
        sizes = {index: fit_page(document, index)[0] for index in range(len(document))}
    for size in sizes.values():
        check_size(size, limits)
    return sizes


def probe_image_pages(data: bytes, limits: MediaLimits) -> dict[int, Size]:
    if not data.startswith((b"II", b"MM")):
        return {0: probe_image(data, limits)}
    sizes = {}
    with open_image(data, limits) as image:
        for index, frame in enumerate(_walk_tiff(image, limits)):
            if index == 0 or not frame.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & NOT_A_PAGE:
                check_size(frame.size, limits)
                sizes[index] = frame.size
    return sizes


def _walk_tiff(image: Image.Image, limits: MediaLimits) -> Iterator[TiffImageFile]:
    """The same image each time, at its next frame."""
    for index in count():
        try:
            image.seek(index)
        except EOFError:
            return
        _check_count(index + 1, limits)
        yield cast(TiffImageFile, image)


def _check_count(num_pages: int, limits: MediaLimits) -> None:
    if num_pages > limits.max_document_pages:
        raise MediaError(f"The document has more than {limits.max_document_pages} pages (--max-document-pages).")
