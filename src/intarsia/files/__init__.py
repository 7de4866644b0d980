"""Files on disk. These are the names that other packages use most."""
# ruff: noqa: F401

from intarsia.files.atomic import (
    UNFINISHED,
    as_path,
    atomic_files,
    atomic_path,
    check_writable,
    disk_error,
    nearest_existing,
    sync,
    write_text,
)
from intarsia.files.cache import (
    cache_folder,
    cache_path,
    cache_root,
    cached_file,
    cached_folder,
    checksum_of,
    digest,
    intact_folder,
    read_entry,
    recall,
    remember,
    write_entry,
)
from intarsia.files.text import (
    MARKDOWN_FENCE,
    MAX_TEXT_BYTES,
    decode_lines,
    fault_in_text,
    read_lines,
    read_text,
)
