"""The keyword `encoding`, and what to say when a text file is not in that encoding."""

DEFAULT = "utf-8-sig"


def check_encoding(encoding: str | None) -> str:
    """The name of the codec to read with."""
    if encoding is None:
        return DEFAULT
    try:
        "a".encode(encoding)
    except (LookupError, TypeError):
        raise ValueError(
            f'encoding must name a text encoding, such as "cp1252" or "utf-16", not {encoding!r}.'
        ) from None
    return encoding


def line_of(error: UnicodeError) -> int:
    """The line of the bad byte among the bytes that were being decoded, counted from 1."""
    if not isinstance(error, UnicodeDecodeError):
        return 1
    before = error.object[: error.start].decode(error.encoding, "replace")
    return before.replace("\r\n", "\n").replace("\r", "\n").count("\n") + 1


def advice(encoding: str, error: UnicodeError | None = None) -> str:
    """With no `error`, the fault is a zero byte, which UTF-8 allows but no text file has."""
    if isinstance(error, UnicodeDecodeError):
        cause = f"it has the byte 0x{error.object[error.start]:02x}"
    else:
        cause = str(error or "it has a zero byte")
    return (
        f"it is not {'UTF-8' if encoding == DEFAULT else encoding} text ({cause}). Mend the line, "
        'or name the file\'s encoding, as in encoding="cp1252" or encoding="utf-16" (--encoding).'
    )
