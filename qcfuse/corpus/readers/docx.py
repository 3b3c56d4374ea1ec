"""Word documents, by way of HTML."""

import io
import re
import zipfile

from qcfuse.corpus.limits import check_unpacked_size
from qcfuse.corpus.readers.html import parse_html
from qcfuse.corpus.text import Warn
from qcfuse.errors import DocumentError
from qcfuse.types import Passage

_COMPOUND_FILE = b"\xd0\xcf\x11\xe0"
_LINK_BACK_FROM_NOTE = re.compile(r'<a href="#(?:foot|end)note-ref-[^"]*">↑</a>')


def read_docx(data: bytes, warn: Warn) -> list[Passage]:
    import mammoth

    if data.startswith(_COMPOUND_FILE):
        raise DocumentError("it is encrypted, or an old .doc file; save it as .docx with no password")
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:  # It never unpacks more than a member declares.
            parts = [part for part in archive.infolist() if not part.filename.startswith("word/media/")]
        check_unpacked_size(sum(part.file_size for part in parts))
        markup = mammoth.convert_to_html(
            io.BytesIO(data),
            style_map="p[style-name='Title'] => h1:fresh",
            include_embedded_style_map=False,
            convert_image=lambda image: [],  # So pictures stay packed.
        ).value
    except DocumentError:
        raise
    except Exception as error:  # Zip, zlib, XML and the converter have no common base.
        raise DocumentError(
            f"it is damaged, or not a Word document ({type(error).__name__}); save it again as .docx"
        ) from error
    return [parse_html(_LINK_BACK_FROM_NOTE.sub("", markup))]
