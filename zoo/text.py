"""Text files as editors and spreadsheets save them."""

import codecs
import os
import re


def decode(data: bytes) -> str:
    """Decode UTF-8, UTF-16 or Windows-1252, without byte order marks or NULs, and with Unix line ends."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = data.decode("utf-16", errors="replace")
    else:
        try:
            text = data.decode("utf-8")
        except UnicodeDecodeError:
            text = data.decode("cp1252", errors="replace")
    return re.sub("\r\n?", "\n", text).replace("\ufeff", "").replace("\0", "").replace("\xa0", " ")


def file_name(text: str) -> str:
    """A path from a text file, as this system spells it. In an ASCII locale, names are taken as UTF-8."""
    try:
        os.fsencode(text)
    except UnicodeEncodeError:
        return os.fsdecode(text.encode())
    return text


def plain(text: str) -> str:
    """One line, with nothing in it that a terminal would obey."""
    return text if text.isprintable() else "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
