"""Builds PDFs for the tests."""


def make_pdf(texts, size=(288, 144), page_entries=b"", trailer_entries=b""):
    """One page for each text, written large in black. `size` is in points."""
    kids = b" ".join(b"%d 0 R" % (4 + 2 * index) for index in range(len(texts)))
    objects = [
        b"<< /Type /Catalog /Pages 2 0 R >>",
        b"<< /Type /Pages /Count %d /Kids [%b] >>" % (len(texts), kids),
        b"<< /Type /Font /Subtype /Type1 /BaseFont /Helvetica >>",
    ]
    for text in texts:
        drawing = b"BT /F 18 Tf 12 %d Td (%b) Tj ET" % (size[1] - 40, text.encode())
        page = b"/Type /Page /Parent 2 0 R /Resources << /Font << /F 3 0 R >> >> /MediaBox [0 0 %d %d]" % size
        objects.append(b"<< %b /Contents %d 0 R %b >>" % (page, len(objects) + 2, page_entries))
        objects.append(b"<< /Length %d >>\nstream\n%b\nendstream" % (len(drawing), drawing))
    return _join(objects, trailer_entries)


def _join(objects, trailer_entries=b""):
    data = b"%PDF-1.4\n"
    table = b"xref\n0 %d\n0000000000 65535 f \n" % (len(objects) + 1)
    for number, contents in enumerate(objects, 1):
        table += b"%010d 00000 n \n" % len(data)
        data += b"%d 0 obj\n%b\nendobj\n" % (number, contents)
    trailer = b"trailer\n<< /Size %d /Root 1 0 R %b >>\n" % (len(objects) + 1, trailer_entries)
    return data + table + trailer + b"startxref\n%d\n%%%%EOF\n" % len(data)


def make_endless_pdf():
    """A line, in a form that is drawn ten times by a form that is drawn ten times, and so on."""
    resources = b"/Resources << /XObject << /X %d 0 R >> >>"
    objects = [
        b"<< /Type /Catalog /Pages 2 0 R >>",
        b"<< /Type /Pages /Count 1 /Kids [3 0 R] >>",
        b"<< /Type /Page /Parent 2 0 R /MediaBox [0 0 288 144] /Contents 4 0 R %b >>" % (resources % 5),
    ]
    for drawing in [b"/X Do " * 10] * 7 + [b"0 0 m 288 144 l S"]:
        entries = b"/Subtype /Form /BBox [0 0 288 144] %b /Length %d" % (resources % (len(objects) + 2), len(drawing))
        objects.append(b"<< %b >>\nstream\n%b\nendstream" % (entries, drawing))
    return _join(objects)


def make_locked_pdf():
    """Its hashes are those of no password that a reader would try."""
    lock = b"/Encrypt << /Filter /Standard /V 1 /R 2 /P -4 /O <%b> /U <%b> >>" % (b"ab" * 32, b"cd" * 32)
    return make_pdf(["Secret"], trailer_entries=lock + b" /ID [<00> <00>]")
