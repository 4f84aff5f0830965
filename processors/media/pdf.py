"""Opens a PDF with PDFium, and says how large its pages are drawn.

PDFium allows one thread at a time in a process. It is loaded with the first PDF, which most processes never see.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from math import ceil, sqrt
from typing import TYPE_CHECKING, Any

from protocol.units import MediaError

if TYPE_CHECKING:
    from pypdfium2 import PdfDocument

PIXELS_PER_POINT = 2  # 144 dpi
MOST_PIXELS = 4_000_000  # of a page: a poster, or a scan whose pixels were saved as points, is drawn less finely
DAMAGED = "The PDF is damaged or cut short, or has no pages."


def is_pdf(data: bytes) -> bool:
    start = data.find(b"%PDF-", 0, 1024)  # viewers look this far
    return start == 0 or (start > 0 and data[:start].removeprefix(b"\xef\xbb\xbf").isascii())


def open_pdf(data: Any) -> "PdfDocument":
    """From bytes, or an array of them."""
    from pypdfium2 import PdfDocument

    return PdfDocument(data)


@contextmanager
def reading_pdf() -> Iterator[None]:
    """Turns PDFium's complaints into a message for the client."""
    import pypdfium2

    try:
        yield
    except pypdfium2.PdfiumError as error:
        if error.err_code in (pypdfium2.raw.FPDF_ERR_PASSWORD, pypdfium2.raw.FPDF_ERR_SECURITY):
            raise MediaError("The PDF is locked with a password. Send a copy without one.") from None
        raise MediaError(DAMAGED) from error


def fit_page(document: "PdfDocument", index: int) -> tuple[tuple[int, int], float]:
    """The page's size in pixels, and its pixels for each point."""
    width, height = document.get_page_size(index)
    if not (0 < width < 1e9 and 0 < height < 1e9):
        raise MediaError("The PDF is damaged: a page has no size.")
    scale = min(PIXELS_PER_POINT, sqrt(MOST_PIXELS / (width * height)))
    return (ceil(width * scale), ceil(height * scale)), scale
