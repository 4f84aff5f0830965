"""Documents: the pages of a PDF or a TIFF. Any other image is a document of one page."""

import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import count
from math import ceil, sqrt

import pypdfium2
from PIL import ExifTags, Image

from processors.media.image import check_size, decode_image, open_image, probe_image
from processors.media.recipes import Size
from processors.options import Alpha, MediaLimits
from protocol.units import MediaError

PIXELS_PER_POINT = 2  # 144 dpi
MOST_PIXELS = 4_000_000  # of a page: a poster, or a scan whose pixels were saved as points, is drawn less finely
NOT_A_PAGE = 0b101  # TIFF's subfile types for a smaller copy and for a mask

_pdfium = threading.Lock()  # PDFium allows one thread at a time, whatever the document


def is_pdf(data: bytes) -> bool:
    start = data.find(b"%PDF-", 0, 1024)  # viewers look this far
    return start == 0 or (start > 0 and data[:start].removeprefix(b"\xef\xbb\xbf").isascii())


def probe_pages(data: bytes, limits: MediaLimits) -> dict[int, Size]:
    """The upright size of each page, by its index in the file. Nothing is drawn."""
    if not is_pdf(data):
        return probe_image_pages(data, limits)
    with _open_pdf(data) as document:
        _check_count(len(document), limits)
        return {index: _fit(document.get_page_size(index), limits)[0] for index in range(len(document))}


def probe_image_pages(data: bytes, limits: MediaLimits) -> dict[int, Size]:
    if not data.startswith((b"II", b"MM")):
        return {0: probe_image(data, limits)}
    sizes = {}
    with open_image(data, limits) as image:
        for index in count():
            try:
                image.seek(index)
            except EOFError:
                break
            _check_count(index + 1, limits)
            if index == 0 or not image.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & NOT_A_PAGE:  # type: ignore[attr-defined]
                check_size(image.size, limits)
                sizes[index] = image.size
    return sizes


def draw_page(data: bytes, index: int, alpha: Alpha, limits: MediaLimits) -> Image.Image:
    if not is_pdf(data):
        return decode_image(data, alpha, limits, index)
    with _open_pdf(data) as document:
        document.init_forms()  # or filled-in fields stay blank
        _, scale = _fit(document.get_page_size(index), limits)
        with closing(document[index]) as page, closing(page.render(scale, rev_byteorder=True)) as bitmap:
            return bitmap.to_pil().convert("RGB")


@contextmanager
def _open_pdf(data: bytes) -> Iterator[pypdfium2.PdfDocument]:
    try:
        with _pdfium, closing(pypdfium2.PdfDocument(data)) as document:
            yield document
    except pypdfium2.PdfiumError as error:
        if error.err_code in (pypdfium2.raw.FPDF_ERR_PASSWORD, pypdfium2.raw.FPDF_ERR_SECURITY):
            raise MediaError("The PDF is locked with a password. Send a copy without one.") from None
        raise MediaError("The PDF is damaged or cut short, or has no pages.") from error


def _fit(points: tuple[float, float], limits: MediaLimits) -> tuple[Size, float]:
    """A PDF page's size in pixels, and its pixels for each point."""
    width, height = points
    if not (0 < width < 1e9 and 0 < height < 1e9):
        raise MediaError("The PDF is damaged: a page has no size.")
    scale = min(PIXELS_PER_POINT, sqrt(MOST_PIXELS / (width * height)))
    size = (ceil(width * scale), ceil(height * scale))
    check_size(size, limits)
    return size, scale


def _check_count(num_pages: int, limits: MediaLimits) -> None:
    if num_pages > limits.max_document_pages:
        raise MediaError(f"The document has more than {limits.max_document_pages} pages (--max-document-pages).")
