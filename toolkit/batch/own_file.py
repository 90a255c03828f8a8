"""A file that we write again and again. It replaces only one that we wrote and nobody has changed."""

import json
from hashlib import sha256
from pathlib import Path

from leanvlm.utils.checks import InputError
from leanvlm.utils.migrations import FORMATS, require_readable

from ..storage.files import digest_of, read_json, require_writable
from ..storage.staging import staged, write_text


class OwnFile:
    """`checksums` holds those of the last content written, and of the one before."""

    def __init__(self, path: Path) -> None:
        self.path = path.resolve() if path.is_symlink() else path
        self.checksums = self.path.with_name(f".{self.path.name}.checksums")

    def require_replaceable(self) -> list[str]:
        """The checksum of the file that is there, if one is."""
        require_writable(self.path)
        known = self._known()
        if not self.path.exists() or not self.path.stat().st_size:
            return []
        if (digest := digest_of(self.path)) not in known:
            cause = "was changed after leanvlm wrote it" if known else "exists, and leanvlm did not write it"
            raise InputError(f"{self.path} {cause}. Move it away and run the command again, or give another --out.")
        return [digest]

    def write(self, content: bytes) -> None:
        digests = [*self.require_replaceable(), sha256(content).hexdigest()[:32]]
        write_text(self.checksums, json.dumps({"format": FORMATS["checksums"], "sha256": digests}))
        with staged(self.path) as partial:
            partial.write_bytes(content)

    def _known(self) -> list[object]:
        stored = (
            read_json(self.checksums) if self.checksums.exists() else {"format": FORMATS["checksums"], "sha256": []}
        )
        if isinstance(stored, dict) and isinstance(stored.get("format"), int):
            require_readable("checksums", stored["format"], self.checksums)
            if isinstance(digests := stored.get("sha256"), list):
                return digests
        raise InputError(f"{self.checksums} is not a file that leanvlm wrote. Give another --out.")
